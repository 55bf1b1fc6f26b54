"""The index: a row for each record, and a hash table from each page's key to its slot in a record.

Readers take no lock, and a writer may be killed between any two stores. So each change becomes valid with one store.
A record exists from the store of its `serial`, a number that is never given twice, until that is cleared. Its room is
reused only after that, so a reader who finds the same serial before and after a copy has copied that record.
"""

import struct
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from kvkeep.core.cover import Piece, cover
from kvkeep.core.stamps import Stamp
from kvkeep.tiers.shared_ram.file import COLUMNS, SLOT_BYTES, TierFile

_KEY_BYTES = 32
_WORDS, _NEXT, _ROW = SLOT_BYTES // 4, 8, 9
_SLOT = struct.Struct(f"{_KEY_BYTES}sII")
_MOST_HOLDERS = 4
"""Any number of records may share a page, and any of them will do. The oldest and the newest few are listed."""
_MOST_STEPS = range(1024)
"""A reader whose slot is reused under it may be led astray, but not for ever."""


class Record(NamedTuple):
    """A chunk of `pages` pages at `offset` in the arena. It is there for as long as its row has this serial."""

    row: int
    serial: int
    offset: int
    size: int
    pages: int


class Table:
    """The columns are memoryviews, by row. Row 0 and slot 0 stand for none. Only `add` and `free` need the lock."""

    def __init__(self, file: TierFile) -> None:
        self.file, self.header = file, file.header
        self.columns: dict[str, Any] = {name: file.view(name).cast(code) for name, code in COLUMNS.items()}  # type: ignore[call-overload]
        column = self.columns.__getitem__
        self.serial, self.part, self.offset, self.size = map(column, ("serial", "part", "offset", "size"))
        self.slot, self.pages = map(column, ("slot", "pages"))
        """Its pages have consecutive slots, from this one on."""
        self.owner, self.request, self.ready = map(column, ("owner", "request", "ready"))
        """Who is filling it or writing it to lower tiers, for which request, and whether it is filled. Nobody else
        frees it while its owner lives. With no owner, a record that is not ready is waste."""
        self.used, self.until, self.level, self.place = map(column, ("used", "until", "level", "place"))
        """Its latest use: when, with which hints, and where in the prompt."""
        self.last, self.parent = map(column, ("last", "parent"))
        """The `tag` of its last page, and of the page before its first if it is useless without that."""
        self.lent = column("lent")
        """Until when a load asks for it to be left alone. This only spares misses: the serial is the guard."""
        self.saved, self.erased = map(column, ("saved", "erased"))
        """When it was saved, and whether it is to be zeroed as it is freed."""
        self._label, self._namespace = map(column, ("label", "namespace"))
        self._tenant = column("tenant_high"), column("tenant_low")
        """Its stamp. The label is where its model's name is among the labels."""
        self._models: dict[int, str] = {0: ""}
        self._labels: dict[str, int] = {"": 0}
        self._buckets, self._words = file.view("buckets").cast("I"), file.view("slots").cast("I")
        self._mask = len(self._buckets) - 1
        self._mapping, self._slots = file.mapping, file.start_in_mapping("slots")

    def locate(self, part: int, keys: Sequence[bytes], request: int | None = None) -> list[Piece[Record]]:
        """Split a run of pages by the records that hold them. Those that are being filled for `request` count too."""
        return cover(range(len(keys)), partial(self._find, part, keys, request))

    def find(self, part: int, key: bytes) -> Record | None:
        """A record that holds a page."""
        found = self._find(part, [key], None, 0)
        return found and found[0]

    def holds(self, records: Iterable[Record]) -> bool:
        """Whether these records still exist, so that all that was copied from them so far is right."""
        serials = self.serial
        return all(serials[record.row] == record.serial for record in records)

    def overlaps(self, row: int, keys: Sequence[bytes]) -> bool:
        """Whether another record seems to share a page with this one."""
        return any(other != row for key in keys for other, _ in self.holders(self.part[row], key))

    def holders(self, part: int, key: bytes) -> list[tuple[int, int]]:
        """The rows that are listed for a page, the newest first, each with the page's slot. Exact with the lock."""
        found, slot = [], self._buckets[self._bucket(part, key)]
        for _ in _MOST_STEPS:
            if not slot:
                break
            at = self._slots + slot * SLOT_BYTES
            if (
                self._mapping[at : at + _KEY_BYTES] == key
                and self.part[row := self._words[slot * _WORDS + _ROW]] == part
            ):
                found.append((row, slot))
            slot = self._words[slot * _WORDS + _NEXT]
        return found

    def rows(self) -> list[int]:
        """The rows of all records that can be hit."""
        count = self.header.rows
        states = zip(self.serial[:count].tolist(), self.ready[:count].tolist(), strict=True)
        return [row for row, (serial, ready) in enumerate(states) if serial and ready]

    def keys(self, row: int) -> list[bytes]:
        start = self._slots + self.slot[row] * SLOT_BYTES
        starts = range(start, start + self.pages[row] * SLOT_BYTES, SLOT_BYTES)
        return [self._mapping[at : at + _KEY_BYTES] for at in starts]

    def add(self, row: int, part: int, keys: Sequence[bytes], slot: int, offset: int, size: int, owner: int) -> Record:
        """List a record that is not ready yet, in a row, slots and an extent that are free and reserved."""
        header, buckets = self.header, self._buckets
        self.ready[row], self.owner[row], self.part[row], self.last[row] = False, owner, part, tag(keys[-1])
        self.offset[row], self.size[row], self.slot[row], self.pages[row] = offset, size, slot, len(keys)
        self.lent[row], self.erased[row], self.saved[row] = 0, False, time.time()
        at, slots = self._slots + slot * SLOT_BYTES, b"".join([_SLOT.pack(key, 0, row) for key in keys])
        self._mapping[at : at + len(slots)] = slots
        header.serial += 1
        self.serial[row] = header.serial
        for own, key in enumerate(keys, slot):
            if buckets[bucket := self._bucket(part, key)]:
                if len(others := self.holders(part, key)) >= _MOST_HOLDERS:
                    self._unlink(bucket, others[-2][1])
                self._words[own * _WORDS + _NEXT] = buckets[bucket]
            buckets[bucket] = own
        header.changes += 1
        return Record(row, header.serial, offset, size, len(keys))

    def hide(self, row: int) -> None:
        """Let no lookup find a record any more. It needs no lock: at worst, the row has been reused, and is a miss."""
        self.ready[row] = False
        self.header.changes += 1

    def free(self, row: int) -> None:
        """End a record. Its row, slots and extent may then be reused."""
        self.hide(row)  # If this goes no further, it is waste for the next writer.
        part = self.part[row]
        for slot, key in enumerate(self.keys(row), self.slot[row]):
            self._unlink(self._bucket(part, key), slot)
        self.serial[row] = 0
        self.header.changes += 1
        if self.erased[row]:
            self.file.wipe(self.offset[row], self.size[row])

    def stamp(self, row: int) -> Stamp:
        if (label := self._label[row]) not in self._models:
            text = bytes(self.file.view("labels")[label:]).partition(b"\0")[0]
            self._models[label] = text.decode("utf-8", "surrogatepass")
        namespace, tenant = self._namespace[row], self._tenant[0][row] << 64 | self._tenant[1][row]
        return Stamp(self._models[label], f"{namespace:016x}" if namespace else "", f"{tenant:032x}" if tenant else "")

    def set_stamp(self, row: int, stamp: Stamp, saved: float) -> None:
        """It needs the lock. If the labels are full, the model's name is lost."""
        if stamp.model not in self._labels:
            self._labels[stamp.model] = self._add_label(stamp.model)
        self._label[row], self._namespace[row] = self._labels[stamp.model], int(stamp.namespace or "0", 16)
        self._tenant[0][row], self._tenant[1][row] = divmod(int(stamp.tenant or "0", 16), 1 << 64)
        self.saved[row] = saved

    def _add_label(self, model: str) -> int:
        labels, end = self.file.view("labels"), self.header.labels
        text = b"\0%b\0" % model.replace("\0", "").encode("utf-8", "surrogatepass")
        if (at := bytes(labels[:end]).find(text)) < 0 and end + len(text) <= len(labels):
            labels[end : end + len(text)] = text
            at, self.header.labels = end, end + len(text)
        return at + 1

    def _find(self, part: int, keys: Sequence[bytes], request: int | None, page: int) -> tuple[Record, int] | None:
        """The record that holds a page after the most others, and the page's place in it."""
        key = keys[page]
        if not self._buckets[bucket := (int.from_bytes(key[:4], "little") ^ part) & self._mask]:
            return None
        words, serials, best = self._words, self.serial, None
        for _ in range(3):
            changes, slot = self.header.changes, self._buckets[bucket]
            for _ in _MOST_STEPS:
                if not slot:
                    break
                at, row = self._slots + slot * SLOT_BYTES, words[slot * _WORDS + _ROW]
                if (serial := serials[row]) and self._mapping[at : at + _KEY_BYTES] == key and self.part[row] == part:
                    place, pages = slot - self.slot[row], self.pages[row]
                    is_ready = self.ready[row] or (self.request[row] == request and self.owner[row])
                    record = tuple.__new__(Record, (row, serial, self.offset[row], self.size[row], pages))
                    if is_ready and (best[1] if best else -1) < place < pages and serials[row] == serial:
                        best = record, place
                slot = words[slot * _WORDS + _NEXT]
            if best or changes == self.header.changes:
                break
        return best

    def _bucket(self, part: int, key: bytes) -> int:
        return (int.from_bytes(key[:4], "little") ^ part) & self._mask

    def _unlink(self, bucket: int, slot: int) -> None:
        """Take a slot out of its bucket, if it is there. It keeps its link, for readers that stand on it."""
        links, at = self._buckets, bucket
        while (following := links[at]) and following != slot:
            links, at = self._words, following * _WORDS + _NEXT
        if following:
            links[at] = self._words[slot * _WORDS + _NEXT]


def tag(key: bytes) -> int:
    """A key as the policies know it. A collision only misleads eviction."""
    return int.from_bytes(key[:8], "little", signed=True)
