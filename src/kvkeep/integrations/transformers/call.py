"""One call of `generate`: its prefill, its reply, and the report on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kvkeep.core.hints import Hints
from kvkeep.core.keys import Keys
from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.cache_spec import CacheSpec
from kvkeep.integrations.transformers.identity import Identity
from kvkeep.integrations.transformers.kv_buffer import Allocate
from kvkeep.integrations.transformers.model_inputs import CACHE_NAMES, Batch
from kvkeep.integrations.transformers.prefill import Prefill
from kvkeep.integrations.transformers.probe import Verdict
from kvkeep.integrations.transformers.saver import SPARE_TOKENS, DistinctPrompt, ReplyTracker, Saver
from kvkeep.tiers.registry import TIERS


@dataclass(frozen=True)
class Report:
    """What kvkeep did for a call. Counts are sums over its prompts, without padding and before beams repeat them."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    tier: str | None = None
    """Where the cached tokens came from: "ram", "disk", "pool", or several, as in "ram+disk"."""
    reason: str | None = None
    """Why the call ran without kvkeep, if it did."""
    miss: str | None = None
    """Why less was reused than could have been, for the prompt that had the most to compute."""


class Call:
    """The state of one call, from the start of `generate` to its return. `arguments` are its keywords."""

    def __init__(
        self, saver: Saver, memory: Allocate, salt: bytes | str, hints: Hints, arguments: dict[str, Any]
    ) -> None:
        self.has_own_cache = any(arguments.get(name) is not None for name in CACHE_NAMES)
        self.has_prefilled = False
        self._saver = saver
        self._memory = memory
        self._salt = salt
        self._hints = hints
        self._reply: ReplyTracker | None = None

    def prefill(
        self,
        model: Any,
        identity: Identity,
        spec: CacheSpec,
        verdict: Verdict,
        batch: Batch,
        config: Any,
        arguments: dict[str, Any],
        report: Callable[[Report], None],
    ) -> Any:
        """Stand in for the model's own prefill. After an UnsupportedError, that can still run."""
        limit = _length_limit(identity, verdict, batch, config.max_length)
        label = str(model.name_or_path or type(model).__name__)
        keys = partial(Keys, salt=self._salt, adapter=batch.variant, model=label, hints=self._hints)
        distinct: dict[bytes, DistinctPrompt] = {}
        for row, (tokens, pad) in enumerate(zip(batch.tokens(), batch.pads, strict=True)):
            if (name := tokens.tobytes()) not in distinct:
                distinct[name] = DistinctPrompt(keys(spec.layout, identity.namespace, tokens), pad, [])
            distinct[name].rows.append(row)
        prompts = list(distinct.values())

        def total(count: Callable[[DistinctPrompt], int]) -> int:
            return sum(count(prompt) * len(prompt.rows) for prompt in prompts) // repeats(config)

        blank, stop = arguments[batch.cache_name], min(batch.columns + SPARE_TOKENS, limit)
        prefill = Prefill(
            model, spec, blank, self._memory, self._saver, stop, config.prefill_chunk_size, verdict.reads_in_turn
        )
        prefill.look_up(prompts)
        report(Report(total(lambda p: len(p.keys)), total(lambda p: p.hit)))
        cache, outputs = prefill.run(batch, prompts)
        tier = "+".join(name for name in TIERS if name in prefill.tiers) or None
        worst = max(prompts, key=lambda prompt: len(prompt.keys) - prompt.reused)
        report(Report(total(lambda p: len(p.keys)), total(lambda p: p.reused), tier, miss=worst.keys.miss))

        arguments[batch.cache_name] = cache.inner
        pad_token = config._pad_token_tensor
        self._reply = ReplyTracker(cache, prompts, self._saver, limit, None if pad_token is None else int(pad_token))
        return outputs

    def after_forward(self, arguments: dict[str, Any]) -> None:
        """Follow the reply. Logits processors may run the model too, but on caches of their own, which are ignored."""
        if self._reply is not None and any(arguments.get(name) is self._reply.cache.inner for name in CACHE_NAMES):
            self._reply.step(arguments.get("input_ids"))

    def finish(self, result: object) -> None:
        """Save what was computed, also after an error or an interrupt, when `result` is None."""
        try:
            if self._reply is not None:
                self._reply.finish(cache_is_returned=not isinstance(result, torch.Tensor | None))
        finally:
            self._reply = None
            self._saver.finish()


def repeats(config: Any) -> int:
    """How many rows `generate` makes of each prompt."""
    return int(max(config.num_beams or 1, config.num_return_sequences or 1))


def _length_limit(identity: Identity, verdict: Verdict, batch: Batch, max_length: int) -> int:
    """The last column whose KV can be saved. Raises UnsupportedError if the prompts themselves cannot be."""
    if any(batch.pads) and verdict.padding_refusal:
        raise UnsupportedError(verdict.padding_refusal)
    limit = max(max_length - 1, batch.columns)
    if identity.rope_limit is not None:
        if batch.columns >= identity.rope_limit:
            raise UnsupportedError(f"from {identity.rope_limit} tokens on, the model's RoPE depends on the length")
        limit = min(limit, identity.rope_limit - 1)
    if verdict.window_limit is not None:
        if batch.columns > verdict.window_limit:
            raise UnsupportedError(f"the model may attend beyond its cache's {verdict.window_limit}-token window")
        limit = min(limit, verdict.window_limit)
    return limit
