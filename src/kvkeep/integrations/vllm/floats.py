"""Say which bytes of vLLM's pages are floating-point numbers that a step has written, so that saves can check them.

Packed formats mix numbers with scales and padding in ways that only their kernels know, so they are not checked.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
from vllm.platforms import current_platform

from kvkeep.core.layout import Group
from kvkeep.integrations.vllm import pages
from kvkeep.store.transfer.finite import FORMATS, Floats

_FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2")


def floats_of(config: Any, group: Group, layers: Sequence[tuple[Any, Any]]) -> list[Floats]:
    """`layers` has the spec of each of a group's layers, and its tensor or tuple of tensors."""
    segments = [(spec, tensor) for spec, cache in layers for tensor in pages.tensors_of(cache)]
    found, before = [], 0
    for (spec, tensor), size in zip(segments, group.segments, strict=False):
        for start, stop, dtype, allows_infinity in _parts(config, spec, tensor.dtype, size):
            if (name := str(dtype).removeprefix("torch.")) in FORMATS:
                found.append(Floats(before, size, start, stop, name, allows_infinity))
        before += size
    return found


def _parts(config: Any, spec: Any, dtype: torch.dtype, size: int) -> Iterator[tuple[int, int, torch.dtype, bool]]:
    """A segment's runs of numbers: their bytes, their type, and whether infinity is a value, as in some states."""
    if hasattr(spec, "shapes") and dtype == torch.int8:  # A recurrent layer's states, one after another.
        start = 0
        for shape, kind in zip(spec.shapes, spec.dtypes, strict=True):
            stop = start + prod(shape) * kind.itemsize
            if stop <= size and _is_all_written(config, shape, spec.shapes):
                yield start, stop, kind, True
            start = stop
    elif hasattr(spec, "head_size") and _is_dense(spec):
        cache_dtype = getattr(spec, "cache_dtype_str", None) or config.cache_config.cache_dtype
        if not spec.kv_quant_mode:
            yield 0, size, dtype, getattr(spec, "model_version", None) is not None
        elif cache_dtype in _FP8 and dtype.itemsize == 1 and spec.head_size % 16 == 0:  # Scales would add 4 or 8.
            yield 0, size, _fp8(cache_dtype), False


def _is_dense(spec: Any) -> bool:
    """Whether a token's bytes are just its keys and values, however a backend has split them."""
    numbers = spec.num_kv_heads * (spec.head_size + spec.head_size_v)
    return bool(spec.num_heads * spec.state_content_size_bytes == numbers * spec.dtype.itemsize)


def _is_all_written(config: Any, shape: Sequence[int], shapes: Sequence[Sequence[int]]) -> bool:
    """A convolution's state has room for draft tokens, and states after the first two are buffers of recent tokens."""
    if len(shape) < 3:
        return config.speculative_config is None and len(shapes) <= 2
    return shape is next(other for other in shapes if len(other) >= 3)


def _fp8(cache_dtype: str) -> torch.dtype:
    if current_platform.is_fp8_fnuz():
        return torch.float8_e5m2fnuz if cache_dtype == "fp8_e5m2" else torch.float8_e4m3fnuz
    return torch.float8_e5m2 if cache_dtype == "fp8_e5m2" else torch.float8_e4m3fn
