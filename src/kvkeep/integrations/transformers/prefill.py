"""The prefill of one call: load what the store has, compute the rest, and mark where it can be resumed."""

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kvkeep.core.hits import hit_limit, longest_hit
from kvkeep.core.keys import Keys
from kvkeep.core.lease import Lease
from kvkeep.core.retention import MARK_TOKENS
from kvkeep.errors import PagesLostError, UnsupportedError
from kvkeep.integrations.transformers.anatomy import PAGE_TOKENS, Anatomy
from kvkeep.integrations.transformers.cache import KeptCache, Mark
from kvkeep.integrations.transformers.prompts import Prompts
from kvkeep.integrations.transformers.saver import Saver, unless_closed
from kvkeep.store.tickets import Load

_STEP_TOKENS = 512
"""A resumed prefill needs an explicit mask, with which attention also computes the masked half. Steps avoid that."""

_PASS_TOKENS = {"cpu": PAGE_TOKENS}
_ACCELERATOR_PASS_TOKENS = 256
"""The fixed cost of one forward pass, in tokens. It decides between one pass for a batch and one for each row."""


@dataclass
class Prompt:
    """One distinct prompt, and the rows of the batch that hold it: beams and return sequences repeat it."""

    keys: Keys
    pad: int
    rows: list[int]
    hit: int = 0
    reused: int = 0
    mark: Mark | None = None
    """The last place from which a repeat can resume, until that has been saved."""


