"""The pool tier. The servers evict what they like, so every pointer is checked against its record.

A record is written first and its pointers after it, so a writer that is killed leaves nothing that a lookup can see.
"""

import contextlib
import itertools
import struct
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xxhash

from kvkeep.core.cover import Piece, cover
from kvkeep.core.keys import Key, digest
from kvkeep.core.tier_stats import TierState, TierStats
from kvkeep.eviction.policy import Use
from kvkeep.host.memory import Bytes
from kvkeep.tiers.base import Pages, Ref, Written
from kvkeep.tiers.record import FORMAT, NAME_BYTES, Decoder, Header, MissingRecordError, RecordError, decode, encode
from kvkeep.tiers.remote.backend import Backend
from kvkeep.tiers.remote.monitor import Monitor

_LOOKUP_TRIES = 4
_POINTERS_AT_ONCE = 2048
_POINTER = struct.Struct(f"<{NAME_BYTES}sQII")


class _Pointer(NamedTuple):
    """Leads from a page's key to a record that holds the page. docs/record-format.md specifies its bytes."""

    name: bytes
    size: int
    pages: int
    slot: int
    """The page's position among the record's `pages`."""

    def pack(self, key: Key) -> bytes:
        fields = _POINTER.pack(*self)
        return fields + xxhash.xxh3_64_digest(key + fields)

    @classmethod
    def unpack(cls, value: bytes | None, key: Key) -> "_Pointer | None":
        """A pointer that is damaged, or is another page's, counts as absent. The next save then replaces it."""
        if not value or value[_POINTER.size :] != xxhash.xxh3_64_digest(key + value[: _POINTER.size]):
            return None
        return cls(*_POINTER.unpack_from(value))


class DamagedValueError(RecordError, OSError):
    """A damaged record in the pool. As an OSError it counts against the tier, which is rested if that goes on."""


