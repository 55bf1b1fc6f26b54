"""Memory limits, huge pages and pinning."""

import contextlib
import resource
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from kvkeep.host.limits import available_memory
from kvkeep.host.memory import PIECE, Pinner, allocate
from kvkeep.host.sizes import enough, format_size
from kvkeep.operations.checks.finding import Finding
from kvkeep.settings import Settings

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def check(settings: Settings) -> Iterator[Finding]:
    yield _room(settings.host_ram())
    yield _huge_pages()
    yield _pinning(_cuda_pinner())


def _room(ram: int) -> Finding:
    available = available_memory()
    detail = f"The RAM tier may take {format_size(ram)}, and {format_size(available)} is available within all limits."
    fix = f"Set ram to {enough(available // 4)} or less, or raise the memory limit of the host or container."
    if ram > available:
        return Finding("memory", "problem", f"{detail} The engine would be killed as the tier fills.", fix)
    try:
        allocate(ram)
    except OSError as error:
        fix = "Set a smaller ram, or lift `ulimit -v`; under vm.overcommit_memory=2, raise vm.overcommit_ratio."
        return Finding("memory", "problem", f"The system refuses to map {format_size(ram)} ({error.strerror}).", fix)
    if ram > available * 0.8:
        return Finding("memory", "warning", f"{detail} That leaves little for an engine that has yet to start.", fix)
    return Finding("memory", "ok", detail)


def _huge_pages() -> Finding:
    with contextlib.suppress(OSError):
        if "[never]" not in _HUGE_PAGES.read_text():
            return Finding("huge pages", "ok", "Transparent huge pages are on.")
    detail = "Transparent huge pages are off, so the first use of memory is several times as slow."
    return Finding("huge pages", "warning", detail, f"As root, on the host: echo madvise > {_HUGE_PAGES}")


def _cuda_pinner() -> Pinner | None:
    if not Path("/dev/nvidiactl").exists() and not Path("/dev/dxg").exists() and not Path("/dev/kfd").exists():
        return None  # Importing torch to ask would take seconds.
    if find_spec("torch") is None:
        return None
    import torch

    from kvkeep.devices.cuda import CudaPinner

    return CudaPinner(torch.device("cuda")) if torch.cuda.is_available() else None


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
