"""Leases on vLLM's blocks: a block that a save reads stays out of the free list, whatever becomes of its request."""

from collections.abc import Sequence
from typing import Any

_SHARE = 4
"""No new save starts while a quarter of the blocks is pinned."""


class Pins:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._held: dict[object, list[Any]] = {}
        self.count = 0
        self._reset = pool.reset_prefix_cache
        pool.reset_prefix_cache = self._reset_despite_pins

    @property
    def has_room(self) -> bool:
        return self.count < max(self._pool.num_gpu_blocks // _SHARE, 1)

    def pin(self, owner: object, numbers: Sequence[int]) -> None:
        blocks = self._held[owner] = [self._pool.blocks[number] for number in numbers]
        self._pool.touch(blocks)
        self.count += len(blocks)

    def unpin(self, owner: object) -> None:
        blocks = self._held.pop(owner, [])
        self._pool.free_blocks(reversed(blocks))  # As vLLM frees a request: its tail is evicted first.
        self.count -= len(blocks)

    def _reset_despite_pins(self) -> Any:
        """vLLM fails a reset, or raises, if any block is in use. Forgetting a pinned block's hash harms no save."""
        for blocks in self._held.values():
            self._pool.free_blocks(blocks)
        try:
            return self._reset()
        finally:
            for blocks in self._held.values():
                self._pool.touch(blocks)
