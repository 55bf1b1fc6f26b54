"""Count the data-parallel replicas that share this host, and so its RAM."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

_TITLE = re.compile(rb"\w+::EngineCore_DP\d+")


def local_replicas(parallel: Any) -> int:
    """How many data-parallel replicas share this host. Call it in the scheduler's process, or in a worker of that.

    vLLM tells each replica of a dense model that it is alone. They are started together, by one parent, under
    numbered titles, so they are counted there.
    """
    launcher = _launcher(Path("/proc/self")) or _launcher(Path(f"/proc/{os.getppid()}"))
    siblings = sum(_launcher(process) == launcher for process in Path("/proc").glob("[0-9]*")) if launcher else 0
    return max(int(parallel.data_parallel_size_local), siblings, 1)


def _launcher(process: Path) -> int | None:
    """The id of a process's parent, if the process is a replica."""
    with contextlib.suppress(OSError):  # It may have ended.
        if _TITLE.match((process / "cmdline").read_bytes()):
            return int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
    return None
