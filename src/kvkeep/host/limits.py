"""How much memory this process may use."""

import mmap
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MAP_LOCKED = 0x2000
"""Linux's, which the mmap module lacks."""


class _Cgroup(NamedTuple):
    """The names of one cgroup version's files, and of the fields in its `memory.stat`."""

    mount: str
    usage: str
    limits: tuple[str, ...]
    caches: tuple[str, ...]
    """Shared and locked memory count as `file` too, but are on neither of its lists."""
    dirty: tuple[str, ...]


_V1 = _Cgroup(
    "memory",
    "memory.usage_in_bytes",
    ("memory.limit_in_bytes",),
    ("total_active_file", "total_inactive_file"),
    ("total_dirty", "total_writeback"),
)
_V2 = _Cgroup(
    "",
    "memory.current",
    ("memory.max", "memory.high"),
    ("active_file", "inactive_file", "slab_reclaimable"),
    ("file_dirty", "file_writeback"),
)


def available_memory(root: Path = Path("/")) -> int:
    """The memory that is available on this host, within the limit of each cgroup that this process is in."""
    host = _field(_text(root / "proc/meminfo"), "MemAvailable:") * 1024
    rooms = [max(limit - held, 0) for limit, held in _cgroup_limits(root)]
    return min([host or _physical_memory() // 2, *rooms])


def memory_limit(root: Path = Path("/")) -> int:
    """The most memory that this process could have if nothing else took any: the host's, or a cgroup's limit."""
    host = _field(_text(root / "proc/meminfo"), "MemTotal:") * 1024 or _physical_memory()
    return min([host, *(limit for limit, _ in _cgroup_limits(root))])


def memlock_limit() -> int | None:
    """RLIMIT_MEMLOCK, if it binds this process. CAP_IPC_LOCK may lift it, so this tries it out."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    try:  # Pages that cannot be touched count as locked, and take no memory.
        mmap.mmap(-1, limit + mmap.PAGESIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_LOCKED, prot=0).close()
    except (BlockingIOError, PermissionError):
        return limit
    except (OSError, OverflowError):
        pass  # The limit is beyond the address space.
    return None


def local_processes() -> int:
    """How many ranks or replicas share this host, as launchers such as torchrun announce it."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(count), 1) if count.isdecimal() else 1


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit of a cgroup that this process is in, with the bytes that are held against it."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        own, names = Path(path.lstrip("/")), _V1 if controllers else _V2
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / names.mount / level
            usage, *limits = (_text(folder / name).strip() for name in (names.usage, *names.limits))
            if usage.isdecimal():
                held = max(int(usage) - _reclaimable(_text(folder / "memory.stat"), names), 0)
                yield from ((int(limit), held) for limit in limits if limit.isdecimal())


def _reclaimable(stat: str, names: _Cgroup) -> int:
    """The clean caches that a cgroup's usage counts, and the kernel drops on demand."""
    return max(sum(_field(stat, name) for name in names.caches) - sum(_field(stat, name) for name in names.dirty), 0)


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
