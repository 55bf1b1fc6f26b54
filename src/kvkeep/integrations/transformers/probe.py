"""Try a model on a few tokens: known cache layers do not prove that it can resume from them."""

import inspect
from itertools import chain
from typing import Any

import torch
from pydantic import BaseModel
from transformers import DynamicCache

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.anatomy import PAGE_TOKENS, Anatomy, Attention, read_anatomy
from kvkeep.integrations.transformers.cache import KeptCache
from kvkeep.integrations.transformers.prompts import Prompts, make_prompts

VERSION = 3
"""Raise it when the probe gets stricter, so that remembered verdicts lapse."""

_TAIL = 4
"""So short that a recurrent state which restarted at the split is still far off at the end."""
_TOKENS = PAGE_TOKENS + _TAIL
_PAD = 3
_TRIES = 3
"""Rounding can send a token to another expert, and that looks like a fault. A real fault shows on every try."""
_LOUD = 1 << 12
"""A value that shows among a window's worth of zeros, and that 16 bits still hold."""
_TOLERANCE = {torch.bfloat16: 0.08, torch.float16: 0.02, torch.float32: 0.002}

_Readings = dict[str, torch.Tensor]


class Verdict(BaseModel):
    """Either an anatomy or a refusal. A model that is cached may still be refused for padded batches."""

    anatomy: Anatomy | None = None
    refusal: str = ""
    padding_refusal: str = ""
    window_limit: int | None = None
    """A window that the cache keeps to and attention may not. Past it, resuming would see less than a whole prefill."""
    reads_in_turn: bool = False
    """Whether no layer's KV is read before that layer has added to it, so that later layers may still be loading."""


