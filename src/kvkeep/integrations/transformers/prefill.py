"""The prefill of one call: load what the store has, compute the rest, and take checkpoints to save."""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kvkeep.core.hits import hit_limit, longest_hit
from kvkeep.core.lease import Lease
from kvkeep.core.retention import MARK_TOKENS
from kvkeep.errors import PagesLostError, UnsupportedError
from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS, CacheSpec
from kvkeep.integrations.transformers.kv_buffer import Allocate
from kvkeep.integrations.transformers.managed_cache import Checkpoint, ManagedCache
from kvkeep.integrations.transformers.model_inputs import Batch
from kvkeep.integrations.transformers.saver import DistinctPrompt, Saver, unless_closed
from kvkeep.store.tickets import Load

_STEP_TOKENS = 512
"""A resumed prefill needs an explicit mask, with which attention also computes the masked half. Steps avoid that."""

_PASS_TOKENS = {"cpu": PAGE_TOKENS}
_ACCELERATOR_PASS_TOKENS = 256
"""The fixed cost of one forward pass, in tokens. It decides between one pass for a batch and one for each row."""


@dataclass(eq=False)
class Prefill:
    """Runs a batch in one piece, or prompt by prompt where their hits make that cheaper."""

    model: Any
    spec: CacheSpec
    blank: Any
    """The empty cache that `generate` made."""
    memory: Allocate
    saver: Saver
    stop: int
    """The column up to which the batch needs room at first."""
    step: int | None
    """The caller's own `prefill_chunk_size`."""
    layered: bool
    """Whether the first layers may run while a hit's later ones load."""

    def __post_init__(self) -> None:
        self.tiers: set[str] = set()
        self._caches: weakref.WeakSet[ManagedCache] = weakref.WeakSet()
        self._store = self.saver.store
        self._timeout = self._store.settings.timeout

    def look_up(self, prompts: Sequence[DistinctPrompt]) -> None:
        """Set each prompt's `hit`. The lookups and the loads share one timeout."""
        start = time.monotonic()
        for prompt in prompts:
            if hit_limit(self.spec.layout, len(prompt.keys)) and time.monotonic() - start < self._timeout / 2:
                with unless_closed(self._store):
                    prompt.hit = self._store.lookup(prompt.keys)
        self._timeout = max(self._timeout - (time.monotonic() - start), self._timeout / 4)

    def run(self, batch: Batch, prompts: Sequence[DistinctPrompt]) -> tuple[ManagedCache, Any]:
        """Returns the batch's cache and the model's outputs for its last column."""
        try:
            return self._run(batch, prompts)
        except BaseException:
            for cache in list(self._caches):
                cache.detach()  # Else a reference cycle would hold the memory until a collection.
            raise

    def _new_cache(self, rows: int, resume_at: int, stop: int) -> ManagedCache:
        cache = ManagedCache(self.spec, self.blank, rows, resume_at, stop, self.memory, self._store.settings.copier)
        self._caches.add(cache)
        return cache

    def _run(self, batch: Batch, prompts: Sequence[DistinctPrompt]) -> tuple[ManagedCache, Any]:
        if batch.pads == [0]:
            return self._resume_and_compute(batch, prompts[0], self.stop)
        if self._cheaper_together(batch, prompts):
            cache = self._new_cache(len(batch.pads), 0, self.stop)
            return cache, self._compute(batch, cache, prompts)
        cache = self._new_cache(len(batch.pads), batch.columns, self.stop)
        logits = {}
        for prompt in prompts:
            outputs = self._run_alone(batch, prompt, cache)
            logits.update(dict.fromkeys(prompt.rows, outputs.logits[:, -1:].clone()))
        cache.resume(batch.columns)
        outputs["logits"] = torch.cat([logits[row] for row in range(len(batch.pads))])
        outputs[batch.cache_name] = cache.inner
        return cache, outputs

    def _run_alone(self, batch: Batch, prompt: DistinctPrompt, into: ManagedCache) -> Any:
        """Prefill one prompt from its own hit, without padding, and copy it into its rows of the batch's cache."""
        alone = DistinctPrompt(prompt.keys, 0, [0], prompt.hit)
        cache, outputs = self._resume_and_compute(batch.row(prompt.rows[0]), alone, len(prompt.keys))
        cache.detach()
        if alone.checkpoint is not None:
            self.saver.save(cache, 0, 0, alone.keys, alone.checkpoint)
        prompt.reused = alone.reused
        into.take_row(prompt.rows, cache, prompt.pad)
        return outputs

    def _cheaper_together(self, batch: Batch, prompts: Sequence[DistinctPrompt]) -> bool:
        def cost(tokens: int, passes: int) -> int:
            return tokens + passes * _PASS_TOKENS.get(self.model.device.type, _ACCELERATOR_PASS_TOKENS)

        checkpoints = [[prompt.pad + length for length in self._checkpoint_lengths(prompt)] for prompt in prompts]
        together = cost(batch.ids.numel(), 1 + len(set().union(*checkpoints)))
        apart = sum(cost(len(p.keys) - p.hit, 1 + sum(n > p.hit for n in self._checkpoint_lengths(p))) for p in prompts)
        return together < apart

    def _resume_and_compute(self, batch: Batch, prompt: DistinctPrompt, stop: int) -> tuple[ManagedCache, Any]:
        """Prefill one unpadded prompt. If a layered load fails after the model has started, compute all of it anew."""
        cache, load = self._resume(prompt, stop)
        try:
            outputs = self._compute(batch, cache, [prompt])
            if load is None or (self._store.wait(load) and load.complete):
                cache.before_layer = None
                self.tiers.update(load.tiers if load else ())
                return cache, outputs
        except PagesLostError:
            pass
        cache.detach()
        cache, prompt.reused = self._new_cache(1, 0, stop), 0
        return cache, self._compute(batch, cache, [prompt])

    def _resume(self, prompt: DistinctPrompt, stop: int) -> tuple[ManagedCache, Load | None]:
        """A cache that has the prompt's hit, and the load if that is still arriving."""
        if prompt.hit and self._store.is_open:
            cache = self._new_cache(1, prompt.hit, stop)
            device, spans = cache.load_targets(prompt.hit)
            with unless_closed(self._store):
                load = self._store.load(
                    prompt.keys,
                    spans,
                    fence=device.fence(),
                    lease=Lease(),
                    timeout=self._timeout,
                    layered=self.layered,
                )
                if load.stages > 1:
                    prompt.reused, cache.before_layer = prompt.hit, partial(self._wait_for_layer, load)
                    cache.resume(prompt.hit)
                    return cache, load
                if self._store.wait(load):  # Otherwise a copy may still be writing, and this cache is abandoned.
                    prompt.reused = longest_hit(self.spec.layout, load.present, prompt.hit)
            if prompt.reused:
                cache.resume(prompt.reused)
                self.tiers.update(load.tiers)
                if self.spec.states and (
                    load.tiers != ("ram",) or prompt.reused == self._checkpoint_lengths(prompt)[-1]
                ):
                    prompt.checkpoint = cache.checkpoint(0, prompt.reused)  # Saving it again promotes it to RAM.
                return cache, None
            cache.detach()
        return self._new_cache(1, 0, stop), None

    def _wait_for_layer(self, load: Load, group: int, segment: int) -> None:
        if not self._store.wait_for_layer(load, self.spec.layout.groups[group], segment):
            raise PagesLostError("a load ended before all its layers had arrived")

    def _checkpoint_lengths(self, prompt: DistinctPrompt) -> list[int]:
        """The lengths at which a prompt's recurrent states are captured. The last is where a repeat would resume."""
        last = hit_limit(self.spec.layout, len(prompt.keys))
        return [*range(MARK_TOKENS, last, MARK_TOKENS), last] if self.spec.states and last else []

    def _compute(self, batch: Batch, cache: ManagedCache, prompts: Sequence[DistinctPrompt]) -> Any:
        """Run the model from the cache's length to the batch's end, stopping wherever a checkpoint is due."""
        checkpoints = [set(self._checkpoint_lengths(prompt)) for prompt in prompts]
        cuts = {prompt.pad + length for prompt, lengths in zip(prompts, checkpoints, strict=True) for length in lengths}
        if self.step:
            cuts.update(range(cache.length, batch.columns, self.step))
        elif cache.length and not self.spec.states:
            cuts.update(range(cache.length, batch.columns - _STEP_TOKENS, _STEP_TOKENS))
        for stop in sorted(cut for cut in {*cuts, batch.columns} if cut > cache.length):
            outputs = batch.run(self.model, cache.inner, cache.length, stop)
            if not cache.advance(stop) or outputs.get(batch.cache_name, cache.inner) is not cache.inner:
                raise UnsupportedError("the model replaced or rewrote its cache during the prefill")
            for prompt, lengths in zip(prompts, checkpoints, strict=True):
                if stop - prompt.pad in lengths:
                    if prompt.checkpoint is not None:  # States are large, so only the latest waits for the first token.
                        self.saver.save(cache, prompt.rows[0], prompt.pad, prompt.keys, prompt.checkpoint)
                    prompt.checkpoint = cache.checkpoint(prompt.rows[0], stop - prompt.pad)
        for prompt in [] if self.spec.states else prompts:
            prompt.checkpoint = Checkpoint(len(prompt.keys) // PAGE_TOKENS * PAGE_TOKENS)
        return outputs
