"""Where a page lies in a chunk (guarantee 3). Saves and loads both ask `place`, and nothing else.

page of the sequence     0   1   2   3 | 4   5   6   7 | 8   9          | marks the grid
chunk                                    [---------------]
span (device pages)                          [17   3  42    8  11]
placement                           slots     1    2   3
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Span:
    """Consecutive pages of one group of a sequence, from its page `first` on, and their numbers on the device."""

    group: int
    first: int
    pages: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.pages, range | tuple):  # The engine's own table may change while a job is queued.
            object.__setattr__(self, "pages", tuple(np.asarray(self.pages).tolist()))

    @property
    def run(self) -> range:
        """The positions of these pages in the sequence."""
        return range(self.first, self.first + len(self.pages))

    def within(self, run: range) -> "Span":
        """The part of this span that lies in `run`."""
        start, stop = max(run.start, self.first), min(run.stop, self.first + len(self.pages))
        return Span(self.group, start, self.pages[start - self.first : max(stop, start) - self.first])


class Placement(NamedTuple):
    """Device pages, and the slots of a chunk that they are copied to or from."""

    group: int
    slots: range
    pages: Sequence[int]


def place(chunk: range, span: Span) -> Placement:
    """Pair the pages of `span` that lie in `chunk`, a run of the sequence's pages, with their slots there."""
    first, pages = span.first, span.pages
    start = chunk.start if chunk.start > first else first
    pages = pages[start - first : chunk.stop - first] if chunk.stop > start else ()
    slot = start - chunk.start
    return tuple.__new__(Placement, (span.group, range(slot, slot + len(pages)), pages))  # Twice as fast as a call.


def place_in_each(first: int, chunk_pages: int, span: Span) -> list[Placement]:
    """`place` for each of the consecutive chunks from page `first` on, up to the one in which `span` ends."""
    return [place(range(start, start + chunk_pages), span) for start in range(first, span.run.stop, chunk_pages)]


def cells(run: range, cell_pages: int) -> list[range]:
    """Cut a run of pages at the lines of the grid."""
    lines = range(run.start - run.start % cell_pages + cell_pages, run.stop, cell_pages)
    return list(map(range, [run.start, *lines], [*lines, run.stop])) if run else []


def stripe(chunk_pages: int, before: int, size: int) -> slice:
    """The bytes of a chunk that hold bytes `before` to `before + size` of every page, which must be whole segments.

    A chunk is layer-major: segment 0 of all its pages, then segment 1 of all its pages, and so on.
    """
    return slice(chunk_pages * before, chunk_pages * (before + size))
