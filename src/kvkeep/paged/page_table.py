"""The page table of one group of one sequence."""

import numpy as np
import numpy.typing as npt

from kvkeep.paged.claims import Claim, runs_of
from kvkeep.paged.page_index import GONE, Page

_EMPTY = np.empty(0, np.int32)


class PageTable:
    """Holds `Page` objects, and the array of their numbers that a kernel reads.

    The array is brought up to date when it is asked for, and only from the first page that has changed.
    """

    __slots__ = ("_current", "_first", "_numbers", "_view", "pages")

    def __init__(self) -> None:
        self.pages: list[Page | None] = []
        self._first = self._current = 0
        self._numbers = _EMPTY
        self._view: npt.NDArray[np.int32] | None = None

    def numbers(self) -> npt.NDArray[np.int32]:
        if self._view is None:
            start, end = self._current, len(self.pages)
            if end > len(self._numbers):
                start, self._numbers = 0, np.empty(2 * end, np.int32)
            self._numbers[start:end] = [GONE if page is None else page.number for page in self.pages[start:]]
            self._current, self._view = end, self._numbers[:end]
            self._view.setflags(write=False)
        return self._view

    def put(self, first: int, pages: list[Page]) -> None:
        self.changed(first)
        if first > len(self.pages):
            self.pages += [None] * (first - len(self.pages))
        self.pages[first : first + len(pages)] = pages

    def narrow(self, claim: Claim) -> list[Page]:
        """Take out the pages that `claim` lacks, the least valuable first."""
        sinks, first, end = claim
        dropped: list[Page] = []
        if end < len(self.pages):
            dropped += filter(None, reversed(self.pages[end:]))
            del self.pages[end:]
            self.changed(end)
        start = max(self._first, sinks)
        if start < first:
            dropped += filter(None, self.pages[start:first])
            self.pages[start:first] = [None] * (first - start)
            self.changed(start)
        self._first = first
        return dropped

    def runs(self, claim: Claim) -> list[tuple[int, list[Page]]]:
        """The pages of a claim that this table covers, by position."""
        return [(run.start, list(filter(None, self.pages[run.start : run.stop]))) for run in runs_of(claim)]

    def changed(self, first: int) -> None:
        self._view = None
        if first < self._current:
            self._current = first
