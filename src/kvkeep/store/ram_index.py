"""Which chunks the RAM tier holds, where, and who is using them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from kvkeep.core.extents import Extents, aligned
from kvkeep.core.index import Piece, cover
from kvkeep.core.keys import Key
from kvkeep.eviction.policy import Policy
from kvkeep.store.jobs import Chunk, Extent


@dataclass(eq=False, slots=True)
class Entry:
    chunk: Chunk
    extent: Extent
    leases: int = 0
    complete: bool = False
    """Until every rank has filled it, only saves see it, so that they do not store it twice."""
    listed: bool = True
    """An entry that has left the index keeps its memory until its last lease ends."""


class RamIndex:
    def __init__(self, size: int, policy: Policy) -> None:
        self._extents = Extents(size)
        self._policy = policy
        self._pointers: defaultdict[int, dict[Key, list[tuple[Entry, int]]]] = defaultdict(dict)
        self.leases = 0
        self.evictions = 0

    @property
    def used(self) -> int:
        return self._extents.used

    def cover(self, group: int, run: range, keys: Sequence[Key], *, pending: bool = False) -> list[Piece[Entry]]:
        """The entries that hold the pages of `run`, whose keys are `keys`."""
        pointers = self._pointers[group]

        def find(page: int) -> tuple[Entry, int] | None:
            best = None
            for entry, slot in pointers.get(keys[page - run.start], ()):
                if (entry.complete or pending) and (best is None or slot > best[1]):
                    best = entry, slot
            return best

        return cover(run, find)

    def reserve(self, chunk: Chunk, size: int) -> Entry | None:
        """A leased, incomplete entry, or None if leases leave no room. The caller must `touch` it."""
        if aligned(size) > self._extents.size:
            return None
        while (offset := self._extents.take(size)) is None:
            victim = next((entry for entry in self._victims() if not entry.leases), None)
            if victim is None:
                return None
            self.remove(victim)
            self.evictions += 1
        entry = Entry(chunk, Extent(offset, size))
        for slot, key in enumerate(chunk.keys):
            self._pointers[chunk.group].setdefault(key, []).append((entry, slot))
        self.lease(entry)
        return entry

    def publish(self, entry: Entry) -> None:
        """Make a filled entry visible, in place of the shorter ones whose pages all lie in it."""
        entry.complete = True
        if entry.listed:
            pointers = self._pointers[entry.chunk.group]
            for slot, key in enumerate(entry.chunk.keys):
                for other, its_slot in list(pointers[key]):
                    if other is not entry and its_slot == len(other.chunk.keys) - 1 <= slot:
                        self.remove(other)

    def remove(self, entry: Entry) -> None:
        if not entry.listed:
            return
        entry.listed = False
        pointers = self._pointers[entry.chunk.group]
        for slot, key in enumerate(entry.chunk.keys):
            pointers[key].remove((entry, slot))
            if not pointers[key]:
                del pointers[key]
        self._policy.remove(entry)
        self._free_if_unused(entry)

    def touch(self, entries: Sequence[Entry]) -> None:
        """Note one request's use of these entries, the most valuable first."""
        self._policy.touch(entries)

    def lease(self, entry: Entry) -> None:
        entry.leases += 1
        self.leases += 1

    def release(self, entry: Entry) -> None:
        entry.leases -= 1
        self.leases -= 1
        self._free_if_unused(entry)

    def _victims(self) -> Iterator[Entry]:
        return cast(Iterator[Entry], self._policy.victims())

    def _free_if_unused(self, entry: Entry) -> None:
        if not entry.listed and not entry.leases:
            self._extents.give_back(*entry.extent)
