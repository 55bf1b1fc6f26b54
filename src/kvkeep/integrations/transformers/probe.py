"""Decide whether a model can be cached, by trying it on a few tokens: known cache layers do not prove that."""

import inspect
import threading
from itertools import chain
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from transformers import DynamicCache

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS, AttentionLayer, CacheSpec, read_cache_spec
from kvkeep.integrations.transformers.identity import Identity, identify
from kvkeep.integrations.transformers.managed_cache import ManagedCache
from kvkeep.integrations.transformers.model_inputs import Batch, make_batch
from kvkeep.integrations.transformers.weights import WeightDigests
from kvkeep.store.metadata import Metadata

VERSION = 3
"""Raise it when the probe gets stricter, so that remembered verdicts lapse."""

_MAX_VERDICTS = 256
_TAIL = 4
"""Tokens after the resume. With so few, a recurrent state that was not restored is still wrong at the end."""
_TOKENS = PAGE_TOKENS + _TAIL
_PAD = 3
_TRIES = 3
"""Rounding can send a token to another expert, and that looks like a fault. A real fault shows on every try."""
_MARKER_VALUE = 1 << 12
"""Large enough to show among a window of zeros, and small enough for 16 bits."""
_TOLERANCE = {torch.bfloat16: 0.08, torch.float16: 0.02, torch.float32: 0.002}

_Readings = dict[str, torch.Tensor]


class Verdict(BaseModel):
    """The probe's result: a `spec` or a `refusal`. The disk tier stores it as JSON, so its names there must stay."""

    model_config = ConfigDict(populate_by_name=True)

    spec: CacheSpec | None = Field(default=None, validation_alias="anatomy", serialization_alias="anatomy")
    refusal: str = ""
    padding_refusal: str = ""
    """Why padded batches are not cached, though others are."""
    window_limit: int | None = None
    """A window that the cache has but attention ignores. Past it, resuming would see less than a whole prefill."""
    reads_in_turn: bool = False
    """Whether no layer's KV is read before that layer has added to it, so that later layers may still be loading."""


class Prober:
    """Probes once for each namespace, and remembers the verdict in memory and in the disk tier."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._weights = WeightDigests()
        self._verdicts: dict[str, Verdict] = {}
        self._lock = threading.Lock()

    def check(self, model: Any) -> tuple[Identity, CacheSpec, Verdict]:
        """Identify the model as it is now. Raises UnsupportedError with the reason if it cannot be cached."""
        if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
            raise UnsupportedError("something else prepares the model's inputs, as prompt tuning does")
        with self._lock:
            identity = identify(model, self._weights)
            name = f"probe {VERSION} {identity.name}"
            verdict = self._verdicts.pop(name, None) or self._recall_or_probe(model, name)
            self._verdicts[name] = verdict
            if len(self._verdicts) > _MAX_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
        if verdict.spec is None:
            raise UnsupportedError(verdict.refusal)
        return identity, verdict.spec, verdict

    def _recall_or_probe(self, model: Any, name: str) -> Verdict:
        if text := self._metadata.recall(name):
            return Verdict.model_validate_json(text)
        try:
            verdict = _probe(model)
        except (torch.OutOfMemoryError, MemoryError):
            raise UnsupportedError("there was no memory to probe the model") from None
        except Exception as error:  # The model's code can raise anything. The cause may pass, so this is not stored.
            return Verdict(refusal=f"a trial prefill failed with {type(error).__name__}: {error}")
        self._metadata.remember(name, verdict.model_dump_json(by_alias=True))
        return verdict


def _probe(model: Any) -> Verdict:
    """Run the trials. This uses up no random numbers, and none of a compiled model's recompilations."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        try:
            _check_declarations(model)
            verdicts = []
            for seed in range(_TRIES):
                verdicts.append(_Trial(model, seed).verdict())
                if verdicts[-1].spec and not verdicts[-1].padding_refusal:
                    break
            return next((verdict for verdict in reversed(verdicts) if verdict.spec), verdicts[0])
        except UnsupportedError as error:
            return Verdict(refusal=str(error))


