"""Open the tiers below RAM."""

from typing import NamedTuple

from kvkeep.settings import Settings
from kvkeep.tiers.base import Tier
from kvkeep.tiers.disk.opening import open_disk
from kvkeep.tiers.disk.tier import DiskTier
from kvkeep.tiers.pool.opening import open_pool


class Tiers(NamedTuple):
    all: list[Tier]
    """The nearest first."""
    disk: DiskTier | None


def open_tiers(settings: Settings) -> Tiers:
    pool = open_pool(settings)  # If it refuses the settings, the folder is not touched.
    try:
        disk = open_disk(settings)
    except BaseException:
        if pool is not None:
            pool.close()
        raise
    return Tiers([tier for tier in (disk, pool) if tier is not None], disk)
