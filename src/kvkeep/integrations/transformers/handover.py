"""Serve a cache that kvkeep cannot manage: a static one, the caller's own, or one from which drafts are cropped.

The prefill runs in a managed cache, which is then copied into that `target`. The reply's KV is copied back.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS, CacheSpec
from kvkeep.integrations.transformers.managed_cache import Checkpoint, ManagedCache
from kvkeep.integrations.transformers.prompts import DistinctPrompt
from kvkeep.integrations.transformers.saver import SPARE_TOKENS, Saver


def check_target(target: Any, *, may_record: bool = False) -> None:
    """Raises UnsupportedError unless a cache is empty and of a known kind."""
    if type(target) not in (DynamicCache, StaticCache) or target.offloading:
        kind = "an offloaded cache" if getattr(target, "offloading", False) else f"a {type(target).__name__}"
        raise UnsupportedError(f"the call uses {kind}")
    if any(_holds_tokens(layer) for layer in target.layers):
        raise UnsupportedError("the call brings a cache of its own, which is not empty")
    if not may_record and any(getattr(layer, "record_past", False) for layer in target.layers):
        raise UnsupportedError("the call brings a cache of its own, which records its past")


def blank_for(target: Any, config: Any, spec: CacheSpec) -> DynamicCache:
    """An empty cache that keeps all that `target` would, or that the model would make if there is none."""
    blank = DynamicCache(config=config)
    if target is None:
        return blank
    if target.layer_class_to_replicate is DynamicLayer and not spec.states:  # Made without a configuration.
        blank.layers = [DynamicLayer() for _ in blank.layers]
        return blank
    usual = blank if type(target) is DynamicCache else StaticCache(config, max(target.get_max_length(), 1))
    if list(map(_kind, target.layers)) != list(map(_kind, usual.layers)):
        raise UnsupportedError("the call brings a cache of its own, whose layers are not the model's")
    return blank


def fill(target: Any, source: ManagedCache) -> None:
    """Make an empty cache hold what `source` does."""
    spec = source.spec
    try:
        for layer in spec.attention:
            held = source.inner.layers[layer.layer]
            pair = [held.keys, held.values]
            if missing := source.length - held.keys.shape[2]:  # They have left the window, and only have to be counted.
                pair = [torch.nn.functional.pad(tensor, (0, 0, missing, 0)) for tensor in pair]
            target.update(*pair, layer.layer)
        spec.create_states(target, source.rows)
        for state in spec.states:
            state.of(target).copy_(state.of(source.inner))
        spec.resume_states(target, source.length)
    except BaseException:
        target.reset()
        raise


class ReplyMirror:
    """Copies a reply's KV from `target` to the prefill's cache, a page at a time, and saves it at the end.

    It looks only after a step has accepted its tokens, so it never sees a rejected draft. `limit` is the last length
    that can be saved.
    """

    def __init__(
        self, cache: ManagedCache, target: Any, prompts: Sequence[DistinctPrompt], saver: Saver, limit: int
    ) -> None:
        self.target = target
        self._cache = cache
        self._prompts = prompts
        self._saver = saver
        self._limit = limit
        self._columns = cache.length
        self._length = cache.length - 1
        """The target's length. The first step's token is the one that the prefill has chosen."""
        self._states: dict[int, Checkpoint] = {}

    def step(self, accepted: int) -> None:
        """Note that `generate` has added tokens. The target now has all but the last."""
        self._length += accepted
        if self._length > self._columns:  # The first token is out, so copies no longer compete with it.
            self._saver.save_prompts(self._cache, self._prompts)
        for prompt in self._prompts if self._cache.spec.states and self._length <= self._limit else ():
            if (length := self._length - prompt.pad) % PAGE_TOKENS == 0:
                self._states |= {row: self._cache.checkpoint(row, length, self.target) for row in prompt.rows}
        if self._length >= self._cache.length + PAGE_TOKENS:
            self._copy()

    def finish(self, sequences: torch.Tensor | None, pad_token: int | None) -> None:
        """Save what is left. `sequences` are the rows' prompts and replies, if `generate` has returned them."""
        cache = self._cache
        self._saver.save_prompts(cache, self._prompts)
        if sequences is None or self._limit <= self._columns:
            return
        self._copy()
        replies = sequences[:, self._columns : min(cache.length, sequences.shape[1] - 1)].tolist()
        for row, prompt in {row: each for each in self._prompts for row in each.rows}.items():
            reply, keys = replies[row], prompt.keys.fork()
            while len(replies) > 1 and reply[-2:] == [pad_token] * 2:  # A row that has ended receives padding.
                reply.pop()
            keys.extend(reply)
            last = self._states.get(row) if cache.spec.states else Checkpoint(len(keys) - len(keys) % PAGE_TOKENS)
            if last is not None and prompt.reusable < last.length <= len(keys):
                self._saver.save(cache, row, prompt.pad, keys, last)

    def _copy(self) -> None:
        """Bring the cache up to date. If that is not possible, it stays as it is from now on."""
        cache, stop = self._cache, min(self._length, self._limit)
        if stop <= cache.length:
            return
        try:
            if cache.spec.attention:
                length = int(self.target.layers[cache.spec.attention[0].layer].get_seq_length())
                stop = min(stop, length)  # On an accelerator, `generate` may take its last step back.
                self._append(length, stop)
            cache.length = stop
        except (UnsupportedError, torch.OutOfMemoryError, MemoryError):
            self._limit = cache.length

    def _append(self, length: int, stop: int) -> None:
        """Copy the columns up to `stop` from a target that has `length`."""
        cache = self._cache
        chunk = cache.spec.layout.chunk_tokens(self._saver.store.settings.chunk_tokens)
        for buffer in cache.buffers:
            if stop > buffer.stop:  # Of the prompt, only the chunk that the reply continues is still needed.
                buffer.grow(cache.length, min(stop + SPARE_TOKENS, self._limit), self._columns - chunk)
            for at, layer in enumerate(buffer.layers):
                held = self.target.layers[layer.layer]
                first = min(length, held.keys.shape[2]) - (length - cache.length)
                new = [tensor[:, :, first : first + stop - cache.length] for tensor in (held.keys, held.values)]
                if first < 0 or not 0 <= self._length - length <= 1 or not buffer.append(at, *new):
                    raise UnsupportedError("the cache has not kept the new tokens")


def _holds_tokens(layer: Any) -> bool:
    length = layer.get_seq_length() if hasattr(layer, "get_seq_length") else 0
    return bool(length) or any(getattr(layer, "has_previous_state", {}).values())


def _kind(layer: Any) -> tuple[type, int | None]:
    return type(layer), layer.get_max_length()
