"""Choose the records that cover a run of pages."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

R = TypeVar("R")


class Piece(NamedTuple, Generic[R]):
    """Part of a run of pages. `record` holds it, and starts at page `first` of the sequence; None marks a hole."""

    run: range
    record: R | None
    first: int


def cover(run: range, find: Callable[[int], tuple[R, int] | None]) -> list[Piece[R]]:
    """Split `run` into ascending pieces. `find` gives a record that holds a page, and the page's slot in it.

    Keys are chained, so a record that holds a page also holds this sequence's pages in all its earlier slots.
    Walking backwards therefore asks once for each record, not once for each page.
    """
    return list(_backwards(run, find))[::-1]


def _backwards(run: range, find: Callable[[int], tuple[R, int] | None]) -> Iterator[Piece[R]]:
    stop = hole_end = run.stop
    while stop > run.start:
        found = find(stop - 1)
        if found is None:
            stop -= 1
            continue
        if stop < hole_end:
            yield Piece(range(stop, hole_end), None, stop)
        record, slot = found
        first = stop - 1 - slot
        yield Piece(range(max(first, run.start), stop), record, first)
        stop = hole_end = max(first, run.start)
    if stop < hole_end:
        yield Piece(range(stop, hole_end), None, stop)
