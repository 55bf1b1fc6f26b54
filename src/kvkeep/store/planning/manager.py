"""The manager owns the RAM index and the leases, plans jobs, and agrees on the ranks' results.

It is single-threaded, does no I/O and never waits. `lookup`, `load` and `save` each return a ticket, and a job unless
the ticket is done already. The owner hands each job to every rank's worker, in order, and their results to `receive`.
It does the same with what `prefetches.plan` returns.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from kvkeep.core.keys import Keys
from kvkeep.core.placement import Span
from kvkeep.core.stamps import Stamp
from kvkeep.core.tier_stats import TierStats
from kvkeep.eviction.policy import Policy
from kvkeep.store.jobs import Ended, Filled, Found, JobId, Loaded, Prefetched, Progressed, Released, Result
from kvkeep.store.metrics.miss_reasons import Counters
from kvkeep.store.metrics.stats import Stats
from kvkeep.store.planning.chunk_order import Uses
from kvkeep.store.planning.erasure import Eraser
from kvkeep.store.planning.load import LoadPlanner
from kvkeep.store.planning.lookup import LookupPlanner
from kvkeep.store.planning.prefetch import PrefetchPlanner
from kvkeep.store.planning.ram_index import RamEvent, RamIndex
from kvkeep.store.planning.save import SavePlanner
from kvkeep.store.planning.shared_index import SharedIndex


class Witness(Protocol):
    """Is told of each lookup that counts, with the tokens that the engine holds already, and of each save."""

    def looked_up(self, keys: Keys, held: int) -> None: ...

    def saved(self, keys: Keys, spans: Sequence[Span]) -> None: ...


class Manager:
    """`ram` is each rank's share in bytes. `tiers` names the workers' tiers below it, the nearest first.

    With `shared` RAM, `ram` is 0. A planner for each kind of job does the work, on the state that is kept here.
    """

    def __init__(
        self,
        *,
        ram: int,
        policy: Callable[[int], Policy],
        tiers: Sequence[str],
        timeout: float,
        chunk_tokens: int | None,
        ranks: int = 1,
        witness: Witness | None = None,
        stamping: bytes = b"",
        max_age: float | None = None,
        shared: SharedIndex | None = None,
    ) -> None:
        self.ram, self.uses, self.counters = RamIndex(ram, policy), Uses(chunk_tokens), Counters()
        self.lower_tiers, self.timeout, self.ranks = tuple(tiers), timeout, ranks
        self.eraser, self._stamping = Eraser(self.ram, max_age), stamping
        self.on_use: Callable[[Keys], None] = lambda keys: None
        """Called for each load and save."""
        self.shared = shared
        self.witness = witness
        self.tiers_by_rank: dict[int, Mapping[str, TierStats]] = {}
        """What each rank last said of its tiers, for the gauges. The owner keeps it up to date."""
        self.job_ids = map(JobId, itertools.count())
        self._lookups, self._loads, self._saves = LookupPlanner(self), LoadPlanner(self), SavePlanner(self)
        self.lookup, self.load = self._lookups.lookup, self._loads.load
        self.save, self.drop_save = self._saves.save, self._saves.drop_save
        self.saves, self.saves_of = self._saves.saves, self._saves.saves_of
        self.prefetches = PrefetchPlanner(self, ram)
        self._answers: defaultdict[tuple[JobId, type], list[Any]] = defaultdict(list)

    @property
    def open_lookups(self) -> int:
        return len(self._lookups.open)

    @property
    def saves_are_shared(self) -> bool:
        return self._saves.are_shared

    def stamp(self, keys: Keys) -> Stamp:
        """What the tiers keep beside these keys' chunks."""
        return keys.stamp.under(self._stamping)

    def clear_ram(self) -> None:
        """Forget all that RAM holds, and all that jobs in flight were going to add to it."""
        self.prefetches.end_all()
        self.ram.remove(self.ram.entries())

    def watch_ram(self) -> list[RamEvent]:
        """A list to which the RAM tier's events are added from now on. The caller empties it."""
        self.ram.events = []
        return self.ram.events

    def receive(self, result: Result) -> bool:
        """Take one rank's result. It takes effect when every rank has sent the same kind, and this then returns True.

        After that, for `Loaded` and `Released`, the job's device pages are free.
        """
        if isinstance(result, Progressed):
            self._loads.progressed(result)
            return False
        results = self._answers[result.job, type(result)]
        results.append(result)
        if len(results) < self.ranks:
            return False
        del self._answers[result.job, type(result)]
        if isinstance(result, Found | Prefetched | Ended):
            self.counters.add([result.tally for result in results])
        match result:
            case Found():
                self._lookups.found(result.job, results)
            case Prefetched():
                self.prefetches.prefetched(result.job, results)
            case Loaded():
                self._loads.loaded(result.job, results)
            case Filled():
                self._saves.filled(result.job, results)
            case Released():
                self._saves.released(result.job)
            case Ended():
                self._saves.ended(result.job, results)
        return True

    def stats(self) -> Stats:
        self.eraser.catch_up()
        stats, saves = self.counters.snapshot(), self.saves()
        stats.jobs = len(self._lookups.open) + len(self.prefetches.open) + len(self._loads.open) + len(saves)
        stats.leases = self.ram.leases + len(self._loads.open) + sum(not save.done for save in saves)
        stats.ram_bytes = (self.shared.tier.stats().used or 0) if self.shared else self.ram.used
        stats.evictions["ram"] += self.ram.evictions
        copying = {"load": self._loads.in_flight, "save": self._saves.in_flight, "prefetch": self.prefetches.in_flight}
        stats.inflight_bytes = {kind: size * self.ranks for kind, size in copying.items()}
        if self.ram.capacity:
            stats.add_tier("ram", TierStats(used=self.ram.used * self.ranks, cap=self.ram.capacity * self.ranks))
        for tiers in self.tiers_by_rank.values():
            for name, tier in tiers.items():
                stats.add_tier(name, tier)
        return stats
