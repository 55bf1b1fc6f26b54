"""Follow a call from its first token to its last, and save its prompts and replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from kvkeep.core.keys import Keys
from kvkeep.core.retention import MARK_TOKENS
from kvkeep.integrations.transformers.anatomy import PAGE_TOKENS
from kvkeep.integrations.transformers.cache import KeptCache, Mark
from kvkeep.integrations.transformers.prefill import Prompt
from kvkeep.integrations.transformers.saver import Saver

SPARE_TOKENS = 256
"""How far a cache's room reaches past its length."""


@dataclass
class _Row:
    prompt: Prompt
    reply: list[int]
    """The tokens that the model was really given, which is what its KV depends on."""
    latest: Mark | None = None
    unsaved: Mark | None = None
    """The latest mark that is followed by more than the padding that a finished row receives."""

    def keys(self) -> Keys:
        keys = self.prompt.keys.fork()
        keys.extend(self.reply)
        return keys


class Reply:
    """`limit` is the last length that is worth following, and `pad_token` what finished rows receive."""

    def __init__(
        self, cache: KeptCache, prompts: Sequence[Prompt], saver: Saver, limit: int, pad_token: int | None
    ) -> None:
        self.cache = cache
        self._prompts = prompts
        self._saver = saver
        self._limit = limit
        self._columns = cache.length
        by_index = {index: _Row(prompt, []) for prompt in prompts for index in prompt.rows}
        self._rows = [by_index[index] for index in range(len(by_index))]
        self._pad_token = pad_token if len(self._rows) > 1 else None
        self._has_beams = False
        cache.on_reorder = self._reorder
        if cache.anatomy.states:
            self._mark([None] * len(self._rows))

    def step(self, ids: torch.Tensor | None) -> None:
        """Note a forward pass on this cache."""
        cache = self.cache
        if ids is None or ids.shape != (len(self._rows), 1) or cache.length >= self._limit:
            cache.let_go()
        if ids is None or not cache.advance(cache.length + 1):
            return
        self._save_prompts()  # The first token is out, so copies no longer compete with it.
        tokens = ids[:, 0].tolist()
        for row, token in zip(self._rows, tokens, strict=True):
            row.reply.append(token)
        self._mark(tokens)
        if cache.length < self._limit and any(tape.stop == cache.length for tape in cache.tapes):
            self._grow()

    def finish(self, *, cache_is_returned: bool) -> None:
        self.cache.let_go()
        self._save_prompts()
        for index in range(len(self._rows)):
            self._save(index)
        if cache_is_returned and not self._saver.let_go_soon():
            self.cache.unshare()

    def _mark(self, tokens: Sequence[int | None]) -> None:
        for index, (row, token) in enumerate(zip(self._rows, tokens, strict=True)):
            length = self.cache.length - row.prompt.pad
            if length % PAGE_TOKENS == 0:
                row.latest = self.cache.mark(index, length)
            if row.latest is not None and (token is None or token != self._pad_token):
                row.unsaved, row.latest = row.latest, None
                if row.reply and row.unsaved.length % MARK_TOKENS == 0 and not self._has_beams:
                    self._save(index)

    def _grow(self) -> None:
        cache = self.cache
        for index, row in enumerate(self._rows):
            if row.unsaved is not None and any(tape.window for tape in cache.tapes):
                # Growing drops what has left the window. Beams will permute only the new storage, so this is safe.
                mark = Mark(row.unsaved.length)
                self._saver.save(cache, index, row.prompt.pad, row.keys(), mark, windows_only=True)
        for tape in cache.tapes:
            tape.grow(cache.length, min(cache.length + SPARE_TOKENS, self._limit))

    def _save_prompts(self) -> None:
        for prompt in self._prompts:
            if prompt.mark is not None:
                self._saver.save(self.cache, prompt.rows[0], prompt.pad, prompt.keys, prompt.mark)
                prompt.mark = None

    def _save(self, index: int) -> None:
        row = self._rows[index]
        if row.unsaved is not None:
            self._saver.save(self.cache, index, row.prompt.pad, row.keys(), row.unsaved)
            row.unsaved = None

    def _reorder(self, order: torch.Tensor) -> None:
        """Beams of one prompt differ only in their replies, so only those move, and saves wait for the end."""
        self._has_beams = True
        rows = [self._rows[index] for index in order.tolist()]
        same_prompts = [id(row.prompt) for row in rows] == [id(row.prompt) for row in self._rows]
        # After the last step the order is arbitrary, and could drop the beam that wins.
        if same_prompts and self.cache.length < self._limit:
            self._rows = [replace(row, reply=row.reply.copy()) for row in rows]
            self.cache.reorder(order, self._columns)
        else:
            self.cache.let_go()
            self.cache.stock.reorder_cache(order)
