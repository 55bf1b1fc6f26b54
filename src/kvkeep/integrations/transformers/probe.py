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
from kvkeep.integrations.transformers.compiling import uncompiled
from kvkeep.integrations.transformers.identity import Identity, context_length, identify
from kvkeep.integrations.transformers.long_trials import LongTrials, random_tokens
from kvkeep.integrations.transformers.managed_cache import ManagedCache
from kvkeep.integrations.transformers.model_inputs import Batch, make_batch
from kvkeep.integrations.transformers.readings import Readings, difference, read_attention
from kvkeep.integrations.transformers.weights import WeightDigests
from kvkeep.store.metadata import Metadata

VERSION = 4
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


class Verdict(BaseModel):
    """The probe's result: a `spec` or a `refusal`. The disk tier stores it as JSON, so its names there must stay."""

    model_config = ConfigDict(populate_by_name=True)

    spec: CacheSpec | None = Field(default=None, validation_alias="anatomy", serialization_alias="anatomy")
    refusal: str = ""
    padding_refusal: str = ""
    """Why padded batches are not cached, though others are."""
    window_limit: int | None = None
    """A window that the cache has but attention ignores. Past it, resuming would see less than a whole prefill."""
    resume_limit: int | None = None
    """The length past which a resumed prefill differs from a whole one."""
    padding_limit: int | None = None
    """The columns past which padding changes the results."""
    counts_positions: bool = False
    """Whether the model, when it is given no positions, counts them from 0 as `generate` does."""
    shift_limit: int | None = 0
    """The columns up to which a padded batch has the same logits with and without its positions."""
    reads_in_turn: bool = False
    """Whether no layer's KV is read before that layer has added to it, so that later layers may still be loading."""


class Prober:
    """Probes once for each namespace, and remembers the verdict in memory and in the disk tier."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._weights = WeightDigests()
        self._verdicts: dict[str, Verdict] = {}
        self._latest: Identity | None = None
        self._lock = threading.RLock()

    def identify(self, model: Any) -> Identity:
        """An unchanged model gets the same object again, which has its digests already."""
        with self._lock:
            identity = identify(model, self._weights)
            if self._latest is None or not identity.is_like(self._latest):
                self._latest = identity
            return self._latest

    def check(self, model: Any) -> tuple[Identity, CacheSpec, Verdict]:
        """Identify the model as it is now. Raises UnsupportedError with the reason if it cannot be cached."""
        if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
            raise UnsupportedError("something else prepares the model's inputs, as prompt tuning does")
        with self._lock:
            identity = self.identify(model)
            name = f"probe {VERSION} {identity.name}"
            verdict = self._verdicts.pop(name, None) or self._recall_or_probe(model, name, identity)
            self._verdicts[name] = verdict
            if len(self._verdicts) > _MAX_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
        if verdict.spec is None:
            raise UnsupportedError(verdict.refusal)
        return identity, verdict.spec, verdict

    def _recall_or_probe(self, model: Any, name: str, identity: Identity) -> Verdict:
        if text := self._metadata.recall(name):
            return Verdict.model_validate_json(text)
        try:
            verdict = _probe(model, identity)
        except (torch.OutOfMemoryError, MemoryError):
            raise UnsupportedError("there was no memory to probe the model") from None
        except Exception as error:  # The model's code can raise anything. The cause may pass, so this is not stored.
            return Verdict(refusal=f"a trial prefill failed with {type(error).__name__}: {error}")
        self._metadata.remember(name, verdict.model_dump_json(by_alias=True))
        return verdict


def _probe(model: Any, identity: Identity) -> Verdict:
    """Run the trials. This uses up no random numbers, and none of a compiled model's recompilations."""
    with torch.no_grad(), uncompiled():
        try:
            _check_declarations(model)
            verdicts = []
            for seed in range(_TRIES):
                verdicts.append((trial := _Trial(model, seed)).verdict())
                if verdicts[-1].spec and not verdicts[-1].padding_refusal:
                    break
            verdict = next((verdict for verdict in reversed(verdicts) if verdict.spec), verdicts[0])
            return _with_limits(model, identity, verdict, trial.tolerance)
        except UnsupportedError as error:
            return Verdict(refusal=str(error))


