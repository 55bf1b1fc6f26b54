"""Choose the copier for a torch device, as the `copier` setting asks."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from textwrap import shorten
from typing import TYPE_CHECKING, NamedTuple

import torch

from kvkeep.devices.accelerator import IndexCopier
from kvkeep.devices.banks import Bank
from kvkeep.devices.base import Copier
from kvkeep.devices.cpu import CpuCopier
from kvkeep.devices.cuda import CudaPinner
from kvkeep.errors import SettingsError
from kvkeep.host.memory import Pinner

if TYPE_CHECKING:
    from kvkeep.devices.kernel.channel import Channels

log = logging.getLogger("kvkeep")


class CopyPath(NamedTuple):
    """How one device's pages are copied."""

    name: str
    """`kernel` or `torch`."""
    detail: str
    make: Callable[[Sequence[Bank], int], Copier]
    """Makes a copier for some of a group's banks on that device, given the bytes in a page of the group."""


_lock = threading.Lock()
_kernels: "dict[torch.device, Channels | str]" = {}
"""For each device, the running kernel or the reason why there is none. Both last as long as the process."""
_said: set[str] = set()


def choose_path(device: torch.device, setting: str) -> CopyPath:
    """The first call for a GPU compiles the kernel. Raises SettingsError if `kernel` is asked for and cannot run."""
    detail = "numpy indexing" if device.type == "cpu" else "indexing through staging"
    if setting == "kernel" or (setting == "auto" and device.type == "cuda"):
        kernel = _kernel(_with_index(device))
        if not isinstance(kernel, str):
            from kvkeep.devices.kernel.copier import KernelCopier

            modes = f"{kernel.to_host.mode} to the host, {kernel.to_device.mode} to the device"
            return CopyPath(
                "kernel", "interpreted" if device.type == "cpu" else modes, partial(KernelCopier, channels=kernel)
            )
        if setting == "kernel":
            raise _refusal(device, kernel)
        detail += f", since the kernel cannot run: {kernel}"
        if kernel not in _said:
            _said.add(kernel)
            log.warning("The copy kernel cannot run on %s: %s. Copies use torch, which is slower.", device, kernel)
    return CopyPath("torch", detail, CpuCopier if device.type == "cpu" else IndexCopier)


def require_kernel() -> None:
    """Raise SettingsError if the kernel can run on none of this host's devices. It touches no GPU."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if (reason := _obstacle(device)) and _obstacle(torch.device("cpu")):
        raise _refusal(device, reason)


def pinner_for(device: torch.device) -> Pinner | None:
    """Only CUDA and ROCm can pin memory that torch did not allocate."""
    return CudaPinner(_with_index(device)) if device.type == "cuda" else None


def _kernel(device: torch.device) -> "Channels | str":
    with _lock:
        if device.type != "cpu" and device in _kernels:
            return _kernels[device]
        if reason := _obstacle(device):
            return reason
        if device not in _kernels:
            try:
                from kvkeep.devices.kernel.startup import start

                _kernels[device] = start(device, pinner_for(device))
            except Exception as error:  # A compiler can raise anything.
                log.debug("The copy kernel failed to start.", exc_info=True)
                _kernels[device] = f"{type(error).__name__}: {shorten(str(error), 300)}"
        return _kernels[device]


def _obstacle(device: torch.device) -> str | None:
    """Why the kernel cannot even be tried there just now."""
    try:
        from triton import knobs
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if knobs.runtime.interpret:
        return None if device.type == "cpu" else "with TRITON_INTERPRET=1 it takes only CPU tensors"
    if device.type != "cuda":
        return "it needs a CUDA or ROCm GPU, or TRITON_INTERPRET=1 for CPU tensors"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "it cannot be compiled while a graph is being captured"
    return None


def _with_index(device: torch.device) -> torch.device:
    is_vague = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_vague else device


def _refusal(device: torch.device, reason: str) -> SettingsError:
    return SettingsError(f"copier: the kernel cannot run on {device}: {reason}. Example: auto")