class Prefill:
    """`new_cache` takes the rows, `resume_at` and `stop` of a KeptCache.

    `stop` is the column up to which the batch needs room at first, and `step` the caller's own chunk size. With
    `layered`, the first layers run while a hit's later ones load.
    """

    def __init__(
        self,
        model: Any,
        anatomy: Anatomy,
        new_cache: Callable[[int, int, int], KeptCache],
        saver: Saver,
        stop: int,
        step: int | None,
        layered: bool,
    ) -> None:
        self._model = model
        self._anatomy = anatomy
        self._make_cache = new_cache
        self._caches: weakref.WeakSet[KeptCache] = weakref.WeakSet()
        self._saver = saver
        self._store = saver.store
        self._stop = stop
        self._step = step
        self._layered = layered
        self._timeout = self._store.settings.timeout
        self.tiers: set[str] = set()

    def look_up(self, prompts: Sequence[Prompt]) -> None:
        start = time.monotonic()
        for prompt in prompts:
            if hit_limit(self._anatomy.layout, len(prompt.keys)) and time.monotonic() - start < self._timeout / 2:
                with unless_closed(self._store):
                    prompt.hit = self._store.lookup(prompt.keys)
        self._timeout = max(self._timeout - (time.monotonic() - start), self._timeout / 4)

    def run(self, batch: Prompts, prompts: Sequence[Prompt]) -> tuple[KeptCache, Any]:
        """Returns the batch's cache and the model's outputs for its last column."""
        try:
            return self._run(batch, prompts)
        except BaseException:
            for cache in list(self._caches):
                cache.let_go()  # Steering is a reference cycle, which would hold the memory until a collection.
            raise

    def _new_cache(self, rows: int, resume_at: int, stop: int) -> KeptCache:
        self._caches.add(cache := self._make_cache(rows, resume_at, stop))
        return cache

    def _run(self, batch: Prompts, prompts: Sequence[Prompt]) -> tuple[KeptCache, Any]:
        if batch.pads == [0]:
            return self._resume_and_compute(batch, prompts[0], self._stop)
        if self._cheaper_together(batch, prompts):
            cache = self._new_cache(len(batch.pads), 0, self._stop)
            return cache, self._compute(batch, cache, prompts)
        cache = self._new_cache(len(batch.pads), batch.columns, self._stop)
        logits = {}
        for prompt in prompts:
            outputs = self._run_alone(batch, prompt, cache)
            logits.update(dict.fromkeys(prompt.rows, outputs.logits[:, -1:].clone()))
        cache.resume(batch.columns)
        outputs["logits"] = torch.cat([logits[row] for row in range(len(batch.pads))])
        outputs[batch.cache_name] = cache.stock
        return cache, outputs

    def _run_alone(self, batch: Prompts, prompt: Prompt, into: KeptCache) -> Any:
        """Each row resumes from its own hit, and neither padding nor a repeated row is computed."""
        alone = Prompt(prompt.keys, 0, [0], prompt.hit)
        cache, outputs = self._resume_and_compute(batch.row(prompt.rows[0]), alone, len(prompt.keys))
        cache.let_go()
        if alone.mark is not None:
            self._saver.save(cache, 0, 0, alone.keys, alone.mark)
        prompt.reused = alone.reused
        into.take_row(prompt.rows, cache, prompt.pad)
        return outputs

    def _cheaper_together(self, batch: Prompts, prompts: Sequence[Prompt]) -> bool:
        def cost(tokens: int, passes: int) -> int:
            return tokens + passes * _PASS_TOKENS.get(self._model.device.type, _ACCELERATOR_PASS_TOKENS)

        marks = [[prompt.pad + length for length in self._marks(prompt)] for prompt in prompts]
        together = cost(batch.ids.numel(), 1 + len(set().union(*marks)))
        apart = sum(cost(len(p.keys) - p.hit, 1 + sum(n > p.hit for n in self._marks(p))) for p in prompts)
        return together < apart

    def _resume_and_compute(self, batch: Prompts, prompt: Prompt, stop: int) -> tuple[KeptCache, Any]:
        """A layered load can fail after the model has started on it. All of that is then thrown away."""
        cache, load = self._resume(prompt, stop)
        try:
            outputs = self._compute(batch, cache, [prompt])
            if load is None or (self._store.wait(load) and load.complete):
                cache.before_layer = None
                self.tiers.update(load.tiers if load else ())
                return cache, outputs
        except PagesLostError:
            pass
        cache.let_go()
        cache, prompt.reused = self._new_cache(1, 0, stop), 0
        return cache, self._compute(batch, cache, [prompt])

    def _resume(self, prompt: Prompt, stop: int) -> tuple[KeptCache, Load | None]:
        """A cache that has the prompt's hit, and the load if that is still arriving."""
        if prompt.hit and self._store.is_open:
            cache = self._new_cache(1, prompt.hit, stop)
            device, spans = cache.targets(prompt.hit)
            with unless_closed(self._store):
                load = self._store.load(
                    prompt.keys,
                    spans,
                    fence=device.fence(),
                    lease=Lease(),
                    timeout=self._timeout,
                    layered=self._layered,
                )
                if load.stages > 1:
                    prompt.reused, cache.before_layer = prompt.hit, partial(self._wait_for_layer, load)
                    cache.resume(prompt.hit)
                    return cache, load
                if self._store.wait(load):  # Otherwise a copy may still be writing, and this cache is abandoned.
                    prompt.reused = longest_hit(self._anatomy.layout, load.present, prompt.hit)
            if prompt.reused:
                cache.resume(prompt.reused)
                self.tiers.update(load.tiers)
                if self._anatomy.states and (load.tiers != ("ram",) or prompt.reused == self._marks(prompt)[-1]):
                    prompt.mark = cache.mark(0, prompt.reused)  # Saving it again promotes it to RAM.
                return cache, None
            cache.let_go()
        return self._new_cache(1, 0, stop), None

    def _wait_for_layer(self, load: Load, group: int, segment: int) -> None:
        if not self._store.wait_for_layer(load, self._anatomy.layout.groups[group], segment):
            raise PagesLostError("a load ended before all its layers had arrived")

    def _marks(self, prompt: Prompt) -> list[int]:
        """The lengths at which a prompt's recurrent states are captured. The last is where a repeat would resume."""
        last = hit_limit(self._anatomy.layout, len(prompt.keys))
        return [*range(MARK_TOKENS, last, MARK_TOKENS), last] if self._anatomy.states and last else []

    def _compute(self, batch: Prompts, cache: KeptCache, prompts: Sequence[Prompt]) -> Any:
        marks = [set(self._marks(prompt)) for prompt in prompts]
        cuts = {prompt.pad + length for prompt, lengths in zip(prompts, marks, strict=True) for length in lengths}
        if self._step:
            cuts.update(range(cache.length, batch.columns, self._step))
        elif cache.length and not self._anatomy.states:
            cuts.update(range(cache.length, batch.columns - _STEP_TOKENS, _STEP_TOKENS))
        for stop in sorted(cut for cut in {*cuts, batch.columns} if cut > cache.length):
            outputs = batch.run(self._model, cache.stock, cache.length, stop)
            if not cache.advance(stop) or outputs.get(batch.cache_name, cache.stock) is not cache.stock:
                raise UnsupportedError("the model replaced or rewrote its cache during the prefill")
            for prompt, lengths in zip(prompts, marks, strict=True):
                if stop - prompt.pad in lengths:
                    if prompt.mark is not None:  # States are large, so only the latest waits for the first token.
                        self._saver.save(cache, prompt.rows[0], prompt.pad, prompt.keys, prompt.mark)
                    prompt.mark = cache.mark(prompt.rows[0], stop - prompt.pad)
        for prompt in [] if self._anatomy.states else prompts:
            prompt.mark = Mark(len(prompt.keys) // PAGE_TOKENS * PAGE_TOKENS)
        return outputs
