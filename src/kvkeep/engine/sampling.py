"""Choose each request's next token."""

import math
import secrets
from collections.abc import Sequence

import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvkeep.errors import SettingsError
from kvkeep.paged.cache import check_count

_MIN_TEMPERATURE = 1e-5
"""Dividing by a lower temperature could overflow, and the result would be greedy anyway."""


class Sampler:
    """One request's sampling settings. Its generator is on the CPU, so a seed draws alike in any batch or device."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float, seed: int | None) -> None:
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise SettingsError(f"temperature: {temperature!r} is not a number of at least 0. Example: 0.7")
        if not isinstance(top_p, int | float) or not 0 < top_p <= 1:
            raise SettingsError(f"top_p: {top_p!r} is not a number above 0 and up to 1. Example: 0.9")
        if seed is not None and not (isinstance(seed, int) and 0 <= seed < 1 << 64):
            raise SettingsError(f"seed: {seed!r} is not a whole number from 0 to 2**64 - 1. Example: 7")
        self.is_greedy = temperature < _MIN_TEMPERATURE
        self._warpers = LogitsProcessorList([TemperatureLogitsWarper(max(float(temperature), _MIN_TEMPERATURE))])
        if top_k is not None:
            self._warpers.append(TopKLogitsWarper(check_count("top_k", top_k)))
        if top_p < 1:
            self._warpers.append(TopPLogitsWarper(top_p))
        self._seed = secrets.randbits(64) if seed is None else seed
        self._generator: torch.Generator | None = None

    def draw(self, scores: torch.Tensor) -> int:
        self._generator = self._generator or torch.Generator("cpu").manual_seed(self._seed)
        chances = self._warpers(None, scores[None].cpu()).softmax(-1)  # type: ignore[arg-type]
        return int(torch.multinomial(chances, 1, generator=self._generator))


def choose(logits: torch.Tensor, samplers: Sequence[Sampler | None]) -> tuple[list[int], list[float]]:
    """A token for each row, and its log-probability under the model, before any temperature or cut."""
    scores = logits.float()
    tokens = scores.argmax(-1)
    for row, sampler in enumerate(samplers):
        if sampler is not None and not sampler.is_greedy:
            tokens[row] = sampler.draw(scores[row])
    return tokens.tolist(), scores.log_softmax(-1).gather(1, tokens[:, None])[:, 0].tolist()
