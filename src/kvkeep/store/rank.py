"""What one rank's jobs run on: its memory, its tiers and its threads."""

import os
import time
from collections.abc import Mapping, Sequence

from kvkeep.errors import SettingsError
from kvkeep.host.memory import HostMemory, Pinning
from kvkeep.host.sizes import format_size
from kvkeep.store.staging import Staging
from kvkeep.store.workers import Lane, Workers
from kvkeep.tiers.base import Tier
from kvkeep.tiers.health import Health


class WatchedTier:
    def __init__(self, tier: Tier, timeout: float) -> None:
        self.tier = tier
        self.reads = Health(f"Reads from the {tier.name} tier", timeout)
        self.writes = Health(f"Writes to the {tier.name} tier", timeout)


class Rank:
    """Each kind of work has its own threads and staging, so a stalled write cannot delay a read, nor a read RAM."""

    def __init__(self, ram: int, tiers: Sequence[Tier], timeout: float, shards: Mapping[int, str]) -> None:
        pinning = Pinning()
        try:
            self.ram = HostMemory(ram, pinning)
        except OSError as error:
            for tier in tiers:
                tier.close()
            raise SettingsError(
                f"ram: the system refuses {format_size(ram)} ({error.strerror}). Example: 8GiB"
            ) from None
        self.read_staging, self.write_staging = Staging(pinning), Staging(pinning)
        self.tiers = [WatchedTier(tier, timeout) for tier in tiers]
        self._timeout = timeout
        self._shards = shards
        cores = os.cpu_count() or 1
        self.loaders = Workers("load", min(cores, 4))
        self.saver = Workers("save", 1)
        self.readers = Workers("read", min(2 * cores, 8) if tiers else 0)
        self.writers = Workers("write", min(cores + 1, 4) if tiers else 0)
        self.lane = Lane(self.writers)
        """Jobs change the tiers one after another, so that a prefix is there to be refreshed when its tail comes."""

    def part(self, group: int) -> str:
        """What tells this rank's records of a group from others with the same keys."""
        return f"{group}/{self._shards[group]}" if self._shards.get(group) else str(group)

    def close(self) -> None:
        deadline = time.monotonic() + self._timeout
        # These come first, because they hand work to the lane.
        idle = [workers.close(deadline) for workers in (self.loaders, self.saver, self.readers)]
        self.lane.drain(deadline)
        idle.append(self.writers.close(deadline))
        for watched in self.tiers:
            watched.tier.close()
        if all(idle):  # A thread that is stuck keeps the memory that it may still touch.
            for memory in (self.ram, self.read_staging, self.write_staging):
                memory.close()
