"""Pages that the store keeps only if their numbers are finite."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate

import torch

from kvkeep.core.layout import Group, Layout
from kvkeep.devices.torch import TorchDevice
from kvkeep.store.transfer.finite import FORMATS, FiniteCheck, Floats


class CheckedDevice(TorchDevice):
    """A `TorchDevice` whose tensors have their real dtypes. A save from it that meets NaN or infinity is dropped."""

    def __init__(
        self, layout: Layout, tensors: Mapping[int, Sequence[torch.Tensor]], *, copier: str | None = None
    ) -> None:
        super().__init__(layout, tensors, copier=copier)
        self._dtypes = {group: [tensor.dtype for tensor in segments] for group, segments in tensors.items()}

    @cached_property
    def checks(self) -> dict[int, FiniteCheck]:
        """By group: what a chunk must pass. Only a save's own threads read this, so the model waits for none of it."""
        return {index: _check(self.layout.groups[index], dtypes) for index, dtypes in self._dtypes.items()}


def _check(group: Group, dtypes: Sequence[torch.dtype]) -> FiniteCheck:
    names = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    segments = zip(accumulate(group.segments, initial=0), group.segments, names, strict=False)
    floats = [Floats(before, size, 0, size, name) for before, size, name in segments if name in FORMATS]
    return FiniteCheck(group.page_bytes, floats)
