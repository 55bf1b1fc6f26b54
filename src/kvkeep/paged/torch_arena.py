"""An arena in one torch tensor."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from kvkeep.devices.torch import TorchDevice, check_device
from kvkeep.host.memory import allocate
from kvkeep.paged.geometry import Geometry


class TorchArena(TorchDevice):
    """`segments[group][segment]` is uint8, shaped [page, byte]."""

    def __init__(self, geometry: Geometry, device: torch.device | str) -> None:
        device = torch.device(device)
        check_device(device)
        self.pages: list[torch.Tensor] = []
        self.segments: list[list[torch.Tensor]] = []
        with torch.inference_mode(False):
            if device.type == "cpu":
                block = torch.from_numpy(allocate(geometry.size))
            else:
                block = torch.zeros(geometry.size, dtype=torch.uint8, device=device)
            for index, group in enumerate(geometry.layout.groups):
                pages = block.view(geometry.page_count(index), geometry.stride(index))
                ends = accumulate(group.segments)
                self.pages.append(pages[:, : group.page_bytes])
                self.segments.append([pages[:, end - n : end] for n, end in zip(group.segments, ends, strict=True)])
        super().__init__(geometry.layout, dict(enumerate(self.segments)))

    def copy(self, group: int, sources: Sequence[int], targets: Sequence[int]) -> None:
        pages = self.pages[group]
        for source, target in zip(sources, targets, strict=True):  # One gather would need scratch memory for them all.
            pages[target].copy_(pages[source])
