"""Turn vLLM's block tables into spans."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from kvkeep.core.layout import Layout
from kvkeep.core.placement import Span
from kvkeep.core.retention import State

Tables = Sequence[Sequence[Any]]
"""For each group, a request's blocks. Block 0 stands in for those that the group has dropped or never had."""


def spans_to_load(layout: Layout, tables: Tables, held: int, length: int) -> list[Span]:
    return [
        span
        for index, group in enumerate(layout.groups)
        for run in group.needed(length)
        for span in _spans(index, tables[index], range(max(run.start, held // group.page_tokens), run.stop))
    ]


def spans_to_save(layout: Layout, chunk_tokens: int, tables: Tables, saved: int, length: int) -> list[Span]:
    """The attention blocks that have filled since `saved`, each from the start of its chunk, which it then replaces."""
    start = saved - saved % chunk_tokens
    return [
        span
        for index, group in enumerate(layout.groups)
        if not isinstance(group.retention, State) and length // group.page_tokens > saved // group.page_tokens
        for span in _spans(index, tables[index], range(start // group.page_tokens, length // group.page_tokens))
    ]


def running_states(layout: Layout, tables: Tables, length: int) -> Iterator[tuple[int, int, int]]:
    """Group, block and length of the states of a request whose step has ended at exactly `length`."""
    for index, group in enumerate(layout.groups):
        if isinstance(group.retention, State) and length % group.page_tokens == 0:
            page = length // group.page_tokens - 1
            for span in _spans(index, tables[index], range(page, page + 1)):
                yield index, span.pages[0], length


def _spans(group: int, table: Sequence[Any], run: range) -> Iterator[Span]:
    first, numbers = run.start, [block.block_id for block in table[run.start : run.stop]]
    for is_real, members in groupby(numbers, bool):
        pages = tuple(members)
        if is_real:
            yield Span(group, first, pages)
        first += len(pages)
