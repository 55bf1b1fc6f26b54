"""Memory limits and huge pages."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from kvkeep.host.limits import available_memory
from kvkeep.host.memory import allocate
from kvkeep.host.sizes import enough, format_size
from kvkeep.operations.checks.finding import Finding
from kvkeep.settings import Settings

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def check(settings: Settings) -> Iterator[Finding]:
    yield _room(settings.host_ram())
    yield _huge_pages()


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
