"""What torch does not offer of CUDA and ROCm: pinning, the record of what is pinned, and copies by address."""

import contextlib
import ctypes
import functools
import threading
from bisect import bisect_right, insort
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvkeep.host.memory import HUGE_PAGE

_PORTABLE, _MAPPED = 1, 2
"""Flags of cudaHostRegister: the memory counts as pinned for every GPU, and kernels can reach it."""
_ANY_DIRECTION = 4
_RELAXED_CAPTURE = 2
_PCI_DEVICES = Path("/sys/bus/pci/devices")


class _Registration(NamedTuple):
    start: int
    stop: int
    device: torch.device
    mapped: int
    """The address at which that GPU's kernels find `start`."""


_lock = threading.Lock()
_registrations: list[_Registration] = []
"""All that this process has pinned, by address."""
_start, _stop = attrgetter("start"), attrgetter("stop")


class CudaPinner:
    """Registers host memory with CUDA, and records where one GPU's kernels find it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def pin(self, address: int, size: int) -> None:
        mapped = c_void_p()
        with _on(self._device):
            _call("HostRegister", c_void_p(address), c_size_t(size), _PORTABLE | _MAPPED)
            try:
                _call("HostGetDevicePointer", byref(mapped), c_void_p(address), 0)
            except OSError:
                _call("HostUnregister", c_void_p(address))
                raise
        with _lock:
            insort(_registrations, _Registration(address, address + size, self._device, mapped.value or 0), key=_start)

    def unpin(self, address: int, size: int) -> None:
        with _lock:
            del _registrations[bisect_right(_registrations, address, key=_stop)]
        with contextlib.suppress(OSError), _on(self._device):
            _call("HostUnregister", c_void_p(address))

    def nearest_cpus(self) -> set[int]:
        """The processors on the GPU's NUMA node, or none where the system does not say."""
        card: Any = torch.cuda.get_device_properties(self._device)
        slot = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        try:
            mask = int((_PCI_DEVICES / slot / "local_cpus").read_text().replace(",", ""), 16)
        except OSError:
            return set()
        return {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}


def copy_async(target: int, source: int, size: int, stream: int) -> None:
    """Queue one DMA. Its host range must be one of `dma_slices`."""
    _call("MemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), _ANY_DIRECTION, c_void_p(stream))


def dma_slices(address: int, size: int) -> Iterator[slice]:
    """Cut a host range wherever a registration begins or ends, or may soon: CUDA refuses a copy across either."""
    at, end = address, address + size
    while at < end:
        pinned = _registration_at(at)
        stop = min(pinned.stop if pinned else at - at % HUGE_PAGE + HUGE_PAGE, end)
        yield slice(at - address, stop - address)
        at = stop


def mapped_slices(address: int, size: int, device: torch.device) -> list[tuple[slice, int]] | None:
    """The parts of a host range, each with the address at which a GPU's kernels find it; None unless all are pinned.

    A kernel that touches any other host memory kills its process's CUDA context.
    """
    parts, at, end = [], address, address + size
    while at < end:
        pinned = _registration_at(at)
        if pinned is None or pinned.device != device:
            return None
        stop = min(pinned.stop, end)
        parts.append((slice(at - address, stop - address), pinned.mapped + at - pinned.start))
        at = stop
    return parts


def _registration_at(address: int) -> _Registration | None:
    with _lock:
        at = bisect_right(_registrations, address, key=_stop)
        return _registrations[at] if at < len(_registrations) and _registrations[at].start <= address else None


@contextlib.contextmanager
def _on(device: torch.device) -> Iterator[None]:
    """Select a GPU, and allow this thread's calls while another captures a graph, which they would otherwise break."""
    mode = c_int(_RELAXED_CAPTURE)
    with torch.cuda.device(device):  # A worker thread would otherwise open a context on GPU 0.
        _call("ThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            _call("ThreadExchangeStreamCaptureMode", byref(mode))


def _call(name: str, *arguments: object) -> None:
    """Call the runtime without the GIL."""
    function = _function(name)
    if code := function(*arguments):
        _function("GetLastError")()  # Or this thread's next launch would report it.
        raise OSError(f"{function.__name__} returned error {code}")


@functools.cache
def _function(name: str) -> Any:
    """A function of the runtime that torch itself is linked with."""
    return getattr(ctypes.CDLL(torch._C.__file__), ("hip" if torch.version.hip else "cuda") + name)