class PoolTier:
    """A `Tier` on any `Backend`: it keeps each record under its name, and a pointer to it under each of its pages."""

    name = "pool"
    is_shared = True
    keeps_metadata = False

    def __init__(self, backend: Backend, monitor: Monitor, prefix: str, max_age: float | None = None) -> None:
        self.backend = backend
        self.threads = backend.threads
        self._monitor = monitor
        self._prefix = f"{prefix}:{FORMAT}:"
        self._max_age = max_age

    @property
    def is_degraded(self) -> bool:
        return self._monitor.problem is not None

    def stats(self) -> TierStats:
        """The sums over the servers that answer, with all that others keep there."""
        servers = self.backend.memory
        if not servers:
            return TierStats(TierState.DOWN if self.is_degraded else TierState.OK)
        used, caps = zip(*servers, strict=True)
        state = TierState.DEGRADED if self.is_degraded else TierState.OK
        return TierStats(state, sum(used), sum(caps) if all(caps) else None)

    def locate(self, runs: Sequence[Pages]) -> list[list[Piece[Ref]]]:
        values, kept = self._read_pointers([name for run in runs for name in self._pointer_names(run.part, run.keys)])
        rest = iter(values)
        pointers = [list(itertools.islice(rest, len(run.keys))) for run in runs]
        return [_cover(run.keys, values, kept) for run, values in zip(runs, pointers, strict=True)]

    def read(self, ref: Ref, buffer: Bytes, decode: Decoder = decode) -> tuple[Header, Bytes]:
        name = self._record_name(ref.name)
        try:
            header, chunk = decode(buffer[: self.backend.get_into(name, buffer)])
            if header.name != ref.name:
                raise RecordError("it holds another record")
        except MissingRecordError:
            raise
        except RecordError as error:  # A newer format has other names, so here it is damage too.
            if not self.backend.has([name])[0]:  # Mooncake reuses a removed value's room, even under a reader.
                raise MissingRecordError("it was removed while it was being read") from None
            with contextlib.suppress(OSError):
                self.backend.delete([name])
            raise DamagedValueError(f"dropped the damaged record {name}: {error}") from None
        if is_expired(header.saved, self._max_age):
            self.backend.delete([name])
            raise MissingRecordError("it is older than max_age")
        return header, chunk

    def refresh(self, chunks: Sequence[Header], use: Use | None = None) -> list[float | None]:
        """Mark these chunks as used. There are no scores, since the servers rank records by their last use alone."""
        runs = [Pages(chunk.part, chunk.keys) for chunk in chunks]
        covers = self.locate(runs)
        used = [(run, piece) for run, pieces in zip(runs, covers, strict=True) for piece in pieces if piece.record]
        used.reverse()  # What is touched last is evicted last.
        self.backend.touch(
            [self._record_name(piece.record.name) for _, piece in used if piece.record],
            (
                name
                for run, piece in used
                for name in self._pointer_names(run.part, run.keys[piece.run.start : piece.run.stop])
            ),
        )
        return [None if all(piece.record for piece in pieces) else 0.0 for pieces in covers]

    def write(self, header: Header, payload: Bytes, score: float) -> Written:
        head, names = encode(header, payload), self._pointer_names(header.part, header.keys)
        self.backend.put(self._record_name(header.name), head, payload)
        earlier = self.backend.get_pointers(names) if len(names) > 1 else []
        whole = _Pointer(header.name, len(head) + len(payload), len(names), 0)
        self.backend.put_pointers(names, [whole._replace(slot=at).pack(key) for at, key in enumerate(header.keys)])
        self.backend.delete([self._record_name(name) for name in _within(header, earlier)])
        return Written(True, 0)

    def remove(self, run: Pages) -> None:
        """Delete the records and the pointers of these pages."""
        (pieces,) = self.locate([run])
        records = [self._record_name(ref.name) for _, ref, _ in pieces if ref]
        self.backend.delete([*records, *self._pointer_names(run.part, run.keys)])

    def close(self) -> None:
        self._monitor.close()

    def _read_pointers(self, names: Sequence[str]) -> tuple[list[bytes | None], set[bytes]]:
        """The pointers, and those of their records that are there. That takes two round trips if all of them are.

        A longer record may replace a tail between the two. Unlike an eviction, that changes the tail's pointers.
        """
        for _ in range(_LOOKUP_TRIES):
            values = self.backend.get_pointers(names)
            places = {value[:NAME_BYTES]: at for at, value in enumerate(values) if value}
            kept = set(itertools.compress(places, self.backend.has([self._record_name(name) for name in places])))
            dangling = {names[at]: values[at] for name, at in places.items() if name not in kept}
            if not dangling or self.backend.get_pointers(list(dangling)) == list(dangling.values()):
                break
        return values, kept

    def _record_name(self, name: bytes) -> str:
        return f"{self._prefix}r:{name.hex()}"

    def _pointer_names(self, part: str, keys: Sequence[Key]) -> list[str]:
        start = f"{self._prefix}p:{digest(part)[:4].hex()}"
        return [start + key[:16].hex() for key in keys]


def is_expired(saved: float, max_age: float | None) -> bool:
    """Whether a record of this Unix time is too old to keep. One of the first release has the time 0, and so it is."""
    return max_age is not None and saved <= time.time() - max_age


def drop_dangling_pointers(backend: Backend, prefix: str) -> None:
    """Delete the pointers whose records have gone. They hold no KV, but show that a page was once there."""
    start = f"{prefix}:{FORMAT}:"
    pointers = list(backend.names(f"{start}p:"))
    for at in range(0, len(pointers), _POINTERS_AT_ONCE):
        names = pointers[at : at + _POINTERS_AT_ONCE]
        records = [f"{start}r:{(value or b'')[:NAME_BYTES].hex()}" for value in backend.get_pointers(names)]
        backend.delete([name for name, is_there in zip(names, backend.has(records), strict=True) if not is_there])


def _cover(keys: Sequence[Key], values: Sequence[bytes | None], kept: set[bytes]) -> list[Piece[Ref]]:
    def find(page: int) -> tuple[Ref, int] | None:
        pointer = _Pointer.unpack(values[page], keys[page])
        return (Ref(pointer.name, pointer.size), pointer.slot) if pointer and pointer.name in kept else None

    return cover(range(len(keys)), find) if kept else [Piece(range(len(keys)), None, 0)]


def _within(header: Header, pointers: Sequence[bytes | None]) -> Iterator[bytes]:
    """The shorter records whose pages all lie in this one. A growing reply leaves one behind for every page."""
    for slot, (key, value) in enumerate(zip(header.keys, pointers, strict=False)):
        other = _Pointer.unpack(value, key)
        if other and other.name != header.name and other.slot == other.pages - 1 <= slot:
            yield other.name
