"""vLLM's blocks in the scheduler: its block tables as spans, and leases on the blocks that saves read."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from kvkeep.core.layout import Group, Layout
from kvkeep.core.placement import Span
from kvkeep.core.retention import State

Tables = Sequence[Sequence[Any]]
"""For each group, a request's blocks. Block 0 stands in for those that the group has dropped or never had."""
_SHARE = 4
"""No new save starts while a quarter of the blocks is leased."""


class BlockLeases:
    """Keeps the blocks that a save reads out of vLLM's free list, whatever becomes of their request."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._held: dict[object, list[Any]] = {}
        self.count = 0
        self._reset = pool.reset_prefix_cache
        pool.reset_prefix_cache = self._reset_despite_leases

    @property
    def has_room(self) -> bool:
        return self.count < max(self._pool.num_gpu_blocks // _SHARE, 1)

    def take(self, owner: object, numbers: Sequence[int]) -> None:
        blocks = self._held[owner] = [self._pool.blocks[number] for number in numbers]
        self._pool.touch(blocks)
        self.count += len(blocks)

    def release(self, owner: object) -> None:
        blocks = self._held.pop(owner, [])
        self._pool.free_blocks(reversed(blocks))  # As vLLM frees a request: its tail is evicted first.
        self.count -= len(blocks)

    def _reset_despite_leases(self) -> Any:
        """Stands in for the pool's reset, which fails or raises if any block is in use, and has no hook before it.

        Forgetting a leased block's hash harms no save.
        """
        for blocks in self._held.values():
            self._pool.free_blocks(blocks)
        try:
            return self._reset()
        finally:
            for blocks in self._held.values():
                self._pool.touch(blocks)


def spans_to_load(layout: Layout, tables: Tables, held: int, length: int) -> list[Span]:
    return [
        span
        for index, group in enumerate(layout.groups)
        for run in group.needed(length)
        for span in _spans(index, tables[index], range(max(run.start, held // group.page_tokens), run.stop))
    ]


def spans_to_save(layout: Layout, chunk_tokens: int, tables: Tables, saved: int, length: int) -> list[Span]:
    """The attention blocks that have filled since `saved`, each from the start of its chunk, which it then replaces."""
    return [
        span
        for index, group in enumerate(layout.groups)
        if not isinstance(group.retention, State) and length // group.page_tokens > saved // group.page_tokens
        for run in _worth_saving(group, layout.hit_tokens, chunk_tokens, saved, length)
        for span in _spans(index, tables[index], run)
    ]


def _worth_saving(group: Group, hit_tokens: int, chunk_tokens: int, saved: int, length: int) -> list[range]:
    """Of a window that is shorter than the step between hits, only the new pages just before each hit are."""
    size = group.page_tokens
    if group.retention.lookback > hit_tokens - size:
        return [range((saved - saved % chunk_tokens) // size, length // size)]
    hits = range(saved - saved % hit_tokens + hit_tokens, length + hit_tokens, hit_tokens)
    runs = [run for hit in hits for run in group.needed(hit)]
    return [range(max(run.start, saved // size), min(run.stop, length // size)) for run in runs]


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
