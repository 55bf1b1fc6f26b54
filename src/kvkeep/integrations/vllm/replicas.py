"""How many data-parallel replicas of this server share the host, and so its RAM tier."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

_TITLE = re.compile(rb"\w+::EngineCore_DP\d+")


def local_replicas(parallel: Any) -> int:
    """Call it in the scheduler's process.

    vLLM tells each replica of a dense model that it is alone. They are started together, by one parent, under
    numbered titles, so they are counted there.
    """
    siblings = sum(map(_is_replica, Path("/proc").glob("[0-9]*"))) if _is_replica(Path("/proc/self")) else 0
    return max(int(parallel.data_parallel_size_local), siblings, 1)


def _is_replica(process: Path) -> bool:
    with contextlib.suppress(OSError):  # It may have ended.
        parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
        return parent == os.getppid() and _TITLE.match((process / "cmdline").read_bytes()) is not None
    return False
