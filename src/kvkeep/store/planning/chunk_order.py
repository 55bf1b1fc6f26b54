"""The order in which a request's chunks are worth keeping. Eviction takes them from the end."""

from collections.abc import Iterator, Sequence
from operator import itemgetter

from kvkeep.core.keys import Keys
from kvkeep.core.placement import Span, cells
from kvkeep.store.jobs import Chunk

Cell = tuple[Chunk, range, Span | None, int]
"""Pages of one group within one cell of the grid, their positions, the span that has them on the device, and the
cell's place in the order."""

_END = 1 << 62


def ranked_cells(keys: Keys, chunk_tokens: int, spans: Sequence[Span], *, prefix: bool = True) -> list[Cell]:
    """The cells of `spans` and, with `prefix`, the others that are needed to continue where the spans end.

    Needed cells come first, by position, so that a tail goes before its prefix in every group at once. Then come
    the windows and snapshots that only a branch could use.
    """
    groups = keys.layout.groups
    length = max((span.run.stop * groups[span.group].page_tokens for span in spans), default=0)
    spare = len(keys) // chunk_tokens + 1
    ranked: list[Cell] = []
    for index, group in enumerate(groups):
        size, tokens = group.cell_pages(chunk_tokens), group.page_tokens
        needed = group.needed(length - length % tokens)
        own = [span for span in spans if span.group == index and span.pages]
        stretches: list[tuple[range, Span | None]] = [(span.run, span) for span in own]
        stretches += [(run, None) for need in needed if prefix for run in _outside(need, own, size)]
        # Full attention has no spare cells. Any other is spare if it lies between the first needed pages and the last.
        first = needed[0].stop if needed and not needed[0].start else 0
        last = needed[-1].start if needed else _END
        for stretch, span in stretches:
            chain, base = tuple(keys.pages(index, stretch)), stretch.start
            ranked += [
                (
                    Chunk(index, chain[run.start - base : run.stop - base]),
                    run,
                    span,
                    run.start * tokens // chunk_tokens + (spare if first <= run.start and run.stop <= last else 0),
                )
                for run in cells(stretch, size)
            ]
    ranked.sort(key=itemgetter(3))
    return ranked


def _outside(run: range, spans: Sequence[Span], cell_pages: int) -> Iterator[range]:
    """The parts of `run` in cells that no span reaches."""
    start = run.start
    for span in sorted(spans, key=lambda span: span.first):
        yield range(start, max(min(span.first - span.first % cell_pages, run.stop), start))
        start = min(max(start, -(-span.run.stop // cell_pages) * cell_pages), run.stop)
    yield range(start, run.stop)
