"""What one rank's jobs run on: its memory, its tiers and its threads."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvkeep.errors import SettingsError
from kvkeep.host.memory import HostMemory, Pinner, Pinning
from kvkeep.host.sizes import format_size
from kvkeep.store.staging import Staging
from kvkeep.store.workers import Crew, Lane, Workers
from kvkeep.tiers.base import Tier
from kvkeep.tiers.health import Health
from kvkeep.tiers.record import Header

_CORES = os.cpu_count() or 1
_MAX_COPIERS = 4


class Replica(NamedTuple):
    """Which one this is, of the ranks that hold the same bytes."""

    number: int = 0
    among: int = 1


class WatchedTier:
    """Each direction of each tier has its own threads and staging, so one that stalls holds up no other."""

    def __init__(self, tier: Tier, timeout: float, pinning: Pinning) -> None:
        self.tier = tier
        self.reads = Health(f"Reads from the {tier.name} tier", timeout)
        self.writes = Health(f"Writes to the {tier.name} tier", timeout)
        self.read_staging, self.write_staging = Staging(pinning), Staging(pinning)
        readers, writers = tier.threads
        self.readers = Workers(f"{tier.name}-read", readers)
        self.writers = Workers(f"{tier.name}-write", writers)
        self.lane = Lane(self.writers)
        """Jobs change the tier one after another, so that a prefix is there to be refreshed when its tail comes."""


class Rank:
    def __init__(
        self, ram: int, tiers: Sequence[Tier], timeout: float, shards: Mapping[int, str], replica: Replica
    ) -> None:
        pinning = Pinning()
        try:
            self.ram = HostMemory(ram, pinning)
        except OSError as error:
            for tier in tiers:
                tier.close()
            raise SettingsError(
                f"ram: the system refuses {format_size(ram)} ({error.strerror}). Example: 8GiB"
            ) from None
        self.tiers = [WatchedTier(tier, timeout, pinning) for tier in tiers]
        self._timeout = timeout
        self._shards = shards
        self._replica = replica
        copiers = min(_CORES, _MAX_COPIERS)
        self.loaders = Workers("load", copiers)
        self.saver = Workers("save", 1)
        """One thread, so that saves reach the lanes in their order."""
        self.fillers = Crew(Workers("fill", copiers - 1), copiers - 1)
        """They share a long save's batches with the saver."""

    def part(self, group: int) -> str:
        """What tells this rank's records of a group from others with the same keys."""
        return f"{group}/{self._shards[group]}" if self._shards.get(group) else str(group)

    def looks_after(self, watched: WatchedTier, header: Header) -> bool:
        """Ranks with the same bytes split a shared tier's chunks by their keys. What each sees there may differ."""
        number, among = self._replica
        return among == 1 or not watched.tier.is_shared or int.from_bytes(header.keys[0][:4]) % among == number

    def pin(self, ram: int, pinner: Pinner) -> None:
        """Start pinning all staging, and this much of the RAM tier, before any of it is used."""
        self.ram.reserve(ram, pinner)
        for watched in self.tiers:
            watched.read_staging.pin(pinner)
            watched.write_staging.pin(pinner)

    def close(self) -> None:
        deadline = time.monotonic() + self._timeout
        # These come first, because they hand work to the lanes.
        feeders = self.loaders, self.saver, self.fillers.workers, *(watched.readers for watched in self.tiers)
        idle = [workers.close(deadline) for workers in feeders]
        for watched in self.tiers:
            watched.lane.drain(deadline)
            idle.append(watched.writers.close(deadline))
            watched.tier.close()
        if all(idle):  # A thread that is stuck keeps the memory that it may still touch.
            self.ram.close()
            for watched in self.tiers:
                watched.read_staging.close()
                watched.write_staging.close()
