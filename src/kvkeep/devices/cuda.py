"""Pinning for CUDA, which torch offers no device-neutral call for."""

import contextlib
import threading
from bisect import bisect_left, bisect_right, insort
from itertools import pairwise

import torch

_PORTABLE = 1
"""cudaHostRegisterPortable: the memory counts as pinned for every GPU."""

_lock = threading.Lock()
_edges: list[int] = []
"""The start and the end of each registration in this process, sorted."""


class CudaPinner:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def pin(self, address: int, size: int) -> None:
        with torch.cuda.device(self._device):  # A worker thread would otherwise open a context on GPU 0.
            code = int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))
            if code:
                self._clear_error()
                raise OSError(f"cudaHostRegister returned error {code}")
        with _lock:
            insort(_edges, address)
            insort(_edges, address + size)

    def unpin(self, address: int, size: int) -> None:
        with torch.cuda.device(self._device):
            if int(torch.cuda.cudart().cudaHostUnregister(address)):
                self._clear_error()
        with _lock:
            _edges.remove(address)
            _edges.remove(address + size)

    def _clear_error(self) -> None:
        """CUDA keeps an error for this thread's next kernel launch to report. Let a harmless one have it."""
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._device)


def dma_slices(address: int, size: int) -> list[slice]:
    """Cut a host range where registrations begin and end: CUDA refuses a copy that crosses either."""
    with _lock:
        inner = _edges[bisect_right(_edges, address) : bisect_left(_edges, address + size)]
    cuts = sorted({0, size, *(edge - address for edge in inner)})
    return [slice(start, stop) for start, stop in pairwise(cuts)]
