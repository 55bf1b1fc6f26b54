"""Run a transformers model on torch's meta device, to see what it puts in its cache. That takes no weights."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.model_inputs import CACHE_NAMES

_TOKENS = 128
"""A multiple of every rate at which a family compresses its KV."""
_NO_WINDOW = 1 << 30
_MAX_LAYERS = 1024


def cache_bytes(config: Any, dtype: str | None, *, is_fp8: bool) -> tuple[int, int]:
    """The bytes by which the cache grows for each token, and the bytes that it has besides."""
    if config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder model")
    text = config.get_text_config(decoder=True)
    if getattr(text, "num_hidden_layers", 0) > _MAX_LAYERS:
        raise UnsupportedError(f"it has more than {_MAX_LAYERS:,} layers")
    chosen = getattr(torch, dtype) if dtype else text.dtype or config.dtype or torch.bfloat16
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its advice on faster kernels is beside the point.
    try:
        with torch.device("meta"), torch.no_grad():
            model = _build(config, chosen)
            with _Zeros():  # type: ignore[no-untyped-call]
                short, long = (list(_tensors(_filled_cache(model, tokens))) for tokens in (_TOKENS, 2 * _TOKENS))
    finally:
        transformers.logging.set_verbosity(verbosity)
    growth = states = 0
    for before, after in zip(short, long, strict=True):
        if more := after.numel() - before.numel():
            growth += more * (1 if is_fp8 else after.itemsize)
        elif after.is_floating_point():
            states += after.nbytes
    if not growth and not states:
        raise UnsupportedError("it writes nothing to its cache")
    return growth // _TOKENS, states


def _build(config: Any, dtype: torch.dtype) -> Any:
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    return auto.from_config(
        config, dtype=dtype, attn_implementation="eager", experts_implementation="batched_mm"
    ).eval()


def _filled_cache(model: Any, tokens: int) -> Any:
    cache: Any = transformers.DynamicCache(config=model.config.get_text_config(decoder=True))
    for layer in cache.layers:
        if getattr(layer, "sliding_window", None):
            layer.sliding_window = _NO_WINDOW
    accepted = inspect.signature(model.forward).parameters
    if (name := next((name for name in CACHE_NAMES if name in accepted), None)) is None:
        raise UnsupportedError("its forward method takes no cache")
    model(input_ids=torch.zeros(1, tokens, dtype=torch.long), use_cache=True, **{name: cache})
    return [vars(layer) for layer in cache.layers]


def _tensors(holder: object) -> Iterator[torch.Tensor]:
    if isinstance(holder, torch.Tensor):
        yield holder
    elif isinstance(holder, Mapping | list | tuple):
        for member in holder.values() if isinstance(holder, Mapping) else holder:
            yield from _tensors(member)


class _Zeros(TorchDispatchMode):
    """Where an operation needs values, as routing to experts does, it gets zeros. No cache's shape depends on them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, NotImplementedError):
            if not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
                raise
        args, kwargs = tree_map_only(torch.Tensor, lambda like: torch.zeros_like(like, device="cpu"), (args, kwargs))
        return tree_map_only(torch.Tensor, lambda result: result.to("meta"), func(*args, **(kwargs or {})))
