"""Pinning, and the path that copies take."""

import resource
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from kvkeep.errors import SettingsError
from kvkeep.host.memory import PIECE, Pinner, allocate
from kvkeep.host.sizes import format_size
from kvkeep.operations.checks.finding import Finding
from kvkeep.settings import Settings

_DRIVERS = "/dev/nvidiactl", "/dev/dxg", "/dev/kfd"


def check(settings: Settings) -> Iterator[Finding]:
    has_gpu = _has_gpu()
    yield _pinning(_cuda_pinner() if has_gpu else None)
    yield _copier(settings.copier, "cuda" if has_gpu else "cpu")


def _has_gpu() -> bool:
    if not any(Path(driver).exists() for driver in _DRIVERS) or find_spec("torch") is None:
        return False  # Importing torch to ask would take seconds.
    import torch

    return torch.cuda.is_available()


def _cuda_pinner() -> Pinner | None:
    import torch

    from kvkeep.devices.copiers import pinner_for

    return pinner_for(torch.device("cuda"))


def _pinning(pinner: Pinner | None) -> Finding:
    soft = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    limit = f"RLIMIT_MEMLOCK is {'unlimited' if soft == resource.RLIM_INFINITY else format_size(soft)}."
    if pinner is None:
        return Finding("pinning", "ok", f"There is no CUDA device, so nothing needs to be pinned. {limit}")
    try:
        piece = allocate(PIECE)
        pinner.pin(piece.ctypes.data, PIECE)
        pinner.unpin(piece.ctypes.data, PIECE)
    except (OSError, RuntimeError) as error:
        detail = f"CUDA could not pin {format_size(PIECE)} ({error}), so copies may be slower. {limit}"
        fix = "Run `ulimit -l unlimited`; in Docker, pass --ulimit memlock=-1; in systemd, set LimitMEMLOCK=infinity."
        return Finding("pinning", "warning", detail, fix)
    return Finding("pinning", "ok", f"CUDA pinned {format_size(PIECE)}. {limit}")


def _copier(setting: str, device: str) -> Finding:
    """It starts the kernel as an engine would."""
    if device == "cpu" and setting != "kernel":
        return Finding("copier", "ok", "torch: there is no CUDA device for the kernel to run on.")
    fix = "The kernel needs a GPU, the Triton that comes with its torch, a C compiler and Python's headers."
    if find_spec("torch") is None:
        return Finding("copier", "problem", "The kernel cannot run without torch.", fix)
    import torch

    from kvkeep.devices.copiers import choose_path

    try:
        path = choose_path(torch.device(device), setting)
    except SettingsError as error:
        return Finding("copier", "problem", f"{error}.", fix)
    if path.name == "torch" and setting == "auto":
        return Finding("copier", "warning", f"torch: {path.detail}.", fix)
    return Finding("copier", "ok", f"{path.name}: {path.detail}.")
