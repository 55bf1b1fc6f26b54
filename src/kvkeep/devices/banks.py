"""See torch tensors as plain bytes, stacked wherever they lie evenly spaced, so that one copy moves many layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod

import torch


@dataclass(frozen=True)
class Bank:
    """Adjacent segments of a group. `data` is uint8, shaped [segment, page, ...]."""

    data: torch.Tensor
    before: int
    """Bytes of a page that lie in earlier banks."""
    size: int
    """Bytes of a page that lie in this one."""


def within(banks: Sequence[Bank], segments: range) -> list[Bank]:
    """The parts of all a group's banks that hold these segments."""
    parts, first = [], 0
    for bank in banks:
        count = len(bank.data)
        start, stop = max(segments.start - first, 0), min(segments.stop - first, count)
        if start < stop:
            size = bank.size // count
            parts.append(Bank(bank.data[start:stop], bank.before + start * size, (stop - start) * size))
        first += count
    return parts


def segment_bytes(tensor: torch.Tensor) -> int:
    """The bytes of one page of a tensor whose first dimension counts pages."""
    return prod(tensor.shape[1:]) * tensor.element_size()


def stack(tensors: Sequence[torch.Tensor]) -> list[Bank]:
    """As few banks as hold these segments, in order."""
    banks: list[Bank] = []
    for _, members in groupby(tensors, _kind):
        alike = list(members)
        while alike:
            gap = alike[1].data_ptr() - alike[0].data_ptr() if len(alike) > 1 else 0
            count = 1
            while gap > 0 and count < len(alike) and alike[count].data_ptr() - alike[0].data_ptr() == count * gap:
                count += 1
            before = banks[-1].before + banks[-1].size if banks else 0
            banks.append(Bank(_as_bytes(alike[0], count, max(gap, 0)), before, count * segment_bytes(alike[0])))
            del alike[:count]
    return banks


def _kind(tensor: torch.Tensor) -> tuple[object, ...]:
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes(), tensor.dtype, tensor.shape, tensor.stride()


def _as_bytes(first: torch.Tensor, count: int, gap: int) -> torch.Tensor:
    item = first.element_size()
    shape, strides = [item], [1]
    for size, stride in zip(first.shape[:0:-1], first.stride()[:0:-1], strict=True):
        if stride * item == shape[0] * strides[0]:
            shape[0] *= size
        elif size != 1:
            shape.insert(0, size)
            strides.insert(0, stride * item)
    # A tensor of our own on the same storage: worker threads may write to it whatever mode the engine runs in.
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=first.device).set_(
            first.untyped_storage(),
            int(first.storage_offset()) * item,
            (count, first.shape[0], *shape),
            (gap if count > 1 else 0, first.stride(0) * item, *strides),
        )
