"""Which chunks the RAM tier holds, where, and who is using them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from operator import attrgetter
from typing import NamedTuple, cast

from kvkeep.core.extents import Extents, aligned
from kvkeep.core.index import Piece, cover
from kvkeep.core.keys import Key
from kvkeep.eviction.family import unshared, with_followers
from kvkeep.eviction.order import OVER
from kvkeep.eviction.policy import Policy
from kvkeep.eviction.ranking import Ranking
from kvkeep.eviction.use import Use
from kvkeep.store.jobs import Chunk, Extent

_NOWHERE = Extent(0, 0)
_is_leased = attrgetter("leases")


@dataclass(eq=False, slots=True)
class Entry:
    chunk: Chunk
    size: int
    parent: bytes | None
    """The name of the block before it, if it is useless without that."""
    extent: Extent = _NOWHERE
    leases: int = 0
    complete: bool = False
    """Until every rank has filled it, only saves see it, so that they do not store it twice."""
    listed: bool = False
    """It joins the index when it is given room. One that has left keeps its memory until its last lease ends."""
    overlaps: bool = False
    """Whether another entry has ever held one of its pages. Those that never did take shorter paths."""


class RamEvent(NamedTuple):
    """Pages that the RAM tier can now serve, or no longer can. Each is reported once, however many chunks hold it."""

    stored: bool
    group: int
    keys: list[Key]


class RamIndex:
    """Pages point to the entries that hold them: nearly always one, but more where sequences branch in a chunk."""

    def __init__(self, size: int, policy: Callable[[int], Policy]) -> None:
        self._extents = Extents(size)
        self._ranking: Ranking[Entry] = Ranking(policy(size), size)
        self._children: defaultdict[bytes | None, dict[Entry, None]] = defaultdict(dict)
        self._pointers: defaultdict[int, dict[Key, tuple[Entry, ...]]] = defaultdict(dict)
        self._incomplete = 0
        self.leases = 0
        self.evictions = 0
        self.events: list[RamEvent] | None = None
        """Whoever wants events puts a list here, and empties it."""

    @property
    def used(self) -> int:
        return self._extents.used

    def has_pages(self, group: int, keys: Sequence[Key]) -> bytes:
        """A flag for each key."""
        pointers = self._pointers[group]
        if not self._incomplete:
            return bytes(map(pointers.__contains__, keys))
        return bytes(
            entries is not None and (entries[0].complete or any(entry.complete for entry in entries))
            for entries in map(pointers.get, keys)
        )

    def cover(self, chunk: Chunk, run: range, *, pending: bool = False) -> list[Piece[Entry]]:
        """The entries that hold a chunk, whose pages are `run` of their sequence."""
        pointers, keys = self._pointers[chunk.group], chunk.keys
        for entry in pointers.get(keys[-1], ()):
            if entry.chunk.keys[0] == keys[0] and (entry.complete or pending):
                return [Piece(run, entry, run.start)]
        if pointers.keys().isdisjoint(keys):
            return [Piece(run, None, run.start)]

        def find(page: int) -> tuple[Entry, int] | None:
            key = keys[page - run.start]
            found = [
                (entry, entry.chunk.keys.index(key)) for entry in pointers.get(key, ()) if entry.complete or pending
            ]
            return max(found, key=lambda pair: pair[1], default=None)

        return cover(run, find)

    def reserve(self, entry: Entry) -> bool:
        """Give a new entry room and a lease, unless it is worth the least of all without one. `touch` it first."""
        ranking, chunk, size = self._ranking, entry.chunk, entry.size
        if aligned(size) > self._extents.size or entry not in ranking.runs:
            return False
        while (offset := self._extents.take(size)) is None:
            victim = ranking.lowest(_is_leased)
            if victim is entry or victim is None:
                return False
            if not victim.listed:  # It lies further along the same sequence, and now gets no room either.
                ranking.remove(victim)
                continue
            self.evictions += 1
            if victim.size == size:  # The usual case in a full tier, and it spares the allocator two steps.
                self._unlist(victim)
                offset = victim.extent.offset
                break
            self.remove(victim)
        entry.extent, entry.leases, entry.listed = Extent(offset, len(chunk.keys)), 1, True
        self._children[entry.parent][entry] = None
        pointers, alone = self._pointers[chunk.group], (entry,)
        for key in chunk.keys:
            if (holders := pointers.setdefault(key, alone)) is not alone:
                pointers[key] = holders + alone
                for holder in pointers[key]:
                    holder.overlaps = True
        self._incomplete += 1
        self.leases += 1
        return True

    def publish(self, entry: Entry) -> None:
        """Make a filled entry visible, in place of the shorter ones whose pages all lie in it."""
        if not entry.listed:
            return
        if self.events is not None:
            self._report(self.events, True, entry.chunk)
        entry.complete = True
        self._incomplete -= 1
        if entry.overlaps:
            pointers, keys = self._pointers[entry.chunk.group], entry.chunk.keys
            for key in keys:
                for other in pointers[key]:
                    if other is not entry and other.chunk.keys[-1] == key and other.chunk.keys[0] in keys:
                        self._ranking.inherit(entry, other)
                        self.remove(other)

    def remove(self, entry: Entry) -> None:
        if not entry.listed:
            self._ranking.remove(entry)
            return
        self._unlist(entry)
        if not entry.leases:
            self._extents.give_back(entry.extent.offset, entry.size)

    def clear(self) -> None:
        for entry in list(self._ranking.runs):
            self.remove(entry)

    def touch(self, use: Use, entries: Sequence[Entry], places: Sequence[int]) -> None:
        """Note one request's use of these entries, the most valuable first. Then reserve or remove the new ones."""
        ranking = self._ranking
        if dropped := cast("Sequence[Key]", ranking.note(use, entries, places)):
            holders = [entry for key in dropped for group in self._pointers.values() for entry in group.get(key, ())]
            names = set(dropped)
            # New entries have no pointers yet.
            rest = dropwhile(lambda entry: entry.chunk.keys[-1] not in names, entries)
            holders[:0] = [entry for entry in rest if not entry.listed][::-1]
            ranking.sink(with_followers(holders, self._followers), ranking.clock)

    def end(self, entries: Sequence[Entry], places: Sequence[int]) -> None:
        """Make a sequence's own entries the next to go, as far as no other sequence needs them."""
        self._ranking.sink(unshared(entries, places, self._followers), self._ranking.clock, OVER)

    def lease(self, entries: Sequence[Entry]) -> None:
        self.leases += len(entries)
        for entry in entries:
            entry.leases += 1

    def release(self, entries: Iterable[Entry]) -> None:
        self._ranking.revisit()
        for entry in entries:
            entry.leases -= 1
            self.leases -= 1
            if not entry.listed and not entry.leases:
                self._extents.give_back(entry.extent.offset, entry.size)

    def _followers(self, entry: Entry) -> Iterable[Entry]:
        return self._children.get(entry.chunk.keys[-1], ())

    def _unlist(self, entry: Entry) -> None:
        entry.listed = False
        pointers = self._pointers[entry.chunk.group]
        for key in entry.chunk.keys:
            holders = pointers.pop(key)
            if entry.overlaps and len(holders) > 1:
                pointers[key] = tuple(other for other in holders if other is not entry)
        self._ranking.remove(entry)
        siblings = self._children[entry.parent]
        del siblings[entry]
        if not siblings:
            del self._children[entry.parent]
        if not entry.complete:
            self._incomplete -= 1
        elif self.events is not None:
            self._report(self.events, False, entry.chunk)

    def _report(self, events: list[RamEvent], stored: bool, chunk: Chunk) -> None:
        """Report the pages of a chunk that no complete entry holds just now."""
        held = self.has_pages(chunk.group, chunk.keys)
        if keys := [key for key, elsewhere in zip(chunk.keys, held, strict=True) if not elsewhere]:
            events.append(RamEvent(stored, chunk.group, keys))
