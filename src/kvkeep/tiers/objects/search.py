"""Find a sequence's records by name, in at most three rounds of requests and with no listing.

A record is named by its last page, so the search asks for the pages on which one is likely to end:

    cell               0       1       2       3
    records            ########|#######|####   |
    ends of cells             ?       ?       ?       ?
    the first hole                     ???????                the tail of the last turn

Windows and snapshots are of use only near the frontier, where the groups with full attention have their first hole.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from kvkeep.core.cover import Piece, cover
from kvkeep.core.position import Position
from kvkeep.core.retention import MARK_TOKENS, Full, State
from kvkeep.tiers.base import Pages, Ref
from kvkeep.tiers.objects.storage import Stat, name_of

_FIRST_CELLS = 64
"""A long prompt's first round asks for these alone, so that a miss costs few requests."""
_FAR_PAGES = 256
"""How far back every page is tried for a window or a snapshot, if there is none near the frontier."""

Ask = Callable[[Sequence[bytes]], Sequence[Stat | None]]
"""One round of requests, for the records with these names."""


class Run:
    """What the search knows of one run of pages. Pages count from the start of the sequence."""

    def __init__(self, pages: Pages) -> None:
        self.part = pages.part
        self.position = position = pages.position or Position(0, len(pages.keys) or 1, 1, Full(), ())
        self.pages = range(position.first, position.first + len(pages.keys))
        self.is_full, self.is_state = (isinstance(position.retention, kind) for kind in (Full, State))
        self.found: list[int] = []
        """The last page of each record that has been found."""
        self._keys = [*pages.keys, *position.following]
        self._stop = position.first + len(self._keys)
        self._held: dict[int, tuple[Ref, int]] = {}
        """By page: a record that holds it, and its slot there."""
        self._asked: set[int] = set()

    def names(self, pages: Iterable[int]) -> dict[int, bytes]:
        """The names of the records that would end on these pages, but for those that are not worth a request."""
        new = [page for page in pages if page not in self._asked and page not in self._held]
        self._asked.update(new)
        return {page: name_of(self.part, self._keys[page - self.pages.start]) for page in new}

    def add(self, last: int, name: bytes, stat: Stat) -> None:
        """Note a record that ends on the page `last`."""
        self.found.append(last)
        first, ref = last + 1 - stat.pages, Ref(name, stat.size)
        for page in range(max(first, self.pages.start), min(last + 1, self.pages.stop)):
            if page not in self._held or self._held[page][1] < page - first:
                self._held[page] = ref, page - first

    def pieces(self) -> list[Piece[Ref]]:
        """As `Tier.locate` returns them."""
        return cover(range(len(self.pages)), lambda page: self._held.get(page + self.pages.start))

    def first_hole(self) -> int | None:
        return next((page for page in self.pages if page not in self._held), None)

    def between(self, start: int, stop: int) -> range:
        """The pages that end after `start` tokens and within `stop`."""
        size = self.position.page_tokens
        return range(max(start // size, self.pages.start), min(stop // size, self._stop))

    @property
    def stride(self) -> int:
        """Pages between the regular ends of records: those of a cell, or those between two marks of a state."""
        return max(MARK_TOKENS // self.position.page_tokens, 1) if self.is_state else self.position.cell_pages

    def ends(self) -> list[int]:
        """The pages on which a record ends if the pool has all of the sequence."""
        regular = range(self.pages.start + (-self.pages.start - 1) % self.stride, self._stop, self.stride)
        return sorted({*regular, *self.pages[-1:], *range(self.pages.start, self._stop)[-1:]})

    def stride_from(self, page: int) -> range:
        """The tokens from the start of a page to the next regular end."""
        size = self.position.page_tokens
        return range(page * size, (page - page % self.stride + self.stride) * size)


Round = list[tuple[Run, Iterable[int]]]


def search(runs: Sequence[Run], ask: Ask) -> None:
    """Add the records that the pool has to the runs."""
    for wanted in _plain_rounds(runs) if all(run.is_full for run in runs) else _hybrid_rounds(runs):
        guesses = [(run, page, name) for run, pages in wanted for page, name in run.names(pages).items()]
        for (run, page, name), stat in zip(guesses, ask([name for _, _, name in guesses]), strict=True):
            if stat is not None:
                run.add(page, name, stat)


def _plain_rounds(runs: Sequence[Run]) -> Iterator[Round]:
    """With full attention, nothing after the first hole is of use."""
    firsts = [run.ends()[:_FIRST_CELLS] for run in runs]
    yield list(zip(runs, firsts, strict=True))
    yield [(run, run.ends()) for run, asked in zip(runs, firsts, strict=True) if _is_whole_to(run, asked[-1:])]
    yield _tails(runs)


def _is_whole_to(run: Run, last: Sequence[int]) -> bool:
    hole = run.first_hole()
    return hole is not None and all(page < hole for page in last)


def _tails(runs: Sequence[Run]) -> Round:
    cells = [(run, run.stride_from(hole)) for run in runs if (hole := run.first_hole()) is not None]
    return [(run, run.between(cell.start, cell.stop)) for run, cell in cells]


def _hybrid_rounds(runs: Sequence[Run]) -> Iterator[Round]:
    """With no full attention to go by, the frontier is the last regular end of a window or a snapshot."""
    full, others = [run for run in runs if run.is_full], [run for run in runs if not run.is_full]
    end = max(run.pages.stop * run.position.page_tokens for run in runs)
    yield [(run, run.ends()) for run in full or others]
    frontier = _frontier(full, end) if full else max(map(_after_last_record, others), key=lambda tokens: tokens.start)
    others = [run for run in others if not _is_outdone(run, frontier.start)]
    # A hit needs a snapshot, and the nearest may be as far back as the last mark.
    near = range(frontier.start - MARK_TOKENS * any(run.is_state for run in others), frontier.stop)
    counts = [len(run.found) for run in others]
    yield _tails(full) + [(run, _needed_within(run, near)) for run in others]
    reach = _frontier(full, end).start if full else end
    if any(_is_lacking(run, count, reach) for run, count in zip(others, counts, strict=True)):
        yield [(run, _far(run, reach)) for run in others]


def _frontier(full: Sequence[Run], end: int) -> range:
    """The tokens from the first hole to the end of its cell. With no hole, the last page counts as one."""
    cells = [run.stride_from(hole) for run in full if (hole := run.first_hole()) is not None]
    last = full[0].stride_from(end // full[0].position.page_tokens - 1)
    return min(cells, key=lambda tokens: tokens.start, default=last)


def _after_last_record(run: Run) -> range:
    return run.stride_from(max(run.found, default=run.pages.start - 1) + 1)


def _is_outdone(run: Run, tokens: int) -> bool:
    """Whether the run is of snapshots, and a nearer tier has a later one within these tokens."""
    return run.is_state and (run.pages.stop + 1) * run.position.page_tokens <= tokens


def _is_lacking(run: Run, found_before: int, reach: int) -> bool:
    """Whether a run gets as far as a hit could, and the last round has found nothing of it."""
    is_open = (run.pages.stop + 1) * run.position.page_tokens > reach
    return is_open and len(run.found) == found_before and run.pages[-1] not in run.found


def _needed_within(run: Run, tokens: range) -> set[int]:
    """Where the records may end that a hit needs, if its length is among these."""
    retention, ends = run.position.retention, run.ends()
    window = run.between(tokens.start - retention.lookback - 1, tokens.stop)
    wanted = {*run.between(tokens.start, tokens.stop), *(page for page in ends if page in window)}
    if sinks := run.between(0, retention.sinks + run.position.page_tokens - 1):
        wanted |= {sinks[-1], *(page for page in ends if page < sinks[-1] + run.stride)}
    return wanted


def _far(run: Run, reach: int) -> set[int]:
    pages = run.between(0, reach)
    return {*pages[-_FAR_PAGES:], *(page for page in run.ends() if page in pages)}
