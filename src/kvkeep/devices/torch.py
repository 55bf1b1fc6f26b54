"""Pages held in torch tensors, on the CPU or on accelerators."""

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch

from kvkeep.core.layout import Layout
from kvkeep.devices.accelerator import StagedCopier
from kvkeep.devices.banks import Bank, segment_bytes, stack, within
from kvkeep.devices.base import Move
from kvkeep.devices.cpu import CpuCopier
from kvkeep.devices.cuda import CudaPinner
from kvkeep.devices.streams import current_stream, is_reached, record
from kvkeep.errors import UnsupportedError

_SHORTEST_POLL, _LONGEST_POLL = 0.0002, 0.002
"""Each poll takes the GIL from the thread that launches the model's kernels, so a long wait polls less often."""


class TorchDevice:
    """An engine's pages: for each group, one tensor for each segment, whose first dimension counts pages.

    The tensors may have any dtype and strides, and may lie on several devices. A group that is left out has no pages.
    """

    def __init__(self, layout: Layout, tensors: Mapping[int, Sequence[torch.Tensor]]) -> None:
        self.layout = layout
        devices = {tensor.device for segments in tensors.values() for tensor in segments}
        for device in devices:
            check_device(device)
        self._accelerators = [device for device in devices if device.type != "cpu"]
        self.pinner = next((CudaPinner(device) for device in devices if device.type == "cuda"), None)
        self._counts: dict[int, int] = {}
        self._banks: dict[int, list[Bank]] = {}
        self._copiers: dict[int, list[CpuCopier | StagedCopier]] = {}
        for index, segments in tensors.items():
            group = layout.groups[index]
            sizes = tuple(segment_bytes(tensor) for tensor in segments)
            if sizes != group.segments:
                raise ValueError(f"group {index} has segments of {group.segments} bytes, but its tensors have {sizes}")
            self._counts[index] = min(tensor.shape[0] for tensor in segments)
            self._banks[index] = stack(segments)
            self._copiers[index] = _copiers(self._banks[index], group.page_bytes)

    @property
    def overlaps(self) -> bool:
        """On a CPU a copy takes cores from the model, whose threads then wait for each other."""
        return bool(self._accelerators)

    def page_count(self, group: int) -> int:
        return self._counts.get(group, 0)

    def fence(self) -> "TorchFence":
        """Mark the work issued so far on this thread's current streams. On the CPU that work has already ended."""
        return TorchFence(self, [_record(device) for device in self._accelerators])

    def to_host(self, moves: Sequence[Move]) -> None:
        for group, copiers in self._copiers.items():
            for copier in copiers:
                copier.to_host([move for move in moves if move.placement.group == group])

    def to_device(self, moves: Sequence[Move]) -> None:
        for group, copiers in self._copiers.items():
            for copier in copiers:
                copier.to_device([move for move in moves if move.placement.group == group])

    def to_segments(self, moves: Sequence[Move], segments: Sequence[range]) -> None:
        for group, banks in self._banks.items():
            for copier in _copiers(within(banks, segments[group]), self.layout.groups[group].page_bytes):
                copier.to_device([move for move in moves if move.placement.group == group])


@dataclass(frozen=True)
class TorchFence:
    device: TorchDevice
    events: Sequence[torch.Event]

    def wait(self, seconds: float) -> bool:
        start = time.monotonic()
        while not all(map(is_reached, self.events)):  # An event's own wait takes no deadline.
            if (waited := time.monotonic() - start) >= seconds:
                return False
            time.sleep(min(max(waited / 8, _SHORTEST_POLL), _LONGEST_POLL))
        return True


@functools.cache
def check_device(device: torch.device) -> None:
    """Refuse a device that cannot be fenced."""
    if device.type == "cpu":
        return
    try:
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None or accelerator.type != device.type:
            raise RuntimeError("it is not torch's current accelerator")
        torch.Stream(device)
        _record(device).query()
    except RuntimeError as error:
        raise UnsupportedError(f"torch device {device} has no streams and events to fence it: {error}") from None


def _record(device: torch.device) -> torch.Event:
    return record(current_stream(device))


def _copiers(banks: Sequence[Bank], page_bytes: int) -> list[CpuCopier | StagedCopier]:
    by_device = groupby(banks, lambda bank: bank.data.device)
    return [_copier(device)(list(members), page_bytes) for device, members in by_device]


def _copier(device: torch.device) -> type[CpuCopier | StagedCopier]:
    return CpuCopier if device.type == "cpu" else StagedCopier
