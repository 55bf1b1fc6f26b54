"""One rank's blocks as a device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kvkeep.core.layout import Group, Layout
from kvkeep.devices.banks import segment_bytes
from kvkeep.devices.base import Device
from kvkeep.devices.torch import TorchDevice
from kvkeep.errors import UnsupportedError


class LayerCache(NamedTuple):
    """A layer, with its tensor or tuple of tensors."""

    name: str
    spec: Any
    cache: Any


def make_device(groups: Sequence[Group], caches: Sequence[Sequence[Any]], blocks: int, copier: str) -> Device:
    """`groups` gives retention and block size. The layers' tensors decide the segments, by their real strides."""
    pages = {index: [_by_block(tensor, blocks) for tensor in tensors_of(layers)] for index, layers in enumerate(caches)}
    for layers in pages.values():
        if not layers:  # A pipeline stage can have no layer of a group. It keeps a byte, so that all ranks agree.
            layers.append(torch.zeros(blocks, 1, dtype=torch.uint8, device="cpu"))
    sized = [
        Group(group.retention, group.page_tokens, tuple(map(segment_bytes, pages[index])))
        for index, group in enumerate(groups)
    ]
    return TorchDevice(Layout(tuple(sized)), pages, copier=copier)


def geometry(cache: Any) -> list[object]:
    """A layer's dtype, block shape and order of strides, for each tensor. The strides may grow with the cache."""
    return [
        fact
        for tensor in tensors_of(cache)
        for fact in (tensor.dtype, tensor.shape[1:], sorted(range(1, tensor.ndim), key=tensor.stride))
    ]


def tensors_of(cache: Any) -> list[torch.Tensor]:
    """A platform may register a tuple of tensors for a layer, such as its keys and its values. Some may be unused."""
    if isinstance(cache, list | tuple):
        return [tensor for part in cache if part is not None for tensor in tensors_of(part)]
    if not isinstance(cache, torch.Tensor):
        raise UnsupportedError(f"kvkeep needs a layer's cache as torch tensors, not as {type(cache).__name__}")
    return [cache] if cache.numel() else []


def _by_block(tensor: Any, blocks: int) -> torch.Tensor:
    """A view with one row for each of the scheduler's blocks, and the other dimensions in the order of memory."""
    if tensor.shape[0] % blocks:
        raise UnsupportedError(f"kvkeep cannot find vLLM's {blocks} blocks in a cache of shape {tuple(tensor.shape)}")
    if tensor.shape[0] != blocks:  # The kernel's blocks are smaller.
        tensor = tensor.unflatten(0, (blocks, -1))
    view: torch.Tensor = tensor.permute(0, *sorted(range(1, tensor.ndim), key=tensor.stride, reverse=True))
    return view
