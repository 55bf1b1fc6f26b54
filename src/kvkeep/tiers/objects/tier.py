"""The tier on S3 or a shared folder. Requests there are slow and may cost money, so it has records and no pointers."""

import contextlib
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kvkeep.core.cover import Piece
from kvkeep.core.keys import Key
from kvkeep.core.tier_stats import TierState, TierStats
from kvkeep.eviction.policy import Use
from kvkeep.host.memory import Bytes
from kvkeep.host.threads import ThreadPool
from kvkeep.tiers.base import Pages, Ref, Written
from kvkeep.tiers.objects.search import Run, search
from kvkeep.tiers.objects.storage import Stat, Storage, name_of, path_of
from kvkeep.tiers.record import Decoder, Header, MissingRecordError, RecordError, decode, encode
from kvkeep.tiers.remote.monitor import Monitor
from kvkeep.tiers.remote.tier import DamagedValueError, is_expired

_TRUST_SECONDS = 60.0
"""For this long after it has seen a record, a save does not ask for it again."""
_MOST_REMEMBERED = 1 << 16
"""Records, and pages."""


class _Seen(NamedTuple):
    """A record that was there at a time."""

    stat: Stat
    at: float


class ObjectTier:
    """A `Tier` on any `Storage`. It evicts nothing."""

    name = "pool"
    is_shared = True
    keeps_metadata = False

    def __init__(self, storage: Storage, monitor: Monitor, max_age: float | None = None) -> None:
        self.storage = storage
        self.threads = storage.threads
        self._monitor = monitor
        self._max_age = max_age
        self._askers = ThreadPool("pool-stat", storage.stats_at_once - 1)
        self._seen: dict[bytes, _Seen] = {}
        self._holders: dict[tuple[str, Key], tuple[bytes, int]] = {}
        """By page: the record in which a lookup found it, and how many pages follow it there. A load may end in the
        middle of a record, and then lacks the key that names it."""
        self._has_grown: dict[bytes, bool] = {}
        """The records written here: whether each is an earlier one and one more page."""

    @property
    def is_degraded(self) -> bool:
        return self._monitor.problem is not None

    def stats(self) -> TierStats:
        return TierStats(TierState.DOWN if self.is_degraded else TierState.OK)

    def locate(self, runs: Sequence[Pages]) -> list[list[Piece[Ref]]]:
        searched = [self._start(pages) for pages in runs]
        search(searched, self._ask)
        covers = [run.pieces() for run in searched]
        for pages, pieces in zip(runs, covers, strict=True):
            if pages.position is not None:
                self._note_holders(pages, pieces)
        return covers

    def read(self, ref: Ref, buffer: Bytes, decode: Decoder = decode) -> tuple[Header, Bytes]:
        path = path_of(ref.name)
        try:
            header, chunk = decode(buffer[: self.storage.get_into(path, buffer)])
            if name_of(header.part, header.keys[-1]) != ref.name:
                raise RecordError("it holds another record")
        except RecordError as error:  # A newer format has other paths, so here it is damage too.
            self._note(ref.name, None)
            if isinstance(error, MissingRecordError):
                raise
            self._drop(ref.name)
            raise DamagedValueError(f"dropped the damaged record {path}: {error}") from None
        if is_expired(header.saved, self._max_age):
            self._drop(ref.name)
            raise MissingRecordError("it is older than max_age")
        return header, chunk

    def refresh(self, chunks: Sequence[Header], use: Use | None = None) -> list[float | None]:
        """Only finds out which chunks are there: marking one as used would cost a write.

        Of those seen lately it asks for the first and the last, and for the others only if one of these has gone.
        """
        names = [name_of(chunk.part, chunk.keys[-1]) for chunk in chunks]
        since = time.monotonic() - _TRUST_SECONDS
        stats: dict[bytes, Stat | None] = {
            name: seen.stat
            for name in names
            if (seen := self._seen.get(name)) and seen.at > since and not is_expired(seen.stat.saved, self._max_age)
        }
        trusted = list(stats)
        samples = {*trusted[:1], *trusted[-1:]}
        doubtful = [name for name in names if name not in stats or name in samples]
        stats.update(zip(doubtful, self._ask(doubtful), strict=True))
        if not all(stats[name] for name in samples):
            stats.update(zip(trusted[1:-1], self._ask(trusted[1:-1]), strict=True))
        return [
            None if (stat := stats[name]) and stat.pages >= len(chunk.keys) else 0.0
            for name, chunk in zip(names, chunks, strict=True)
        ]

    def write(self, header: Header, payload: Bytes, score: float) -> Written:
        name, head = name_of(header.part, header.keys[-1]), encode(header, payload)
        self.storage.put(path_of(name), head, payload, len(header.keys))
        self._note(name, Stat(len(head) + len(payload), len(header.keys), header.saved))
        self._drop_outgrown(name, header)
        return Written(True, 0)

    def close(self) -> None:
        self._monitor.close()
        self._askers.close(time.monotonic() + 0.1)  # Those that are idle end at once; others are stuck.

    def _start(self, pages: Pages) -> Run:
        """A lookup asks afresh. A load starts from what lookups have found."""
        run = Run(pages)
        if pages.position is None:
            holders = [self._holders.get((pages.part, key)) for key in pages.keys]
            for name, last in {(held[0], page + held[1]) for page, held in enumerate(holders) if held}:
                if seen := self._seen.get(name):
                    run.add(last, name, seen.stat)
        return run

    def _ask(self, names: Sequence[bytes]) -> list[Stat | None]:
        """One round of requests."""
        stats: list[Stat | None] = [None] * len(names)

        def ask(at: int) -> None:
            stat = self.storage.stat(path_of(names[at]))
            if stat and is_expired(stat.saved, self._max_age):
                self._drop(names[at])
            else:
                stats[at] = stat
                self._note(names[at], stat)

        self._askers.share(partial(ask, at) for at in range(len(names)))
        return stats

    def _note(self, name: bytes, stat: Stat | None) -> None:
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        if stat is None:
            self._seen.pop(name, None)
        else:
            self._seen[name] = _Seen(stat, time.monotonic())

    def _note_holders(self, pages: Pages, pieces: Sequence[Piece[Ref]]) -> None:
        if len(self._holders) > _MOST_REMEMBERED:
            self._holders.clear()
        for run, ref, first in pieces:
            if ref and (seen := self._seen.get(ref.name)):
                last = first + seen.stat.pages - 1
                self._holders.update({(pages.part, pages.keys[page]): (ref.name, last - page) for page in run})

    def _drop_outgrown(self, name: bytes, header: Header) -> None:
        """A reply leaves a tail behind for every page. Of three in a row, the one in the middle goes.

        Other tails stay. One may end a prompt, and a branch from there cannot know the longer record's name.
        """
        if len(self._has_grown) > _MOST_REMEMBERED:
            self._has_grown.clear()
        shorter = name_of(header.part, header.keys[-2]) if len(header.keys) > 1 else b""
        has_grown, seen = self._has_grown.pop(shorter, None), self._seen.get(shorter)
        self._has_grown[name] = has_grown is not None
        if has_grown and seen and seen.stat.pages < len(header.keys):
            self._drop(shorter)

    def _drop(self, name: bytes) -> None:
        """An engine that may not delete goes on without."""
        self._note(name, None)
        with contextlib.suppress(OSError):
            self.storage.delete(path_of(name))
