"""One group's pages of one sequence, as objects and as the array that a kernel reads."""

import numpy as np
import numpy.typing as npt

from kvkeep.paged.claims import NOTHING, Claim
from kvkeep.paged.index import GONE, Page


class Table:
    __slots__ = ("claim", "numbers", "pages")

    def __init__(self) -> None:
        self.claim = NOTHING
        self.pages: list[Page | None] = []
        self.numbers: npt.NDArray[np.int32] = np.empty(0, np.int32)
        """As long as `pages` or longer, so that it seldom has to grow."""

    def put(self, first: int, pages: list[Page]) -> None:
        end = first + len(pages)
        if not pages and end <= len(self.pages):
            return
        if end > len(self.numbers):
            numbers = np.full(2 * end, GONE, np.int32)
            numbers[: len(self.pages)] = self.numbers[: len(self.pages)]
            self.numbers = numbers
        self.pages += [None] * (first - len(self.pages))
        self.pages[first:end] = pages
        self.numbers[first:end] = [page.number for page in pages]

    def narrow(self, claim: Claim) -> list[Page]:
        """Take out the pages that `claim` lacks, the least valuable first."""
        dropped = list(filter(None, reversed(self.pages[claim.end :])))
        self.numbers[claim.end : len(self.pages)] = GONE
        del self.pages[claim.end :]
        stale = slice(max(self.claim.first, claim.sinks), claim.first)
        if stale.start < stale.stop:
            dropped += filter(None, self.pages[stale])
            self.pages[stale] = [None] * (stale.stop - stale.start)
            self.numbers[stale] = GONE
        self.claim = claim
        return dropped

    def runs(self, claim: Claim) -> list[tuple[int, list[Page]]]:
        """The pages of a claim that this table covers, by position."""
        return [(run.start, list(filter(None, self.pages[run.start : run.stop]))) for run in claim.runs()]

    def renumber(self, moved: dict[int, int]) -> None:
        for at in np.flatnonzero(np.isin(self.numbers[: len(self.pages)], list(moved))):
            self.numbers[at] = moved[int(self.numbers[at])]