def probe(model: Any) -> Verdict:
    """It uses up no random numbers, and none of a compiled model's recompilations."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        try:
            _check_declarations(model)
            verdicts = []
            for seed in range(_TRIES):
                verdicts.append(_Trial(model, seed).verdict())
                if verdicts[-1].anatomy and not verdicts[-1].padding_refusal:
                    break
            return next((verdict for verdict in reversed(verdicts) if verdict.anatomy), verdicts[0])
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
    def __init__(self, model: Any, seed: int) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        self._accepted = inspect.signature(type(model).forward).parameters
        vocabulary = self._config.vocab_size  # Special tokens lie at its ends.
        generator = torch.Generator("cpu").manual_seed(seed)
        self._ids = torch.randint(
            vocabulary // 4, vocabulary // 2, (2, _PAD + _TOKENS), generator=generator, device="cpu"
        )

        random_state, prompts = _random_state(model.device), self._prompts(self._ids[:1, _PAD:])
        self._whole = self._blank()
        logits = prompts.run(model, self._whole, 0, _TOKENS).logits
        # Other threads draw from the same generators, so the model is to blame only if its results vary too.
        drawn = not all(map(torch.equal, random_state, _random_state(model.device)))
        if drawn and not torch.equal(logits, prompts.run(model, self._blank(), 0, _TOKENS).logits):
            _set_random_state(model.device, random_state)
            raise UnsupportedError("it draws random numbers as it runs; if that is dropout, call model.eval()")
        self._anatomy = read_anatomy(self._whole, _TOKENS)
        self._expected = self._read(self._whole, logits)
        dtypes = {tensor.dtype for tensor in (*self._expected.values(), *model.parameters())}
        self._tolerance = max(_tolerance(dtype, model.device) for dtype in dtypes)

    def verdict(self) -> Verdict:
        prompts = self._prompts(self._ids[:1, _PAD:])
        head = self._prefilled(prompts, PAGE_TOKENS)
        # This run also overwrites any state that the model keeps outside its cache.
        if problem := self._check_causal():
            return Verdict(refusal=f"its attention is not causal: later tokens change {problem}")
        in_turn = not self._anatomy.states and not self._check_ending(prompts, _poisoned(self._resumed(head)))
        if not in_turn and (problem := self._check_ending(prompts, self._resumed(head))):
            return Verdict(refusal=f"a resumed prefill differs from a whole one in {problem}")
        if problem := self._check_single_step(prompts):
            return Verdict(refusal=f"a step of one token differs from a prefill in {problem}")
        windows = sorted({layer.window for layer in self._anatomy.attention if layer.window})
        limit = next((window for window in windows if not self._keeps_to(window)), None)
        return Verdict(
            anatomy=self._anatomy, padding_refusal=self._check_padding(), window_limit=limit, reads_in_turn=in_turn
        )

    def _resumed(self, head: KeptCache) -> KeptCache:
        cache = KeptCache(self._anatomy, self._blank(), 1, PAGE_TOKENS, _TOKENS)
        cache.take_row([0], head, 0)
        cache.resume(PAGE_TOKENS)
        return cache

    def _check_causal(self) -> str:
        """Two texts share their first token. The shapes are the same, so even the rounding should hardly differ."""
        windows = [layer.window for layer in self._anatomy.attention if layer.window]
        tokens = min([_TAIL, *(window - 1 for window in windows)])
        firsts = []
        for rest in self._ids[:, 1:tokens]:
            cache = self._blank()
            self._prompts(torch.cat([self._ids[0, :1], rest])[None]).run(self._model, cache, 0, tokens)
            firsts.append(self._read_attention(cache, slice(1)))
        return _difference(firsts[0], firsts[1], self._tolerance / 8)

    def _check_single_step(self, prompts: Prompts) -> str:
        """A reply's KV serves later prompts. States are left out: in 16 bits, a step can round small ones away."""
        cache = self._prefilled(prompts, _TOKENS - 1)
        logits = self._run(prompts, cache, _TOKENS).logits
        cache.let_go()
        actual = {**self._read_attention(cache.stock, slice(-_TAIL, None)), "the logits": logits[0, -1]}
        return _difference({name: self._expected[name] for name in actual}, actual, self._tolerance)

    def _keeps_to(self, window: int) -> bool:
        """A stray `sliding_window` in a configuration cuts the cache short, also where attention knows of no window."""
        if self._anatomy.states:  # They carry the first token past any window. Such models declare each layer's type.
            return True
        if window >= (getattr(self._config, "max_position_embeddings", None) or window + 1):
            return False  # Not worth a trial: no prompt gets that far.
        try:
            quiet, loud = ({"the logits": self._past(window, value)} for value in (0, min(window, _LOUD)))
        except (IndexError, ValueError, TypeError):
            return False
        return not _difference(quiet, loud, self._tolerance)

    def _past(self, window: int, first_value: int) -> torch.Tensor:
        """The logits of the first token that must not see token 0, on made-up KV that takes one layer's memory."""
        cache: Any = self._blank()

        def zeros(layer: Attention, tokens: int) -> list[torch.Tensor]:
            return [
                torch.zeros(1, k.shape[0], 1, k.shape[1], dtype=k.dtype, device=k.device).expand(-1, -1, tokens, -1)
                for k in (layer.keys, layer.values)
            ]

        def update(key_states: object, value_states: object, layer_idx: int, *_: object, **__: object) -> object:
            layer = next(layer for layer in self._anatomy.attention if layer.layer == layer_idx)
            keys, values = (tensor.contiguous() for tensor in zeros(layer, min(layer.window or window, window) + 1))
            values[:, :, 0] = first_value if layer.window == window else 0
            return keys, values

        for layer in self._anatomy.attention:
            stock, held = cache.layers[layer.layer], zeros(layer, min(layer.window or window, window) - 1)
            stock.lazy_initialization(*held)
            stock.keys, stock.values = held
            stock.cumulative_length = window - 1
        cache.update = update
        logits: torch.Tensor = self._prompts(self._ids[:1, :2]).run(self._model, cache, 0, 2).logits
        return logits[0, -1]

    def _check_padding(self) -> str:
        prompts = self._prompts(self._ids, _PAD)
        if "attention_mask" not in self._accepted:
            return "the model takes no attention mask"
        try:
            problem = self._check_ending(prompts, self._prefilled(prompts, _PAD + PAGE_TOKENS))
        except (UnsupportedError, IndexError, ValueError, TypeError) as error:
            return f"a padded batch cannot be resumed ({error})"
        return problem and f"padding changes this model's results, in {problem}"

    def _check_ending(self, prompts: Prompts, cache: KeptCache) -> str:
        logits = self._run(prompts, cache, prompts.columns).logits
        cache.let_go()
        return _difference(self._expected, self._read(cache.stock, logits), self._tolerance)

    def _prefilled(self, prompts: Prompts, stop: int) -> KeptCache:
        cache = KeptCache(self._anatomy, self._blank(), len(prompts.pads), 0, prompts.columns)
        self._run(prompts, cache, stop)
        return cache

    def _run(self, prompts: Prompts, cache: KeptCache, stop: int) -> Any:
        outputs = prompts.run(self._model, cache.stock, cache.length, stop)
        if not cache.advance(stop):
            raise UnsupportedError("it changes its cache in other ways than by appending tokens")
        return outputs

    def _read(self, cache: Any, logits: torch.Tensor) -> _Readings:
        """The first row's results for the last tokens."""
        states = {f"the {s.kind} state {s.slot} of layer {s.layer}": s.of(cache)[0] for s in self._anatomy.states}
        return {**states, **self._read_attention(cache, slice(-_TAIL, None)), "the logits": logits[0, -1]}

    def _read_attention(self, cache: Any, tokens: slice) -> _Readings:
        return {
            f"the {name} of layer {layer.layer}": getattr(cache.layers[layer.layer], name)[0, :, tokens]
            for layer in self._anatomy.attention
            for name in ("keys", "values")
        }

    def _blank(self) -> DynamicCache:
        return DynamicCache(config=self._config)

    def _prompts(self, ids: torch.Tensor, pad: int = 0) -> Prompts:
        """Only the first row is padded."""
        return make_prompts(ids.to(self._model.device), [pad] + [0] * (len(ids) - 1), self._accepted)


def _tolerance(dtype: torch.dtype, device: torch.device) -> float:
    if dtype == torch.float32 and device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = torch.float16  # TF32 has the same ten bits.
    return _TOLERANCE.get(dtype, 0.002)


def _poisoned(cache: KeptCache) -> KeptCache:
    """Each layer holds NaN until its turn comes."""
    held = [[cache.stock.layers[layer.layer] for layer in tape.layers] for tape in cache.tapes]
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
