"""Find what would make kvkeep slow or useless on this host, and say how to put it right."""

from typing import Any

from kvkeep.operations.checks.finding import Finding
from kvkeep.settings import load_settings


def doctor(**settings: Any) -> list[Finding]:
    """Try the memory, the GPU, the disk tier, the pool and the versions that these settings would meet."""
    from kvkeep.operations.checks import disk, gpu, memory, pool, versions  # Only here, since they are slow to import.

    chosen = load_settings(**settings)
    return [finding for area in (memory, gpu, disk, pool, versions) for finding in area.check(chosen)]
