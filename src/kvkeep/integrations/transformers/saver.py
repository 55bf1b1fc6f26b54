"""Save the prompts and the replies of a call, without making the call wait for the store."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from kvkeep.core.keys import Keys
from kvkeep.core.lease import Lease
from kvkeep.core.retention import MARK_TOKENS
from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS
from kvkeep.integrations.transformers.managed_cache import Checkpoint, ManagedCache
from kvkeep.integrations.transformers.prompts import DistinctPrompt
from kvkeep.store.store import Store
from kvkeep.store.tickets import Save

SPARE_TOKENS = 256
"""How many more tokens than it holds a cache has room for."""
_MAX_RETAINED_BYTES = 128 << 20
"""While calls that have returned keep more KV than this alive for their saves, new saves are dropped."""
_COPY_RATE = 2e9
"""Bytes a second at which a cache can be copied into fresh memory, roughly."""


@contextlib.contextmanager
def unless_closed(store: Store) -> Iterator[None]:
    """Ignore the error of a store that another thread has just closed, so that the call goes on without it."""
    try:
        yield
    except RuntimeError:
        if store.is_open:
            raise


@dataclass(eq=False)
class Saver:
    """Starts the saves of one call. `returned` is shared: the calls that have ended while their saves have not."""

    store: Store
    returned: set["Saver"]
    saves: list[Save] = field(default_factory=list)
    retained_bytes: int = 0

    def save(
        self, cache: ManagedCache, row: int, pad: int, keys: Keys, checkpoint: Checkpoint, *, windows_only: bool = False
    ) -> None:
        device, spans = cache.pages(row, pad, checkpoint, windows_only=windows_only)
        if not spans or not self.store.is_open:
            return
        self._forget_finished()
        if sum(saver.retained_bytes for saver in list(self.returned)) > _MAX_RETAINED_BYTES:
            self.store.drop_save(keys)
            return
        # The lease has nothing to do: buffers are never overwritten, and the job's fence keeps them alive.
        with unless_closed(self.store):
            self.saves.append(self.store.save(keys, spans, fence=device.fence(), lease=Lease()))
        self.retained_bytes = max(self.retained_bytes, cache.size())

    def save_prompts(self, cache: ManagedCache, prompts: Sequence[DistinctPrompt]) -> None:
        """Save each prompt's latest checkpoint, unless that has been done."""
        for prompt in prompts:
            if prompt.checkpoint is not None:
                self.save(cache, prompt.rows[0], prompt.pad, prompt.keys, prompt.checkpoint)
                prompt.checkpoint = None

    def let_go(self, cache: ManagedCache) -> None:
        """Free a cache for a caller who may write to it: wait for the saves, unless copying the cache is faster."""
        deadline = time.monotonic() + self.retained_bytes / _COPY_RATE
        if not all(self.store.wait(save, deadline - time.monotonic()) for save in self.saves):
            cache.unshare()

    def finish(self) -> None:
        self.returned.add(self)
        self._forget_finished()

    def _forget_finished(self) -> None:
        self.returned.difference_update([s for s in list(self.returned) if all(save.done for save in s.saves)])


@dataclass
class _Row:
    """One row of the batch: its prompt, its reply so far, and where it can be resumed."""

    prompt: DistinctPrompt
    reply: list[int]
    """The tokens that the model was really given, which is what its KV depends on."""
    latest: Checkpoint | None = None
    unsaved: Checkpoint | None = None
    """The latest checkpoint that is followed by more than the padding that a finished row receives."""

    def keys(self) -> Keys:
        keys = self.prompt.keys.fork()
        keys.extend(self.reply)
        return keys


class ReplyTracker:
    """Records the tokens of each row as they are generated, and saves the rows at checkpoints and at the end.

    `limit` is the last length that can be saved, and `pad_token` what finished rows receive.
    """

    def __init__(
        self, cache: ManagedCache, prompts: Sequence[DistinctPrompt], saver: Saver, limit: int, pad_token: int | None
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
        if cache.spec.states:
            self._take_checkpoints([None] * len(self._rows))

    def step(self, ids: torch.Tensor | None) -> None:
        """Note a forward pass on this cache."""
        cache = self.cache
        if ids is None or ids.shape != (len(self._rows), 1) or cache.length >= self._limit:
            cache.detach()
        if ids is None or not cache.advance(cache.length + 1):
            return
        self._saver.save_prompts(cache, self._prompts)  # The first token is out, so copies no longer compete with it.
        tokens = ids[:, 0].tolist()
        for row, token in zip(self._rows, tokens, strict=True):
            row.reply.append(token)
        self._take_checkpoints(tokens)
        if cache.length < self._limit and any(buffer.stop == cache.length for buffer in cache.buffers):
            self._grow()

    def finish(self, *, cache_is_returned: bool) -> None:
        """Save what is left."""
        self.cache.detach()
        self._saver.save_prompts(self.cache, self._prompts)
        for index in range(len(self._rows)):
            self._save(index)
        if cache_is_returned:
            self._saver.let_go(self.cache)

    def _take_checkpoints(self, tokens: Sequence[int | None]) -> None:
        for index, (row, token) in enumerate(zip(self._rows, tokens, strict=True)):
            length = self.cache.length - row.prompt.pad
            if length % PAGE_TOKENS == 0:
                row.latest = self.cache.checkpoint(index, length)
            if row.latest is not None and (token is None or token != self._pad_token):
                row.unsaved, row.latest = row.latest, None
                if row.reply and row.unsaved.length % MARK_TOKENS == 0 and not self._has_beams:
                    self._save(index)

    def _grow(self) -> None:
        cache = self.cache
        for index, row in enumerate(self._rows):
            if row.unsaved is not None and any(buffer.window for buffer in cache.buffers):
                # Growing drops what has left the window. Beams will permute only the new storage, so this is safe.
                checkpoint = Checkpoint(row.unsaved.length)
                self._saver.save(cache, index, row.prompt.pad, row.keys(), checkpoint, windows_only=True)
        for buffer in cache.buffers:
            buffer.grow(cache.length, min(cache.length + SPARE_TOKENS, self._limit))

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
            self.cache.detach()
            self.cache.inner.reorder_cache(order)
