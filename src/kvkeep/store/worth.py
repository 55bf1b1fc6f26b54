"""The order in which a request's chunks are worth keeping. Eviction takes them from the end."""

from collections.abc import Sequence
from typing import NamedTuple

from kvkeep.core.layout import Layout
from kvkeep.core.placement import Span, cells


class Cell(NamedTuple):
    """A run of one group's pages within one cell of the grid, and the span that has them on the device, if any."""

    group: int
    run: range
    span: Span | None


def ranked_cells(layout: Layout, chunk_tokens: int, spans: Sequence[Span]) -> list[Cell]:
    """The cells of `spans`, and the others that are needed to continue where the spans end.

    Needed cells come first, by position, so that a tail goes before its prefix in every group at once. Then come
    the windows and snapshots that only a branch could use.
    """
    length = max((span.run.stop * layout.groups[span.group].page_tokens for span in spans), default=0)
    ranked: list[tuple[tuple[bool, int], Cell]] = []
    for index, group in enumerate(layout.groups):
        size = group.cell_pages(chunk_tokens)
        needed = group.needed(length - length % group.page_tokens)
        found = [Cell(index, run, span) for span in spans if span.group == index for run in cells(span.run, size)]
        offered = {cell.run.start // size for cell in found}
        found += [
            Cell(index, run, None) for need in needed for run in cells(need, size) if run.start // size not in offered
        ]
        for cell in found:
            spare = not any(need.start < cell.run.stop and cell.run.start < need.stop for need in needed)
            ranked.append(((spare, cell.run.start * group.page_tokens), cell))
    return [cell for _, cell in sorted(ranked, key=lambda pair: pair[0])]
