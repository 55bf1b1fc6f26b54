"""Choose each request's next token."""

import math
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvkeep.errors import SettingsError
from kvkeep.paged.cache import check_count

_MIN_TEMPERATURE = 1e-5
"""Dividing by a lower temperature could overflow, and the result would be greedy anyway."""

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""As transformers' `LogitsProcessor`: from the tokens so far and the scores, each with one row, to new scores."""


def own_stop_tokens(model: Any) -> list[int]:
    own = model.generation_config.eos_token_id
    return [own] if isinstance(own, int) else list(own or ())


class Sampler:
    """One request's sampling settings. Its generator is on the CPU, so a seed draws alike in any batch or device."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None, processors: Iterable[Processor]
    ) -> None:
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise SettingsError(f"temperature: {temperature!r} is not a number of at least 0. Example: 0.7")
        if not isinstance(top_p, int | float) or not 0 < top_p <= 1:
            raise SettingsError(f"top_p: {top_p!r} is not a number above 0 and up to 1. Example: 0.9")
        if seed is not None and not (isinstance(seed, int) and 0 <= seed < 1 << 64):
            raise SettingsError(f"seed: {seed!r} is not a whole number from 0 to 2**64 - 1. Example: 7")
        self._is_greedy = temperature < _MIN_TEMPERATURE
        self._processors = list(processors)
        self._warpers = LogitsProcessorList([TemperatureLogitsWarper(max(float(temperature), _MIN_TEMPERATURE))])
        if top_k is not None:
            self._warpers.append(TopKLogitsWarper(check_count("top_k", top_k)))
        if top_p < 1:
            self._warpers.append(TopPLogitsWarper(top_p))
        self._seed = secrets.randbits(64) if seed is None else seed
        self._generator: torch.Generator | None = None

    @property
    def takes_likeliest(self) -> bool:
        return self._is_greedy and not self._processors

    def draw(self, tokens: Sequence[int], logits: torch.Tensor) -> int:
        """The token that follows `tokens`."""
        scores = logits[None].to("cpu", copy=True)
        if self._processors:
            ids = torch.from_numpy(np.array([tokens], np.int64))
            for processor in self._processors:
                scores = processor(ids, scores)
            if not scores.max().isfinite():
                raise ValueError("the logits processors leave no token with a finite score")
        if self._is_greedy:
            return int(scores.argmax())
        self._generator = self._generator or torch.Generator("cpu").manual_seed(self._seed)
        chances = self._warpers(None, scores).softmax(-1)  # type: ignore[arg-type]
        return int(torch.multinomial(chances, 1, generator=self._generator))


class Scores:
    """The logits of a pass. Each row's likeliest token is found at once, and any other on demand."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits.float()
        self._logprobs = self._logits.log_softmax(-1)
        best = self._logits.argmax(-1, keepdim=True)
        self._best = list(zip(best[:, 0].tolist(), self._logprobs.gather(1, best)[:, 0].tolist(), strict=True))

    def choose(self, row: int, sampler: Sampler, tokens: Sequence[int]) -> tuple[int, float]:
        """A row's next token, and its log-probability under the model, before any temperature or cut."""
        if math.isnan(self._best[row][1]):  # Minus infinity only forbids a token.
            raise FloatingPointError("the model's logits are NaN or infinite")
        if sampler.takes_likeliest:
            return self._best[row]
        token = sampler.draw(tokens, self._logits[row])
        return token, float(self._logprobs[row, token])