def _check_declarations(model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder model, whose encoder is not causal")
    if getattr(config, "use_bidirectional_attention", None) in (True, "all") or not getattr(config, "is_causal", True):
        raise UnsupportedError("its attention is not causal, so a prefix's KV depends on what follows it")
    if not model._supports_default_dynamic_cache():
        raise UnsupportedError(f"{type(model).__name__} has a cache of its own kind")


class _Trial:
    """Prefills random tokens whole, and compares that with resumed, single-step and padded runs.

    Each `_check_` method returns what differs, or an empty string.
    """

    def __init__(self, model: Any, seed: int) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        self._accepted = inspect.signature(type(model).forward).parameters
        vocabulary = self._config.vocab_size  # Special tokens lie at its ends.
        generator = torch.Generator("cpu").manual_seed(seed)
        self._ids = torch.randint(
            vocabulary // 4, vocabulary // 2, (2, _PAD + _TOKENS), generator=generator, device="cpu"
        )

        random_state, batch = _random_state(model.device), self._batch(self._ids[:1, _PAD:])
        self._whole = self._empty_cache()
        logits = batch.run(model, self._whole, 0, _TOKENS).logits
        # Other threads draw from the same generators, so the model is to blame only if its results vary too.
        drawn = not all(map(torch.equal, random_state, _random_state(model.device)))
        if drawn and not torch.equal(logits, batch.run(model, self._empty_cache(), 0, _TOKENS).logits):
            _set_random_state(model.device, random_state)
            raise UnsupportedError("it draws random numbers as it runs; if that is dropout, call model.eval()")
        self._spec = read_cache_spec(self._whole, _TOKENS)
        self._expected = self._read(self._whole, logits)
        dtypes = {tensor.dtype for tensor in (*self._expected.values(), *model.parameters())}
        self._tolerance = max(_tolerance(dtype, model.device) for dtype in dtypes)

    def verdict(self) -> Verdict:
        batch = self._batch(self._ids[:1, _PAD:])
        head = self._prefilled(batch, PAGE_TOKENS)
        # This run also overwrites any state that the model keeps outside its cache.
        if problem := self._check_causal():
            return Verdict(refusal=f"its attention is not causal: later tokens change {problem}")
        in_turn = not self._spec.states and not self._check_ending(batch, _with_nan_until_written(self._resumed(head)))
        if not in_turn and (problem := self._check_ending(batch, self._resumed(head))):
            return Verdict(refusal=f"a resumed prefill differs from a whole one in {problem}")
        if problem := self._check_single_step(batch):
            return Verdict(refusal=f"a step of one token differs from a prefill in {problem}")
        windows = sorted({layer.window for layer in self._spec.attention if layer.window})
        limit = next((window for window in windows if not self._respects_window(window)), None)
        return Verdict(
            spec=self._spec, padding_refusal=self._check_padding(), window_limit=limit, reads_in_turn=in_turn
        )

    def _resumed(self, head: ManagedCache) -> ManagedCache:
        cache = ManagedCache(self._spec, self._empty_cache(), 1, PAGE_TOKENS, _TOKENS)
        cache.take_row([0], head, 0)
        cache.resume(PAGE_TOKENS)
        return cache

    def _check_causal(self) -> str:
        """Two texts share their first token. The shapes are the same, so even the rounding should hardly differ."""
        windows = [layer.window for layer in self._spec.attention if layer.window]
        tokens = min([_TAIL, *(window - 1 for window in windows)])
        firsts = []
        for rest in self._ids[:, 1:tokens]:
            cache = self._empty_cache()
            self._batch(torch.cat([self._ids[0, :1], rest])[None]).run(self._model, cache, 0, tokens)
            firsts.append(self._read_attention(cache, slice(1)))
        return _difference(firsts[0], firsts[1], self._tolerance / 8)

    def _check_single_step(self, batch: Batch) -> str:
        """A reply's KV serves later prompts. States are left out: in 16 bits, a step can round small ones away."""
        cache = self._prefilled(batch, _TOKENS - 1)
        logits = self._run(batch, cache, _TOKENS).logits
        cache.detach()
        actual = {**self._read_attention(cache.inner, slice(-_TAIL, None)), "the logits": logits[0, -1]}
        return _difference({name: self._expected[name] for name in actual}, actual, self._tolerance)

    def _respects_window(self, window: int) -> bool:
        """Whether attention ignores the tokens before a window. A stray `sliding_window` may cut only the cache."""
        if self._spec.states:  # They carry the first token past any window. Such models declare each layer's type.
            return True
        if window >= (getattr(self._config, "max_position_embeddings", None) or window + 1):
            return False  # Not worth a trial: no prompt gets that far.
        try:
            plain, marked = (
                {"the logits": self._logits_past_window(window, value)} for value in (0, min(window, _MARKER_VALUE))
            )
        except (IndexError, ValueError, TypeError):
            return False
        return not _difference(plain, marked, self._tolerance)

    def _logits_past_window(self, window: int, first_value: int) -> torch.Tensor:
        """The logits of the first token that must not see token 0, on made-up KV that takes one layer's memory."""
        cache: Any = self._empty_cache()

        def zeros(layer: AttentionLayer, tokens: int) -> list[torch.Tensor]:
            return [
                torch.zeros(1, k.shape[0], 1, k.shape[1], dtype=k.dtype, device=k.device).expand(-1, -1, tokens, -1)
                for k in (layer.keys, layer.values)
            ]

        def update(key_states: object, value_states: object, layer_idx: int, *_: object, **__: object) -> object:
            layer = next(layer for layer in self._spec.attention if layer.layer == layer_idx)
            keys, values = (tensor.contiguous() for tensor in zeros(layer, min(layer.window or window, window) + 1))
            values[:, :, 0] = first_value if layer.window == window else 0
            return keys, values

        for layer in self._spec.attention:
            inner, held = cache.layers[layer.layer], zeros(layer, min(layer.window or window, window) - 1)
            inner.lazy_initialization(*held)
            inner.keys, inner.values = held
            inner.cumulative_length = window - 1
        cache.update = update
        logits: torch.Tensor = self._batch(self._ids[:1, :2]).run(self._model, cache, 0, 2).logits
        return logits[0, -1]

    def _check_padding(self) -> str:
        batch = self._batch(self._ids, _PAD)
        if "attention_mask" not in self._accepted:
            return "the model takes no attention mask"
        try:
            problem = self._check_ending(batch, self._prefilled(batch, _PAD + PAGE_TOKENS))
        except (UnsupportedError, IndexError, ValueError, TypeError) as error:
            return f"a padded batch cannot be resumed ({error})"
        return problem and f"padding changes this model's results, in {problem}"

    def _check_ending(self, batch: Batch, cache: ManagedCache) -> str:
        logits = self._run(batch, cache, batch.columns).logits
        cache.detach()
        return _difference(self._expected, self._read(cache.inner, logits), self._tolerance)

    def _prefilled(self, batch: Batch, stop: int) -> ManagedCache:
        cache = ManagedCache(self._spec, self._empty_cache(), len(batch.pads), 0, batch.columns)
        self._run(batch, cache, stop)
        return cache

    def _run(self, batch: Batch, cache: ManagedCache, stop: int) -> Any:
        outputs = batch.run(self._model, cache.inner, cache.length, stop)
        if not cache.advance(stop):
            raise UnsupportedError("it changes its cache in other ways than by appending tokens")
        return outputs

    def _read(self, cache: Any, logits: torch.Tensor) -> _Readings:
        """The first row's results for the last tokens."""
        states = {f"the {s.kind} state {s.slot} of layer {s.layer}": s.of(cache)[0] for s in self._spec.states}
        return {**states, **self._read_attention(cache, slice(-_TAIL, None)), "the logits": logits[0, -1]}

    def _read_attention(self, cache: Any, tokens: slice) -> _Readings:
        return {
            f"the {name} of layer {layer.layer}": getattr(cache.layers[layer.layer], name)[0, :, tokens]
            for layer in self._spec.attention
            for name in ("keys", "values")
        }

    def _empty_cache(self) -> DynamicCache:
        return DynamicCache(config=self._config)

    def _batch(self, ids: torch.Tensor, pad: int = 0) -> Batch:
        """Only the first row is padded."""
        return make_batch(ids.to(self._model.device), [pad] + [0] * (len(ids) - 1), self._accepted)


def _tolerance(dtype: torch.dtype, device: torch.device) -> float:
    if dtype == torch.float32 and device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = torch.float16  # TF32 has the same ten bits.
    return _TOLERANCE.get(dtype, 0.002)


def _with_nan_until_written(cache: ManagedCache) -> ManagedCache:
    """Each layer holds NaN until the model updates it, so that an earlier read shows in the results."""
    held = [[cache.inner.layers[layer.layer] for layer in buffer.layers] for buffer in cache.buffers]
    right = [[[(view, view.clone()) for view in (layer.keys, layer.values)] for layer in layers] for layers in held]

    def restore(group: int, segment: int) -> None:
        for view, contents in right[group][segment // 2]:
            view.copy_(contents)

    for view, _ in chain(*chain(*right)):
        view.fill_(torch.nan)
    cache.before_layer = restore
    return cache


def _difference(expected: _Readings, actual: _Readings, tolerance: float) -> str:
    """The first reading that is off by more than `tolerance`, relative to its size."""
    for name, wanted in expected.items():
        finite = wanted.isfinite()  # Some models forbid tokens with infinite logits.
        size, error = wanted[finite].float().norm(), (wanted.float() - actual[name].float())[finite].norm()
        underflow = torch.finfo(torch.float16).tiny / 256 * wanted.numel() ** 0.5 * (wanted.dtype == torch.float16)
        if wanted.isnan().any() or not error <= tolerance * size + underflow:
            return f"{name} (by {error / size:.1%})"
    return ""


def _random_state(device: torch.device) -> list[torch.Tensor]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def _set_random_state(device: torch.device, states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)
