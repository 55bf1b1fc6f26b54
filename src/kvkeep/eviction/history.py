"""Which blocks recent requests have used, resident or not, and how long each waited for its next use.

A stretch is consecutive blocks that one request used last. Later requests take them over from the front, so only the
first needs to be found by name. Blocks are known by their hashes: a collision only misleads a forecast.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvkeep.eviction.columns import MASK, shards, view
from kvkeep.eviction.survival import BINS, Floats, Ints, age_bin, exposure

_CAPACITIES = 32
"""Its size in capacities. A tight tier does best by keeping few blocks for long, so it must see late reuse."""
_MANY_BLOCKS, _FEW_CAPACITIES = 1 << 18, 3
"""A history stops growing at this many blocks, once it holds this many capacities."""
_PAGE = 4096
"""Stretches in a page, and the most that one request forgets."""
_PAGES_AT_ONCE = 8

SHARED, HAS_BODY, HAS_TAIL = 1, 2, 4
"""Flags of a stretch: other conversations use it; its request had blocks of its own before it; and after it."""
_START, _STOP, _LENGTH, _SIZE, _CLOCK, _KIND, _USES, _FLAGS, _FIELDS = range(9)


class Taken(NamedTuple):
    """A stretch that has given `taken` blocks to a request, and has `left` more."""

    serial: int
    taken: int
    left: int
    clock: int
    uses: int
    flags: int


class _Page:
    """Consecutive stretches: `_FIELDS` numbers for each, of which the first two say where its hashes are."""

    def __init__(self) -> None:
        self.fields, self.hashes = array("q"), array("q")
        self.counted = 0
        """The time up to which their waits have been counted."""


class History:
    """The recent stretches, oldest first. Each counts as one wait however long it is: its blocks come back together."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._serial_of = shards()
        self._pages: dict[int, _Page] = {}
        self._oldest = self._next = self._bytes = 0
        self._sweep = 0
        """The next page to count."""
        self._ended = array("d")
        """For each wait that has ended: its kind, its age, the age counted before, its weight, and 1 for a reuse."""
        self._news = np.zeros((2, 1, BINS))

    def __len__(self) -> int:
        return self._next - self._oldest

    def take(self, chain: "array[int]", clock: int) -> list[Taken]:
        """Find the stretches that hold a chain's known prefix, and take those blocks out of them."""
        found: list[Taken] = []
        at = 0
        while at < len(chain) and (serial := self._serial_of[chain[at] & MASK].pop(chain[at], None)) is not None:
            page, row = self._pages[serial // _PAGE], serial % _PAGE * _FIELDS
            start, stop, _, _, used, _, uses, flags = page.fields[row : row + _FIELDS]
            count = _common(page.hashes[start:stop], chain[at : at + stop - start])
            self._end(page, row, count, clock, True)
            if start + count < stop:
                head = page.hashes[start + count]
                self._serial_of[head & MASK][head] = serial
            found.append(Taken(serial, count, stop - start - count, used, uses, flags))
            at += count
        return found

    def add(self, blocks: "array[int]", size: int, clock: int, kind: int, uses: int, flags: int) -> None:
        if not self._next % _PAGE:
            self._pages[self._next // _PAGE] = _Page()
        page, length = self._pages[self._next // _PAGE], len(blocks)
        page.fields.extend((len(page.hashes), len(page.hashes) + length, length, size, clock, kind, uses, flags))
        page.hashes += blocks
        self._serial_of[blocks[0] & MASK][blocks[0]] = self._next
        self._next += 1
        self._bytes += length * size

    def forget(self, clock: int, size: int) -> None:
        """Drop the oldest stretches, down to a size in proportion to the capacity."""
        limit = min(_CAPACITIES * self._capacity, max(_MANY_BLOCKS * size, _FEW_CAPACITIES * self._capacity))
        for serial in range(self._oldest, self._oldest + _PAGE):
            if self._bytes <= limit and (self._next - serial) * size <= 2 * limit:
                break
            page, row = self._pages[serial // _PAGE], serial % _PAGE * _FIELDS
            if left := page.fields[row + _STOP] - page.fields[row + _START]:
                head = page.hashes[page.fields[row + _START]]
                if self._serial_of[head & MASK].get(head) == serial:
                    del self._serial_of[head & MASK][head]
                self._end(page, row, left, clock, False)
            self._oldest += 1
            if not self._oldest % _PAGE:
                del self._pages[serial // _PAGE]

    def news(self, clock: int, kinds: int) -> Floats | None:
        """The reuses and the waits since the last answer, by kind and age. A long history takes several calls."""
        first = max(self._sweep, self._oldest // _PAGE)
        self._sweep = first + _PAGES_AT_ONCE
        for page in filter(None, map(self._pages.get, range(first, self._sweep))):
            fields = view(page.fields).reshape(-1, _FIELDS)
            start, stop, length, _, used, kind, _, _ = fields[fields[:, _START] < fields[:, _STOP]].T
            self._count(kind, clock - used, page.counted - used, (stop - start) / length)
            page.counted = clock
        if self._sweep in self._pages:
            return None
        self._count_ended()
        self._make_room(kinds)
        news, self._news, self._sweep = self._news, np.zeros_like(self._news), 0
        return np.maximum(news, 0)

    def _end(self, page: _Page, row: int, count: int, clock: int, reused: bool) -> None:
        _, _, length, size, used, kind = page.fields[row : row + _USES]
        page.fields[row + _START] += count
        self._bytes -= count * size
        self._ended.extend((kind, clock - used, page.counted - used, count / length, reused))
        if len(self._ended) >= 5 * _PAGE:
            self._count_ended()

    def _count_ended(self) -> None:
        kind, age, counted, weight, reused = np.array(self._ended).reshape(-1, 5).T
        kinds, self._ended = kind.astype(np.int64), array("d")
        self._count(kinds, age, counted, weight)
        np.add.at(self._news[0], (kinds, age_bin(np.maximum(age, 0) / self._capacity)), weight * reused)

    def _count(self, kinds: Ints, ages: Floats, counted: Floats, weights: Floats) -> None:
        """Add the part of these waits that lies between two ages."""
        self._make_room(int(kinds.max(initial=0)) + 1)
        for sign, age in (1, ages), (-1, counted):
            self._news[1] += sign * exposure(kinds, np.maximum(age, 0) / self._capacity, weights, len(self._news[1]))

    def _make_room(self, kinds: int) -> None:
        if kinds > len(self._news[1]):
            self._news = np.pad(self._news, [(0, 0), (0, kinds - len(self._news[1])), (0, 0)])


def _common(ours: Sequence[int], theirs: Sequence[int]) -> int:
    """The length of the common prefix of two chains, which differ for good once they have differed."""
    return bisect_left(range(min(len(ours), len(theirs))), True, key=lambda at: ours[at] != theirs[at])
