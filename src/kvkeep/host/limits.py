"""How much memory this process may use."""

import os
import re
from collections.abc import Iterator
from pathlib import Path


def available_memory(root: Path = Path("/")) -> int:
    """The memory that is available on this host, within the limit of each cgroup that this process is in."""
    host = _field(root / "proc/meminfo", "MemAvailable:") * 1024
    return min([host or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2, *_cgroup_room(root)])


def local_processes() -> int:
    """How many ranks or replicas share this host, as launchers such as torchrun announce it."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(count), 1) if count.isdecimal() else 1


def _cgroup_room(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, files = "", ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            mount, files = "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            limit, usage = (_text(folder / name).strip() for name in files[:2])
            if limit.isdecimal() and usage.isdecimal():
                # Usage counts file pages that the kernel drops on demand.
                yield max(int(limit) - int(usage) + _field(folder / "memory.stat", files[2]), 0)


def _field(path: Path, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", _text(path), re.MULTILINE)
    return int(match[1]) if match else 0


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
