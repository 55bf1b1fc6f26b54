"""Which chunks the RAM tier holds, where, and who is using them.

A chunk is an entry: a row of arrays, with no object of its own (`eviction/columns.py` says why). It is found by the key
of its first page. Only entries that share a page, as where sequences branch inside a chunk, are found by every page.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice, pairwise, takewhile
from typing import NamedTuple, cast

import numpy as np

from kvkeep.core.cover import cover
from kvkeep.core.extents import Extents, aligned
from kvkeep.core.keys import KEY_BYTES, Key, Keys, page_key, split_keys
from kvkeep.core.stamps import Selection, Stamp
from kvkeep.eviction.columns import MASK, Rows, RowsByDigest, shards, view
from kvkeep.eviction.order import OVER
from kvkeep.eviction.policy import Policy, Use
from kvkeep.eviction.ranking import Ranking, unshared, with_followers
from kvkeep.store.jobs import Chunks, by_place

_GONE, _PENDING, _COMPLETE = range(3)
"""An entry's states. Only saves see a pending one, which some rank has yet to fill, so that they do not store it twice.
One that is gone keeps its row and its memory until its last lease ends."""
_MOST_VICTIMS = 64
"""Asked for at a time. Where sizes differ, only the first is used."""
_MOST_COMPARED = 8
"""Any number of entries may share a page, and any of them will do. The best of this many is chosen."""


class Held(NamedTuple):
    """Pages of a sequence, and the entries that hold them, one for each cell of the grid. A hole has none."""

    run: range
    entries: list[int]
    first: int = 0
    """The page at which the first entry starts."""
    pages: int = 0
    """The length of each entry."""

    def within(self, run: range) -> "Held":
        part = range(max(run.start, self.run.start), min(run.stop, self.run.stop))
        if not self.entries or not part:
            return Held(part, [])
        start, stop = (part.start - self.first) // self.pages, (part.stop - 1 - self.first) // self.pages + 1
        return Held(part, self.entries[start:stop], self.first + start * self.pages, self.pages)


class RamEvent(NamedTuple):
    """Pages that the RAM tier can now serve, or no longer can. Each is reported once, however many chunks hold it."""

    stored: bool
    group: int
    keys: list[Key]


class RamIndex:
    """A save takes new entries through `add`, `touch`, `reserve` and `publish`. `remove` ends that at any step."""

    def __init__(self, size: int, policy: Callable[[int], Policy]) -> None:
        self.ranking = Ranking(policy(size), size)
        self.capacity = size
        self.leases = self.evictions = 0
        self.events: list[RamEvent] | None = None
        """Whoever wants events puts a list here, and empties it."""
        self._extents = Extents(size)
        self._rows = rows = Rows(reserved=1)  # Row 0 stands for no entry.
        self._state, self._overlaps, self._group = rows.column("b"), rows.column("b"), rows.column("i")
        self._offset, self._size, self._leases = rows.column(), rows.column(), rows.column("i")
        self._has_room = rows.column("b")
        self._saved, self._stamps = rows.column("d"), [rows.column() for _ in Stamp._fields]
        """When each was added, and the hashes of its stamp's fields."""
        self._keys = shards()
        """By entry: its pages' keys, joined."""
        self._holders: defaultdict[int, RowsByDigest] = defaultdict(RowsByDigest)
        """By group and key. Entries that end on that page come first."""
        self._previous, self._next = rows.column("i"), rows.column("i")
        self._parent, self._children = shards(), RowsByDigest()
        """A chunk of full attention is useless without the block before it. Entries that were added together are
        linked as previous and next; the first of them is listed under that block's key."""
        self._pending = 0
        self._has_late_starts = False
        """Whether any entry has ever started inside its cell. Until then, a search tries one key for each cell."""
        self._found: dict[int, tuple[list[Key], list[Held]]] = {}
        """By group: the pages of the latest search from a sequence's start, and its answer, until anything changes."""

    @property
    def used(self) -> int:
        return self._extents.used

    def entries(self) -> list[int]:
        return [entry for entry, state in enumerate(self._state) if state]

    def selected(self, selection: Selection) -> list[int]:
        chosen = (view(self._state) != _GONE) & (view(self._saved) < selection.before)
        for column, wanted in zip(self._stamps, selection[:3], strict=True):
            if wanted is not None:
                chosen &= np.isin(view(column), list(map(hash, wanted)))
        return np.flatnonzero(chosen).tolist()

    def oldest(self) -> float:
        """When the oldest entry was added, in seconds since 1970."""
        return float(view(self._saved).min(where=view(self._state) != _GONE, initial=np.inf))

    def keys(self, entry: int) -> bytes:
        joined: bytes = self._keys[entry & MASK][entry]
        return joined

    def offsets(self, entries: Iterable[int]) -> list[int]:
        offsets = self._offset
        return [offsets[entry] for entry in entries]

    def size(self, entries: Iterable[int]) -> int:
        """The room that these entries take."""
        return sum(map(aligned, map(self._size.__getitem__, entries)))

    def is_complete(self, entry: int) -> bool:
        return bool(self._state[entry] == _COMPLETE)

    def cover(self, keys: Keys, group: int, run: range, cell_pages: int, *, pending: bool = False) -> list[Held]:
        """Split a run of pages by the entries that hold them. A load or a save reuses what its lookup has found."""
        if not run:
            return []
        pending = pending and self._pending > 0
        pages, found = self._found.get(group, ((), ()))
        if pending or run.stop > len(pages) or pages[run.stop - 1] != page_key(keys, group, run.stop - 1):
            start = run.start - run.start % cell_pages
            pages = keys.pages(group, range(start, run.stop))
            found = self._search(group, pages, start, cell_pages, _PENDING if pending else _COMPLETE)
            if not start and not pending:
                self._found[group] = pages, found
        if len(pages) == len(run) == run.stop:
            return list(found)
        return [part for held in found if (part := held.within(run)).run]

    def add(
        self, chunks: Chunks, firsts: list[Key], size: int, is_late: bool, overlaps: Sequence[int], stamp: Stamp
    ) -> list[int]:
        """List new entries of `size` bytes each, with no room yet. `firsts` are their first keys.

        `is_late` says that they start inside their cell, and `overlaps` are all entries that share pages with them.
        """
        self._found.clear()
        group, joined, step = chunks.group, chunks.keys, chunks.pages * KEY_BYTES
        entries = self._rows.take(len(firsts))
        states, groups, sizes, keys, holders = self._state, self._group, self._size, self._keys, self._holders[group]
        index, saved, (models, namespaces, tenants) = holders.shards, self._saved, self._stamps
        now, (model, namespace, tenant) = time.time(), map(hash, stamp)
        for entry, first, at in zip(entries, firsts, range(0, len(joined), step), strict=True):
            states[entry], groups[entry], sizes[entry] = _PENDING, group, size
            saved[entry], models[entry], namespaces[entry], tenants[entry] = now, model, namespace, tenant
            keys[entry & MASK][entry] = joined[at : at + step]
            if index[first[0]].setdefault(first, entry) is not entry:
                holders.add(first, entry, in_front=step == KEY_BYTES)
        self._has_late_starts |= is_late
        self._pending += len(entries)
        previous, following = self._previous, self._next
        for before, after in pairwise(entries) if chunks.needs_prefix else ():
            following[before], previous[after] = after, before
        for entry in entries[-1:] if chunks.needs_prefix else entries:
            following[entry] = 0
        if chunks.parent is not None:
            self._parent[entries[0] & MASK][entries[0]] = chunks.parent
            self._children.add(chunks.parent, entries[0])
        # A policy that drops blocks names them by their last page.
        for entry in chain(overlaps, entries) if overlaps or self.ranking.policy.drops else ():
            self._list_every_page(entry)
        return entries

    def touch(self, keys: Keys, use: Use, entries: list[int], places: list[int]) -> None:
        """Note one request's use of these entries, each at its place in the order."""
        entries, places = by_place(entries, places), sorted(places)
        ranking = self.ranking
        if dropped := cast("Sequence[Key]", ranking.note(use, entries, places)):
            holders = [entry for key in dropped for group in self._holders.values() for entry in group.get(key)]
            ranking.sink(with_followers(holders, self._followers), ranking.clock)
        if use.is_over:  # Its own entries go next, as far as no other sequence needs them.
            ours = set(keys.chain)
            own = [at for at, entry in enumerate(entries) if self.keys(entry)[-KEY_BYTES:] in ours]
            over = unshared([entries[at] for at in own], [places[at] for at in own], self._followers)
            ranking.sink(over, ranking.clock, OVER)

    def reserve(self, entries: Sequence[int], may_go: Callable[[int], bool] | None = None) -> int:
        """Give new entries room and a lease, in this order, until one is worth the least of all that have no lease.

        Returns how many got room. The others are removed: they are worth even less, and must not evict anything.
        It also stops at the first victim that `may_go` refuses.
        """
        states, offsets, sizes, has_room = self._state, self._offset, self._size, self._has_room
        placed = 0
        while placed < len(entries):
            entry, start, size = entries[placed], placed, sizes[entries[placed]]
            if not states[entry] or aligned(size) > self._extents.size:
                break
            if (offset := self._extents.take(size)) is not None:
                offsets[entry], has_room[entry] = offset, True
                placed += 1
            elif victims := self._victims(min(len(entries) - placed, _MOST_VICTIMS), may_go):
                # The usual case in a full tier: each takes the place of a victim of its size.
                for victim, entry in zip(victims, entries[placed : placed + len(victims)], strict=False):
                    if not (states[victim] == _COMPLETE and states[entry] and sizes[victim] == sizes[entry] == size):
                        break
                    offsets[entry], has_room[entry], has_room[victim] = offsets[victim], True, False
                    placed += 1
                # A victim that is not complete is a new one, which now gets no room either.
                self.evictions += placed - start or self.is_complete(victims[0])
                self.remove(victims[: placed - start or 1])
            else:
                break
            self.lease(entries[start:placed])
        self.remove(entries[placed:])
        return placed

    def publish(self, entries: Sequence[int]) -> None:
        """Make filled entries visible, in place of the shorter ones whose pages all lie in them."""
        self._found.clear()
        states, overlaps, events = self._state, self._overlaps, self.events
        for entry in entries:
            if states[entry]:
                if events is not None:
                    self._report(events, True, entry)
                states[entry] = _COMPLETE
                self._pending -= 1
                if overlaps[entry]:
                    self._supersede(entry)

    def remove(self, entries: Sequence[int]) -> None:
        self._found.clear()
        self.ranking.remove(entries)
        states, overlaps, groups, keys, previous = self._state, self._overlaps, self._group, self._keys, self._previous
        holders, events, has_room, free = self._holders, self.events, self._has_room, self._rows.free
        for entry in entries:
            if not (state := states[entry]):
                continue
            states[entry], joined = _GONE, keys[entry & MASK][entry]
            if overlaps[entry]:
                for key in split_keys(joined):
                    holders[groups[entry]].remove(key, entry)
            else:
                del holders[groups[entry]].shards[joined[0]][joined[:KEY_BYTES]]
            if previous[entry]:
                previous[entry] = 0
            elif (parent := self._parent[entry & MASK].pop(entry, None)) is not None:
                self._children.remove(parent, entry)
            if state == _PENDING:
                self._pending -= 1
            elif events is not None:
                self._report(events, False, entry)
            if overlaps[entry] or has_room[entry] or self._leases[entry]:
                self._free(entry)
            else:
                free.append(entry)

    def lease(self, entries: Sequence[int]) -> None:
        self.leases += len(entries)
        leases = self._leases
        for entry in entries:
            leases[entry] += 1

    def release(self, entries: Sequence[int]) -> None:
        self.ranking.revisit()
        self.leases -= len(entries)
        leases, states = self._leases, self._state
        for entry in entries:
            leases[entry] -= 1
            if not states[entry]:
                self._free(entry)

    def _victims(self, most: int, may_go: Callable[[int], bool] | None) -> list[int]:
        victims = self.ranking.lowest(most, self._leases.__getitem__)
        return victims if may_go is None else list(takewhile(may_go, victims))

    def _search(self, group: int, keys: list[Key], start: int, size: int, least: int) -> list[Held]:
        """`keys` are a sequence's pages from `start` on, where a cell begins. Entries count from the state `least`."""
        index, states, stored = self._holders[group].shards, self._state, self._keys
        found: list[Held] = []
        at = 0
        while at < len(keys):
            whole = []  # The usual case: cell after cell is one entry. Its first and last keys stand for all.
            for first, last in zip(keys[at::size], keys[at + size - 1 :: size], strict=False):
                entry = index[first[0]].get(first)
                if type(entry) is not int or states[entry] < least or not stored[entry & MASK][entry].endswith(last):
                    break
                whole.append(entry)
            stop = at + len(whole) * size
            if whole:
                found.append(Held(range(start + at, start + stop), whole, start + at, size))
            else:
                stop, step = at, 1 if self._has_late_starts else size
                for key in keys[at::step]:
                    if key in index[key[0]]:
                        break
                    stop += step
                stop = len(keys) if stop >= len(keys) else stop - stop % size
                if stop > at:
                    found.append(Held(range(start + at, start + stop), []))
                else:
                    found += self._search_cell(group, keys[at : at + size], start + at, least)
                    stop = at + size
            at = stop
        return found

    def _search_cell(self, group: int, keys: list[Key], start: int, least: int) -> list[Held]:
        """One cell, whose entries may start late, end early, or branch off."""
        best: dict[int, tuple[int, int]] = {}
        for at, key in enumerate(keys):
            visible = (entry for entry in self._holders[group].get(key) if self._state[entry] >= least)
            for entry in islice(visible, _MOST_COMPARED):
                slot = (joined := self.keys(entry)).index(key) // KEY_BYTES
                for ahead in range(1 if self._overlaps[entry] else len(keys) - at):
                    if not joined.startswith(keys[at + ahead], (slot + ahead) * KEY_BYTES):
                        break
                    if slot + ahead > best.get(start + at + ahead, (0, -1))[1]:
                        best[start + at + ahead] = entry, slot + ahead
        return [
            Held(run, [entry], first, len(self.keys(entry)) // KEY_BYTES) if entry else Held(run, [])
            for run, entry, first in cover(range(start, start + len(keys)), best.get)
        ]

    def _list_every_page(self, entry: int) -> None:
        if not self._overlaps[entry]:
            self._overlaps[entry], keys = True, split_keys(self.keys(entry))
            for key in keys[1:]:
                self._holders[self._group[entry]].add(key, entry, in_front=key is keys[-1])

    def _supersede(self, entry: int) -> None:
        joined, shorter = self.keys(entry), []
        for key in split_keys(joined):
            for other in self._holders[self._group[entry]].get(key):
                if not self.keys(other).endswith(key):
                    break
                if other != entry and self.keys(other) in joined:
                    self.ranking.inherit(entry, other)
                    shorter.append(other)
        self.remove(shorter)

    def _free(self, entry: int) -> None:
        """Give back the row and the memory of an entry that is gone, unless it has a lease."""
        if not self._leases[entry]:
            if self._has_room[entry]:
                self._extents.give_back(self._offset[entry], self._size[entry])
            self._overlaps[entry] = self._has_room[entry] = False
            self._rows.free.append(entry)

    def _followers(self, entry: int) -> Iterable[int]:
        following = self._next[entry]
        listed = self._children.get(self.keys(entry)[-KEY_BYTES:])
        return chain([following], listed) if self._previous[following] == entry else listed

    def _report(self, events: list[RamEvent], stored: bool, entry: int) -> None:
        """Report the pages of an entry that no complete one holds just now."""
        keys, holders = split_keys(self.keys(entry)), self._holders[self._group[entry]]
        if self._overlaps[entry]:
            keys = [key for key in keys if not any(map(self.is_complete, holders.get(key)))]
        if keys:
            events.append(RamEvent(stored, self._group[entry], keys))
