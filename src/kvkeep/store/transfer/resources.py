"""What one rank's jobs run on: its memory, its tiers and its threads."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvkeep.core.keys import Key
from kvkeep.core.tier_stats import TierState, TierStats
from kvkeep.errors import SettingsError
from kvkeep.host.memory import HostMemory, Pinner, Pinning
from kvkeep.host.sizes import format_size
from kvkeep.host.threads import SerialQueue, ThreadPool
from kvkeep.store.metadata import Metadata
from kvkeep.store.transfer.finite import FiniteCheck
from kvkeep.tiers.base import MemoryTier, Tier
from kvkeep.tiers.health import Health
from kvkeep.tiers.record import Header
from kvkeep.tiers.staging import Staging

_CORES = os.cpu_count() or 1
_MAX_COPIERS = 4


class Replica(NamedTuple):
    """A rank's number among the ranks that hold the same bytes."""

    number: int = 0
    among: int = 1


class WatchedTier:
    """A tier with its health, threads and staging. Each direction has its own, so one that stalls holds up no other."""

    def __init__(self, tier: Tier, timeout: float, pinning: Pinning) -> None:
        self.tier = tier
        self.reads, self.writes = Health(tier.name, "Reads from", timeout), Health(tier.name, "Writes to", timeout)
        self.read_staging, self.write_staging = Staging(pinning), Staging(pinning)
        readers, writers = tier.threads
        self.readers = ThreadPool(f"{tier.name}-read", readers)
        self.writers = ThreadPool(f"{tier.name}-write", writers, resident=True)
        self.turns = SerialQueue(self.writers)
        """Jobs change the tier one after another, so that a prefix is there to be refreshed when its tail comes."""

    def stats(self) -> TierStats:
        """The tier's own, with what its health adds. A tier that only fails to write still gives hits."""
        own = self.tier.stats()
        return own._replace(state=max(own.state, self.reads.state(), min(self.writes.state(), TierState.DEGRADED)))


class Resources:
    """`shards` names this rank's share of each group that ranks split between them.

    Groups that it leaves out are the same on all ranks, and are stored once in a tier that they share.
    """

    def __init__(
        self,
        ram: int,
        tiers: Sequence[Tier],
        timeout: float,
        shards: Mapping[int, str],
        replica: Replica,
        shared: MemoryTier | None = None,
    ) -> None:
        self.shared = shared
        """The host's RAM tier. With it, `ram` is empty."""
        pinning = Pinning()
        try:
            self.ram = HostMemory(ram, pinning)
        except OSError as error:
            raise SettingsError(
                f"ram: the system refuses {format_size(ram)} ({error.strerror}). Example: 8GiB"
            ) from None
        self.tiers = [WatchedTier(tier, timeout, pinning) for tier in tiers]
        self.tier_names = tuple(tier.name for tier in tiers)
        self.metadata = Metadata(tiers, timeout)
        self.located: dict[tuple[str, Key], tuple[int, bytes, int, int, int]] = {}
        """What lookups have found, for their loads. By the part and the key of a run's last page: the tier's number,
        the record's `Ref`, that page's slot in it, and the run's length."""
        self.checks: dict[int, FiniteCheck] = {}
        """By group: what a chunk must pass before it is kept. A front that knows its pages' numbers sets these."""
        self.has_met_nan = False
        self.timeout = timeout
        self._parts = {group: f"{group}/{shard}" for group, shard in shards.items() if shard}
        self._replica = replica
        self._replicas: Mapping[str, Replica] = {}
        copiers = min(_CORES, _MAX_COPIERS)
        self.loaders = ThreadPool("load", copiers, resident=True)
        self.saver = ThreadPool("save", 1, resident=True)
        """One thread, so that saves reach the tiers in their order."""
        self.fillers = ThreadPool("fill", copiers - 1)
        """They share a long save's batches with the saver."""

    def part(self, group: int) -> str:
        """What tells this rank's records of a group from others with the same keys."""
        return self._parts.get(group) or str(group)

    def name_parts(self, parts: Mapping[str, Replica]) -> None:
        """Where groups are shares of heads: each one's part, in order, and this rank's place in its replicas."""
        self._parts, self._replicas = dict(enumerate(parts)), parts

    def looks_after(self, watched: WatchedTier, header: Header) -> bool:
        """Ranks with the same bytes split a shared tier's chunks by their keys. What each sees there may differ."""
        number, among = self._replicas.get(header.part, self._replica)
        return among == 1 or not watched.tier.is_shared or int.from_bytes(header.keys[0][:4]) % among == number

    def tier_stats(self) -> dict[str, TierStats]:
        """Of each tier but the private RAM, which only the manager knows. This waits for none of them."""
        shared = {"ram": self.shared.stats()} if self.shared else {}
        return shared | {watched.tier.name: watched.stats() for watched in self.tiers}

    def pin(self, ram: int, pinner: Pinner) -> None:
        """Start pinning all staging, and this much of the RAM tier, before any of it is used."""
        self.ram.reserve(ram, pinner)
        if self.shared is not None:
            self.shared.prepare(pinner, is_whole=True)
        for watched in self.tiers:
            watched.read_staging.pin(pinner)
            watched.write_staging.pin(pinner)

    def wait_for_pinning(self) -> None:
        (self.shared or self.ram).settle()

    def close(self) -> None:
        deadline = time.monotonic() + self.timeout
        self.metadata.close()
        # These come first, because they hand work to the writers.
        feeders = self.loaders, self.saver, self.fillers, *(watched.readers for watched in self.tiers)
        idle = [workers.close(deadline) for workers in feeders]
        for watched in self.tiers:
            watched.turns.drain(deadline)
            idle.append(watched.writers.close(deadline))
            watched.tier.close()
        if self.shared is not None:
            self.shared.close()
        if all(idle):  # A thread that is stuck keeps the memory that it may still touch.
            self.ram.close()
            for watched in self.tiers:
                watched.read_staging.close()
                watched.write_staging.close()
