"""An allocator of byte ranges. It touches no memory, so the deciding half can run it for every rank."""

from bisect import bisect_left, insort

ALIGN = 4096
"""Direct I/O needs addresses and lengths that are multiples of this."""


def aligned(size: int, unit: int = ALIGN) -> int:
    return -(-size // unit) * unit


class Extents:
    """Best fit with coalescing. The untouched end is the largest hole, so it is used last."""

    def __init__(self, size: int) -> None:
        self.size = size - size % ALIGN
        self.used = 0
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []
        self._add_hole(0, self.size)

    def take(self, size: int) -> int | None:
        """The offset of `size` free bytes, or None if no hole is that large."""
        size = aligned(size)
        at = bisect_left(self._by_size, (size, 0))
        if at == len(self._by_size):
            return None
        start = self._by_size[at][1]
        self._add_hole(start + size, self._remove_hole(start))
        self.used += size
        return start

    def take_at(self, start: int, size: int) -> None:
        """Take a range that is free, as another allocator of the same memory has."""
        hole = start
        if hole not in self._end_of:  # The hole that was cut last is the likeliest.
            hole = next(first for first, end in reversed(self._end_of.items()) if first < start < end)
        end = self._remove_hole(hole)
        self._add_hole(hole, start)
        self._add_hole(start + aligned(size), end)
        self.used += aligned(size)

    def give_back(self, start: int, size: int) -> None:
        end = start + aligned(size)
        self.used -= end - start
        if end in self._end_of:
            end = self._remove_hole(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._remove_hole(start)
        self._add_hole(start, end)

    def _add_hole(self, start: int, end: int) -> None:
        if start < end:
            self._end_of[start], self._start_of[end] = end, start
            insort(self._by_size, (end - start, start))

    def _remove_hole(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end
