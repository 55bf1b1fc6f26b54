"""The prefill of one call: load what the store has, compute the rest, and take checkpoints to save."""

import math
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kvkeep.core.hits import first_hole, hit_limit, longest_hit
from kvkeep.core.keys import Keys
from kvkeep.core.lease import Lease
from kvkeep.core.retention import MARK_TOKENS
from kvkeep.errors import PagesLostError, UnsupportedError
from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS, CacheSpec
from kvkeep.integrations.transformers.kv_buffer import Allocate
from kvkeep.integrations.transformers.managed_cache import Checkpoint, ManagedCache
from kvkeep.integrations.transformers.model_inputs import Batch
from kvkeep.integrations.transformers.prompts import Branch, DistinctPrompt, find_branches
from kvkeep.integrations.transformers.saver import Saver, unless_closed
from kvkeep.store.tickets import Load

_STEP_TOKENS = 512
"""A resumed prefill needs an explicit mask, with which attention also computes the masked half. Steps avoid that."""

_PASS_TOKENS = {"cpu": PAGE_TOKENS}
_ACCELERATOR_PASS_TOKENS = 256
"""The fixed cost of one forward pass, in tokens. It decides between one pass for a batch and one for each row."""


@dataclass(eq=False)
class Prefill:
    """Runs a batch in one piece, or prompt by prompt where their hits and shared prefixes make that cheaper."""

    model: Any
    spec: CacheSpec
    blank: Any
    """An empty cache of the model's."""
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
        self._start = time.monotonic()
        self._pass_tokens = _PASS_TOKENS.get(self.model.device.type, _ACCELERATOR_PASS_TOKENS)

    def look_up(self, choices: Sequence[Keys]) -> tuple[Keys, int]:
        """Of one prompt's keys in several namespaces, the first with the longest hit, and that hit."""

        def hit(keys: Keys, *, counts: bool = False) -> int:
            if hit_limit(self.spec.layout, len(keys)) and time.monotonic() - self._start < self._timeout / 2:
                with unless_closed(self._store):
                    return self._store.lookup(keys, counts=counts)
            return 0

        best = max(choices, key=hit) if len(choices) > 1 else choices[0]
        return best, hit(best, counts=True)

    def run(self, batch: Batch, prompts: Sequence[DistinctPrompt]) -> tuple[ManagedCache, Any]:
        """Returns the batch's cache and the model's outputs for its last columns."""
        self._timeout = max(self._timeout - (time.monotonic() - self._start), self._timeout / 4)  # What lookups left.
        try:
            return self._run(batch, prompts)
        except BaseException as error:
            for cache in list(self._caches):
                cache.detach()  # Else a reference cycle would hold the memory until a collection.
            if batch.images and isinstance(error, AttributeError | LookupError | TypeError | ValueError):
                # No probe has tried this model's images in parts. If the inputs are to blame, the model will say so.
                raise UnsupportedError(f"a prefill with images failed with {type(error).__name__}") from None
            raise

    def _new_cache(self, rows: int, resume_at: int, stop: int) -> ManagedCache:
        cache = ManagedCache(self.spec, self.blank, rows, resume_at, stop, self.memory, self._store.settings.copier)
        self._caches.add(cache)
        return cache

    def _run(self, batch: Batch, prompts: Sequence[DistinctPrompt]) -> tuple[ManagedCache, Any]:
        if batch.pads == [0]:
            return self._resume_and_compute(batch, prompts[0], self.stop)
        branches = find_branches(prompts, self._pass_tokens, partial(self._last_stop, batch))
        start = self._cheapest_start(batch, branches)
        if start is None:
            return self._run_apart(batch, branches)
        if not start or (cache := self._gather(batch, branches, start)) is None:
            cache = self._new_cache(len(batch.pads), 0, self.stop)
            for prompt in prompts:
                prompt.reused, prompt.checkpoint = 0, None
        return cache, self._compute(batch, cache, prompts)

    def _last_stop(self, batch: Batch, prompt: DistinctPrompt, length: int) -> int:
        """Where a stem of up to `length` tokens ends. A state can be saved only at the end of a page."""
        if self.spec.states:
            return length - length % PAGE_TOKENS
        return length if batch.row(prompt.rows[0]).can_stop_at(length) else 0

    def _cheapest_start(self, batch: Batch, branches: Sequence[Branch]) -> int | None:
        """The column from which to compute all rows together, or None to compute each prompt alone."""

        def alone(branch: Branch) -> int:
            passes = 1 + sum(length > branch.start for length in self._checkpoint_lengths(branch.prompt))
            return branch.prompt.length - branch.start + passes * self._pass_tokens

        def together(start: int) -> int:
            stops = {leaf.prompt.pad + length for leaf in leaves for length in self._checkpoint_lengths(leaf.prompt)}
            passes = 1 + sum(stop > start for stop in stops)
            return len(batch.pads) * (batch.columns - start) + passes * self._pass_tokens

        leaves = [branch for branch in branches if not branch.is_stem]
        stems = sum(alone(branch) for branch in branches if branch.is_stem)
        starts = {leaf.prompt.pad + leaf.start for leaf in leaves}
        # Starting before a row's own column recomputes tokens, which only an accelerator does at little cost.
        may_go_back = self._pass_tokens > PAGE_TOKENS and self.spec.keeps_every_token
        can_join = (len(starts) == 1 or may_go_back) and min(starts) > max(batch.pads)
        costs = {
            None: stems + sum(map(alone, leaves)),
            min(starts): stems + together(min(starts)) if can_join else math.inf,
            0: together(0),
        }
        return min(costs, key=costs.__getitem__)

    def _leaves(self, batch: Batch, branches: list[Branch]) -> Iterator[Branch]:
        """The whole prompts, each after its stems are computed. A stem's memory goes with the last that needs it."""
        branches.reverse()
        while branches:
            if not (branch := branches.pop()).is_stem:
                yield branch
            elif (cache := self._run_alone(batch, branch)[0]).is_finite():
                branch.cache = cache

    def _run_apart(self, batch: Batch, branches: list[Branch]) -> tuple[ManagedCache, Any]:
        cache = self._new_cache(len(batch.pads), batch.columns, self.stop)
        logits = {}
        for leaf in self._leaves(batch, branches):
            own, outputs = self._run_alone(batch, leaf)
            cache.take_row(leaf.prompt.rows, own, leaf.prompt.pad, batch.columns)
            wanted = outputs.logits if "logits_to_keep" in batch.arguments else outputs.logits[:, -1:].clone()
            logits.update(dict.fromkeys(leaf.prompt.rows, wanted))
        cache.resume(batch.columns)
        outputs["logits"] = torch.cat([logits[row] for row in range(len(batch.pads))])
        outputs[batch.cache_name] = cache.inner
        return cache, outputs

    def _run_alone(self, batch: Batch, branch: Branch) -> tuple[ManagedCache, Any]:
        """Prefill and save one prompt or stem, without padding, from its own hit or its stem."""
        alone, row = branch.prompt.alone(), batch.row(branch.prompt.rows[0])
        if (stem := self._take_stem(branch, alone)) is None:
            cache, outputs = self._resume_and_compute(row, alone, alone.length)
        else:
            cache = self._new_cache(1, stem.length, alone.length)
            cache.take_row([0], stem, 0, stem.length)
            cache.resume(stem.length)
            outputs = self._compute(row, cache, [alone])
        cache.detach()
        self.saver.save_prompts(cache, [alone])
        branch.prompt.reused = alone.reused
        return cache, outputs

    def _gather(self, batch: Batch, branches: list[Branch], start: int) -> ManagedCache | None:
        """A cache with every row's hit or stem up to column `start`, or None if one of them falls short."""
        cache = self._new_cache(len(batch.pads), start, self.stop)
        for leaf in self._leaves(batch, branches):
            prompt, alone = leaf.prompt, leaf.prompt.alone()
            own = self._take_stem(leaf, alone) or self._resume(alone, alone.length, layered=False)[0]
            own.detach()
            if own.length != leaf.start:
                cache.detach()
                return None
            cache.take_row(prompt.rows, own, prompt.pad, start)
            prompt.reused, prompt.checkpoint = min(alone.reused, start - prompt.pad), alone.checkpoint
        cache.resume(start)
        return cache

    def _take_stem(self, branch: Branch, alone: DistinctPrompt) -> ManagedCache | None:
        """The cache of a branch's stem, if that is sound and longer than its hit. Then the stem's hit is its own."""
        if branch.stem is None or branch.stem.cache is None or branch.stem.prompt.length <= alone.hit:
            return None
        alone.reused = branch.stem.prompt.reused
        return branch.stem.cache

    def _resume_and_compute(self, batch: Batch, prompt: DistinctPrompt, stop: int) -> tuple[ManagedCache, Any]:
        """Prefill one unpadded prompt. If a layered load fails after the model has started, compute all of it anew."""
        cache, load = self._resume(prompt, stop, layered=self.layered)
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

    def _resume(self, prompt: DistinctPrompt, stop: int, *, layered: bool) -> tuple[ManagedCache, Load | None]:
        """A cache that has the prompt's hit, and the load if that is still arriving."""
        if prompt.hit and self._store.is_open:
            cache = self._new_cache(1, prompt.hit, stop)
            device, spans = cache.load_targets(prompt.hit)
            with unless_closed(self._store):
                load = self._store.load(
                    prompt.keys, spans, fence=device.fence(), lease=Lease(), timeout=self._timeout, layered=layered
                )
                if load.stages > 1:
                    prompt.reused, cache.before_layer = prompt.hit, partial(self._wait_for_layer, load)
                    cache.resume(prompt.hit)
                    return cache, load
                if self._store.wait(load):  # Otherwise a copy may still be writing, and this cache is abandoned.
                    prompt.reused = self._loaded_length(cache, load, prompt.hit)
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

    def _loaded_length(self, cache: ManagedCache, load: Load, hit: int) -> int:
        """A cache that has no window needs every page, also of the layers whose attention has one."""
        pairs = zip(cache.buffers, load.present, strict=False)
        whole = [first_hole(present) * PAGE_TOKENS for buffer, present in pairs if buffer.window is None]
        return longest_hit(self.spec.layout, load.present, min([hit, *whole]))

    def _wait_for_layer(self, load: Load, group: int, segment: int) -> None:
        if not self._store.wait_for_layer(load, self.spec.layout.groups[group], segment):
            raise PagesLostError("a load ended before all its layers had arrived")

    def _checkpoint_lengths(self, prompt: DistinctPrompt) -> list[int]:
        """The lengths at which a prompt's recurrent states are captured. The last is where a repeat would resume."""
        last = hit_limit(self.spec.layout, prompt.reusable + 1)
        return [*range(MARK_TOKENS, last, MARK_TOKENS), last] if self.spec.states and last else []

    def _compute(self, batch: Batch, cache: ManagedCache, prompts: Sequence[DistinctPrompt]) -> Any:
        """Run the model from the cache's length to the prompts' end, stopping wherever a checkpoint is due."""
        end, checkpoints = prompts[0].pad + prompts[0].length, [set(self._checkpoint_lengths(p)) for p in prompts]
        cuts = {prompt.pad + length for prompt, lengths in zip(prompts, checkpoints, strict=True) for length in lengths}
        if self.step:
            cuts.update(filter(batch.can_stop_at, range(cache.length, end, self.step)))
        elif cache.length and not self.spec.states:
            cuts.update(filter(batch.can_stop_at, range(cache.length, end - _STEP_TOKENS, _STEP_TOKENS)))
        for stop in sorted(cut for cut in {*cuts, end} if cut > cache.length):
            outputs = batch.run(self.model, cache.inner, cache.length, stop)
            if not cache.advance(stop) or outputs.get(batch.cache_name, cache.inner) is not cache.inner:
                raise UnsupportedError("the model replaced or rewrote its cache during the prefill")
            for prompt, lengths in zip(prompts, checkpoints, strict=True):
                if stop - prompt.pad in lengths:
                    if prompt.checkpoint is not None:  # States are large, so only the latest waits for the first token.
                        self.saver.save(cache, prompt.rows[0], prompt.pad, prompt.keys, prompt.checkpoint)
                    prompt.checkpoint = cache.checkpoint(prompt.rows[0], stop - prompt.pad)
        for prompt in [] if self.spec.states else prompts:
            prompt.checkpoint = Checkpoint(min(prompt.length, len(prompt.keys)) // PAGE_TOKENS * PAGE_TOKENS)
        return outputs
