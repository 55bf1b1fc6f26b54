"""Which blocks recent requests have used, resident or not, and how long each waited for its next use."""

from array import array
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from kvkeep.eviction.survival import BINS, Floats, age_bin, exposure

_CAPACITIES = 32
"""A tight tier does best by keeping few blocks for long, so it has to see reuse that comes long after its turnover."""
_MANY_BLOCKS, _FEW_CAPACITIES = 1 << 18, 3
"""A history of this many blocks makes do with fewer."""


@dataclass(eq=False, slots=True)
class Stretch:
    """Consecutive blocks that one request used last. Later requests take them over from the front."""

    names: list[Hashable]
    size: int
    clock: int
    uses: int
    is_shared: bool
    has_body: bool = False
    has_tail: bool = False
    """Whether its request had blocks of its own before it, and after it."""
    length: int = 0
    serial: int = 0


class History:
    """Each stretch counts as one wait, however long it is: its blocks come back together."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._stretch_of: dict[Hashable, Stretch] = {}
        self._stretches: deque[Stretch] = deque()
        self._bytes = 0
        # Columns by serial, from `_first` on, so that counting takes no Python step for each stretch.
        self._first = 0
        self._kinds, self._clocks, self._waiting = array("q"), array("q"), array("d")
        self._ended: list[tuple[int, float, float, bool]] = []
        self._counted = np.zeros((0, BINS))

    def __len__(self) -> int:
        return len(self._stretches)

    def take(self, chain: Sequence[Hashable], clock: int) -> list[tuple[Stretch, int]]:
        """The stretches that hold a chain's known prefix, each with the blocks that it now gives up."""
        found: list[tuple[Stretch, int]] = []
        for stretch, group in groupby(chain, self._stretch_of.get):
            names = list(group)
            if stretch is None or stretch.names[: len(names)] != names:
                break
            del stretch.names[: len(names)]
            self._end(stretch, len(names), clock, True)
            found.append((stretch, len(names)))
        return found

    def add(self, stretch: Stretch, kind: int) -> None:
        stretch.length, stretch.serial = len(stretch.names), self._first + len(self._kinds)
        self._stretch_of.update(dict.fromkeys(stretch.names, stretch))
        self._stretches.append(stretch)
        self._bytes += stretch.length * stretch.size
        self._kinds.append(kind)
        self._clocks.append(stretch.clock)
        self._waiting.append(1)

    def forget(self, clock: int, size: int) -> None:
        """Drop the oldest stretches, down to a size in proportion to the capacity."""
        limit = min(_CAPACITIES * self._capacity, max(_MANY_BLOCKS * size, _FEW_CAPACITIES * self._capacity))
        while self._bytes > limit or len(self._stretches) * size > 2 * limit:
            stretch = self._stretches.popleft()
            for name in stretch.names:
                if self._stretch_of.get(name) is stretch:
                    del self._stretch_of[name]
            if stretch.names:
                self._end(stretch, len(stretch.names), clock, False)

    def news(self, clock: int, kinds: int) -> tuple[Floats, Floats]:
        """The reuses and the waits since the last call, by kind and age."""
        gone = len(self._kinds) - len(self._stretches)
        for column in (self._kinds, self._clocks, self._waiting):
            del column[:gone]
        self._first += gone
        ages = np.maximum(clock - np.array(self._clocks), 0) / self._capacity
        waiting = exposure(np.array(self._kinds), ages, np.array(self._waiting), kinds)
        waits, reuses = waiting.copy(), np.zeros((kinds, BINS))
        waits[: len(self._counted)] -= self._counted
        if self._ended:
            kind, age, weight, reused = map(np.array, zip(*self._ended, strict=True))
            waits += exposure(kind, age, weight, kinds)
            np.add.at(reuses, (kind, age_bin(age)), weight * reused)
        self._counted, self._ended = waiting, []
        return reuses, np.maximum(waits, 0)

    def _end(self, stretch: Stretch, count: int, clock: int, reused: bool) -> None:
        at, share = stretch.serial - self._first, count / stretch.length
        self._bytes -= count * stretch.size
        self._waiting[at] -= share
        self._ended.append((self._kinds[at], max(clock - stretch.clock, 0) / self._capacity, share, reused))
