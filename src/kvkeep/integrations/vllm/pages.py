"""One rank's blocks as a device."""

from collections.abc import Sequence
from typing import Any

import torch

from kvkeep.core.layout import Group, Layout
from kvkeep.devices.banks import segment_bytes
from kvkeep.devices.base import Device
from kvkeep.devices.torch import TorchDevice


def make_device(groups: Sequence[Group], tensors: Sequence[Sequence[torch.Tensor]], blocks: int, copier: str) -> Device:
    """`groups` gives retention and block size. The tensors decide the segments, by their real strides."""
    pages = {index: [_by_block(tensor, blocks) for tensor in layers] for index, layers in enumerate(tensors)}
    for layers in pages.values():
        if not layers:  # A pipeline stage can have no layer of a group. It keeps a byte, so that all ranks agree.
            layers.append(torch.zeros(blocks, 1, dtype=torch.uint8, device="cpu"))
    sized = [
        Group(group.retention, group.page_tokens, tuple(map(segment_bytes, pages[index])))
        for index, group in enumerate(groups)
    ]
    return TorchDevice(Layout(tuple(sized)), pages, copier=copier)


def _by_block(tensor: Any, blocks: int) -> torch.Tensor:
    """A view with one row for each of the scheduler's blocks, and the other dimensions in the order of memory."""
    if tensor.shape[0] != blocks:  # The kernel's blocks are smaller.
        tensor = tensor.unflatten(0, (blocks, -1))
    view: torch.Tensor = tensor.permute(0, *sorted(range(1, tensor.ndim), key=tensor.stride, reverse=True))
    return view
