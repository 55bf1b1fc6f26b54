"""A paged cache's device memory, in one torch tensor."""

import contextlib
from collections.abc import Sequence
from itertools import accumulate

import torch

from kvkeep.devices.copiers import choose_path
from kvkeep.devices.torch import TorchDevice, check_device
from kvkeep.host.limits import available_memory
from kvkeep.host.memory import allocate
from kvkeep.paged.geometry import Geometry, no_room_error


class TorchArena(TorchDevice):
    """The pages of all groups, as views of one tensor. `segments[group][segment]` is uint8, shaped [page, byte]."""

    def __init__(self, geometry: Geometry, device: torch.device | str, copier: str) -> None:
        device = torch.device(device)
        check_device(device)
        choose_path(device, copier)  # The kernel's staging comes first, since the pages may take all that is left.
        self.pages: list[torch.Tensor] = []
        self.segments: list[list[torch.Tensor]] = []
        with torch.inference_mode(False):
            block = _allocate(geometry.size, device)
            for index, group in enumerate(geometry.layout.groups):
                pages = block.view(geometry.page_count(index), geometry.stride(index))
                ends = accumulate(group.segments)
                self.pages.append(pages[:, : group.page_bytes])
                self.segments.append([pages[:, end - n : end] for n, end in zip(group.segments, ends, strict=True)])
        super().__init__(geometry.layout, dict(enumerate(self.segments)), copier=copier)

    def copy(self, group: int, sources: Sequence[int], targets: Sequence[int]) -> None:
        pages = self.pages[group]
        for source, target in zip(sources, targets, strict=True):  # One gather would need scratch memory for them all.
            pages[target].copy_(pages[source])


def free_memory(device: torch.device) -> int:
    return available_memory() if device.type == "cpu" else torch.accelerator.get_memory_info(device)[0]


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    with contextlib.suppress(torch.OutOfMemoryError):
        if device.type != "cpu":
            return torch.zeros(size, dtype=torch.uint8, device=device)
        if size <= free_memory(device):  # The system would grant more, and kill the process when the pages fill.
            return torch.from_numpy(allocate(size))
    raise no_room_error(size, free_memory(device), device)
