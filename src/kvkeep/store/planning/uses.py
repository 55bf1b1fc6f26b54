"""Describe requests to the eviction policies, and to the trace."""

import itertools
import math
import time
from collections.abc import Callable, Sequence

from kvkeep.core.hints import DEFAULT_PRIORITY
from kvkeep.core.keys import Key, Keys
from kvkeep.core.retention import Full
from kvkeep.eviction.use import Use
from kvkeep.store.planning.chunk_order import Cell

Witness = Callable[[Sequence[Key], int, int], None]
"""Told of each request once: the names of its prompt's whole blocks, its tokens, and the tokens in a block."""

_SUSPENDED_SECONDS = 30
"""A suspended request is sure to return, which no policy can tell from its prompt."""

_ids = itertools.count()


class Uses:
    def __init__(self, chunk_tokens: int | None, witness: Witness | None) -> None:
        self._chunk_tokens = chunk_tokens
        self._witness = witness

    def begin(self, keys: Keys, *, is_lookup: bool = False) -> int:
        """The id of the request that these keys belong to. A lookup after a save starts a new one."""
        visit = keys.visit
        if visit.id is None or (is_lookup and visit.has_saved):
            visit.id, visit.prompt_tokens, visit.has_saved = next(_ids), len(keys), False
            if self._witness is not None:
                tokens = keys.layout.chunk_tokens(self._chunk_tokens)
                self._witness(_names(keys, tokens, len(keys)), len(keys), tokens)
        return visit.id

    def describe(self, keys: Keys, cells: Sequence[Cell], *, prefix: bool = True) -> Use:
        request, hints, groups = self.begin(keys), keys.hints, keys.layout.groups
        tokens, now = keys.layout.chunk_tokens(self._chunk_tokens), time.time()
        keep_for, keep_tokens = hints.keep_for, hints.keep_tokens
        if keys.visit.is_suspended and (keep_for < _SUSPENDED_SECONDS or keep_tokens):
            keep_for, keep_tokens = _SUSPENDED_SECONDS, None
        stride, chain = tokens // keys.layout.key_tokens, keys.chain
        is_full = [isinstance(group.retention, Full) for group in groups]
        # Of a long sequence, windows and states keep only the end, so they count only in a model with nothing else.
        sizes = [
            g.page_bytes * tokens // g.page_tokens
            for g in itertools.compress(groups, is_full if any(is_full) else groups)
        ]
        return Use(
            request,
            size=max(sum(sizes), 1),
            chain=_names(keys, tokens, keys.visit.prompt_tokens) if prefix else None,
            places=[place for _, _, _, place in cells],
            parents=[
                chain[place * stride - 1] if place and is_full[chunk.group] else None for chunk, _, _, place in cells
            ],
            level=hints.priority - DEFAULT_PRIORITY,
            now=now,
            until=now + keep_for if keep_for else 0.0,
            kept_blocks=math.inf if keep_tokens is None else -(-keep_tokens // tokens),
            stores=hints.stores,
            is_over=hints.last_turn and prefix,
        )


def _names(keys: Keys, block_tokens: int, length: int) -> list[Key]:
    stride = block_tokens // keys.layout.key_tokens
    return keys.chain[stride - 1 : length // keys.layout.key_tokens : stride]
