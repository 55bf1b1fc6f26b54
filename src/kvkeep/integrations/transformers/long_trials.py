"""The probe's trials at the lengths that a configuration names, such as Llama 4's `floor_scale`.

A short length is tried in full. For any length, a few tokens also run as if the others had come before them: the
cache and the mask report those columns, but no attention sees them, so the trial costs little.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import DynamicCache

from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS, CacheSpec
from kvkeep.integrations.transformers.model_inputs import make_batch
from kvkeep.integrations.transformers.readings import Readings, difference, read_attention

_NOT_A_LENGTH = re.compile(
    r"_(id|index)$|dim|heads|layers|experts|vocab|hidden|intermediate|rank|theta|softcap|scalar|multiplier"
    r"|(^|_)(d_[a-z]+|n_embd|n_inner|state_size)$"
)
_LONGEST = 1 << 20
_TOKENS = 8
"""Half of them lie past the length that is tried."""
_PAD = 3
_ALWAYS_IN_FULL = 128
_FULL_TRIAL_WORK = 1 << 28
"""A longer trial runs in full if its tokens times the model's parameters are at most this many."""
_SHIFT_TOLERANCE = 0.01
"""At least. Far positions round their angles, even in 32 bits."""

Check = Callable[[int, int], str]
"""Tries a seed's tokens up to a column, and returns what differs, or an empty string."""


class LongTrials:
    """Finds how far the model behaves as it does in the short trials. No trial goes beyond `context` columns."""

    def __init__(self, model: Any, spec: CacheSpec, tolerance: float, context: int, tries: int) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        self._accepted = inspect.signature(type(model).forward).parameters
        self._spec = spec
        self._tolerance = tolerance
        self._tries = tries
        named = set(_named_numbers(self._config.to_dict()))
        self._lengths = sorted(n for n in named if PAGE_TOKENS < n <= min(context - _TOKENS // 2, _LONGEST))
        self._in_full = max(_ALWAYS_IN_FULL, _FULL_TRIAL_WORK // model.num_parameters()) + _TOKENS // 2

    def limit(self, check: Check) -> int | None:
        """The most columns at which a check passes, if it fails at one of the named lengths."""

        def passes(columns: int) -> bool:
            return not all(check(seed, columns) for seed in range(self._tries))

        passed = PAGE_TOKENS
        for length in self._lengths:
            if not passes(length + _TOKENS // 2):
                return length - 1 if length - 1 > passed and passes(length - 1) else passed
            passed = length + _TOKENS // 2
        return None

    def check_resuming(self, seed: int, columns: int) -> str:
        """One pass, against one that stops before the length, one that crosses it, and a single step."""
        stops = (columns - _TOKENS + 2, columns - 1)
        if columns <= self._in_full:
            whole, split = (self._read(seed, columns, columns, stops=each) for each in ((), stops))
        else:
            whole, split = (self._read_late(seed, columns, is_shifted=True, stops=each) for each in ((), stops))
        return difference(whole, split, self._tolerance) if split else ""

    def check_padding(self, seed: int, columns: int) -> str:
        """The same tokens after little padding and after much. With equal shapes, even the rounding is the same."""
        early, again, late = (self._read_late(seed, end) for end in (1 + _PAD + _TOKENS,) * 2 + (columns,))
        if late and (problem := difference(early, late, self._tolerance / 8 if difference(early, again, 0) else 0)):
            return problem
        if columns > self._in_full:
            return ""
        return difference(self._read(seed, _TOKENS, _TOKENS), self._read(seed, columns, _TOKENS), self._tolerance)

    def check_shifting(self, seed: int, columns: int) -> str:
        """Positions that start at 0, against positions that count the padding too."""
        plain, shifted = (self._read_late(seed, columns, is_shifted=each) for each in (False, True))
        logits = {name: reading for name, reading in plain.items() if name == "the logits"}
        return difference(logits, shifted, max(self._tolerance, _SHIFT_TOLERANCE)) if shifted else ""

    def _read_late(self, seed: int, columns: int, *, is_shifted: bool = False, stops: tuple[int, ...] = ()) -> Readings:
        """Run only the last columns. Gives nothing for a model that needs all of them, as those with ALiBi do."""
        try:
            return self._read(seed, columns, _TOKENS, columns - _TOKENS - _PAD, is_shifted, stops)
        except torch.OutOfMemoryError:
            raise
        except (IndexError, ValueError, TypeError, RuntimeError):
            return {}

    def _read(
        self,
        seed: int,
        columns: int,
        tokens: int,
        skipped: int = 0,
        is_shifted: bool = False,
        stops: tuple[int, ...] = (),
    ) -> Readings:
        """Run a row that ends in `tokens` random tokens, less its first `skipped` columns of padding."""
        ids = torch.nn.functional.pad(random_tokens(self._config, (1, tokens), seed), (columns - tokens, 0))
        batch = make_batch(ids.to(self._model.device), [columns - tokens], self._accepted)
        if is_shifted and "position_ids" in batch.arguments:
            batch.arguments["position_ids"] += columns - tokens
        cache = _cache_after(self._config, skipped)
        for start, stop in zip((skipped, *stops), (*stops, columns), strict=True):
            logits = batch.run(self._model, cache, start, stop).logits
        return {**read_attention(self._spec, cache, slice(-_TOKENS // 2, None)), "the logits": logits[0, -1]}


def random_tokens(config: Any, shape: tuple[int, int], seed: int) -> torch.Tensor:
    """Tokens from the middle of the vocabulary, since special ones lie at its ends."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randint(config.vocab_size // 4, config.vocab_size // 2, shape, generator=generator, device="cpu")


def _cache_after(config: Any, skipped: int) -> Any:
    """An empty cache that says that `skipped` tokens have left it, as a window's do."""
    cache: Any = DynamicCache(config=config)
    length, sizes = cache.get_seq_length, cache.get_mask_sizes

    def get_mask_sizes(*args: Any, **kwargs: Any) -> tuple[int, int]:
        count, offset = sizes(*args, **kwargs)
        return count, offset + skipped

    cache.get_seq_length = lambda *args, **kwargs: length(*args, **kwargs) + skipped
    cache.get_mask_sizes = get_mask_sizes
    return cache


def _named_numbers(fields: Mapping[Any, Any]) -> Iterator[int]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _named_numbers(value)
        elif isinstance(value, int | float) and float(value).is_integer() and not _NOT_A_LENGTH.search(str(name)):
            yield int(value)