def _with_limits(model: Any, identity: Identity, verdict: Verdict, tolerance: float) -> Verdict:
    """Add what the trials at the configuration's lengths find."""
    if verdict.spec is None:
        return verdict
    context = context_length(model.config.get_text_config(decoder=True))
    context = min(filter(None, [context, identity.rope_limit and identity.rope_limit - 1, verdict.window_limit]))
    trials = LongTrials(model, verdict.spec, tolerance, context, _TRIES)
    limits = {"resume_limit": trials.limit(trials.check_resuming)}
    if not verdict.padding_refusal:
        limits["padding_limit"] = trials.limit(trials.check_padding)
    if verdict.shift_limit is None:
        limits["shift_limit"] = trials.limit(trials.check_shifting)
    return verdict.model_copy(update=limits)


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
        self._ids = random_tokens(self._config, (2, _PAD + _TOKENS), seed)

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
        self.tolerance = max(_tolerance(dtype, model.device) for dtype in dtypes)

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
        padding_refusal, counts_positions = self._check_padding(), not self._check_own_positions(0)
        return Verdict(
            spec=self._spec,
            padding_refusal=padding_refusal,
            window_limit=limit,
            counts_positions=counts_positions,
            shift_limit=0 if padding_refusal or not counts_positions or self._check_own_positions(_PAD) else None,
            reads_in_turn=in_turn,
        )

    def _resumed(self, head: ManagedCache) -> ManagedCache:
        cache = ManagedCache(self._spec, self._empty_cache(), 1, PAGE_TOKENS, _TOKENS)
        cache.take_row([0], head, 0, PAGE_TOKENS)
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
            firsts.append(read_attention(self._spec, cache, slice(1)))
        return difference(firsts[0], firsts[1], self.tolerance / 8)

    def _check_single_step(self, batch: Batch) -> str:
        """A reply's KV serves later prompts. States are left out: in 16 bits, a step can round small ones away."""
        cache = self._prefilled(batch, _TOKENS - 1)
        logits = self._run(batch, cache, _TOKENS).logits
        cache.detach()
        actual = {**read_attention(self._spec, cache.inner, slice(-_TAIL, None)), "the logits": logits[0, -1]}
        return difference({name: self._expected[name] for name in actual}, actual, self.tolerance)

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
        return not difference(plain, marked, self.tolerance)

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

    def _check_own_positions(self, pad: int) -> str:
        """A direct call may give no positions. Then most models count the padding too, which rotates only the keys."""
        batch, cache = self._batch(self._ids[:1, _PAD - pad :], pad), self._empty_cache()
        if batch.arguments.pop("position_ids", None) is None:
            return ""
        try:
            actual = self._read(cache, batch.run(self._model, cache, 0, batch.columns).logits)
        except (IndexError, ValueError, TypeError, AttributeError) as error:
            return str(error)
        if not pad:
            return difference(self._expected, actual, self.tolerance)
        # If positions only rotate, one of the first layer's two tensors has not seen them, and is not even rounded.
        first = [name for name in self._expected if name.startswith(("the keys", "the values"))][:2]
        if first and all(difference({name: self._expected[name]}, actual, self.tolerance / 8) for name in first):
            return first[0]
        return difference({"the logits": self._expected["the logits"]}, actual, self.tolerance)

    def _check_ending(self, batch: Batch, cache: ManagedCache) -> str:
        logits = self._run(batch, cache, batch.columns).logits
        cache.detach()
        return difference(self._expected, self._read(cache.inner, logits), self.tolerance)

    def _prefilled(self, batch: Batch, stop: int) -> ManagedCache:
        cache = ManagedCache(self._spec, self._empty_cache(), len(batch.pads), 0, batch.columns)
        self._run(batch, cache, stop)
        return cache

    def _run(self, batch: Batch, cache: ManagedCache, stop: int) -> Any:
        outputs = batch.run(self._model, cache.inner, cache.length, stop)
        if not cache.advance(stop):
            raise UnsupportedError("it changes its cache in other ways than by appending tokens")
        return outputs

    def _read(self, cache: Any, logits: torch.Tensor) -> Readings:
        """The first row's results for the last tokens."""
        states = {f"the {s.kind} state {s.slot} of layer {s.layer}": s.of(cache)[0] for s in self._spec.states}
        return {**states, **read_attention(self._spec, cache, slice(-_TAIL, None)), "the logits": logits[0, -1]}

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


def _random_state(device: torch.device) -> list[torch.Tensor]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def _set_random_state(device: torch.device, states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)
