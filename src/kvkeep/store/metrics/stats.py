"""The store's counters. `stats()`, Prometheus and vLLM all show these, by the descriptions here."""

import bisect
import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from kvkeep.core.tier_stats import TierStats


class Metric(NamedTuple):
    """How one field of `Stats` is exported."""

    kind: Literal["counter", "gauge", "histogram"]
    text: str
    label: str | None = None


def counter(text: str, label: str | None = None) -> Any:
    return field(default_factory=Counter if label else int, metadata={"metric": Metric("counter", text, label)})


def gauge(text: str, label: str | None = None) -> Any:
    return field(default_factory=dict if label else int, metadata={"metric": Metric("gauge", text, label)})


@dataclass
class Latency:
    """A histogram. Bucket i has the jobs that took at most `BOUNDS[i]` seconds and fit in no earlier one."""

    BOUNDS: ClassVar = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, float("inf"))

    counts: Counter[int] = field(default_factory=Counter)
    sums: dict[int, float] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return self.counts.total()

    @property
    def seconds(self) -> float:
        return sum(self.sums.values())

    def observe(self, seconds: float) -> None:
        bucket = bisect.bisect_left(self.BOUNDS, seconds)
        self.counts[bucket] += 1
        self.sums[bucket] = self.sums.get(bucket, 0.0) + seconds


@dataclass
class Stats:
    """Totals since the store opened, then its present load. docs/metrics.md lists the labels."""

    lookups: int = counter("Lookups.")
    hits: int = counter("Lookups that found anything beyond what the engine held.")
    lookup_tokens: int = counter("Tokens that were looked up.")
    hit_tokens: Counter[str] = counter("Tokens that were loaded instead of computed.", "tier")
    misses: Counter[str] = counter("Lookups and loads that brought less than they could have.", "reason")
    missed_tokens: Counter[str] = counter("Tokens that were computed because of those misses.", "reason")
    loaded_bytes: Counter[str] = counter("Bytes loaded, summed over ranks.", "tier")
    prefetched_bytes: Counter[str] = counter("Bytes fetched into RAM for waiting requests, summed over ranks.", "tier")
    saved_bytes: Counter[str] = counter("Bytes saved, summed over ranks.", "tier")
    evictions: Counter[str] = counter("Chunks evicted.", "tier")
    dropped_saves: Counter[str] = counter("Saves that left something out.", "reason")
    faults: Counter[str] = counter("Faults, damaged records among them.", "kind")
    rested: Counter[str] = counter("Jobs that went without a tier because it was resting or down.", "tier")
    job_seconds: dict[str, Latency] = field(
        default_factory=dict,
        metadata={"metric": Metric("histogram", "Time from planning a job to its last result.", "job")},
    )

    ram_bytes: int = gauge("Bytes in each rank's RAM tier.")
    jobs: int = gauge("Jobs in flight.")
    leases: int = gauge("Leases that those jobs hold, on RAM chunks and on device pages.")
    inflight_bytes: dict[str, int] = gauge("Bytes that the jobs in flight copy, summed over ranks.", "kind")
    tier_used_bytes: dict[str, int] = gauge("Bytes that a tier holds.", "tier")
    tier_cap_bytes: dict[str, int] = gauge("The most bytes that a tier may hold.", "tier")
    tier_state: dict[str, int] = gauge("0 if a tier works, 1 if it is degraded, 2 if it is down.", "tier")

    def add_tier(self, name: str, tier: TierStats) -> None:
        """Add one rank's view of a tier. The worst state counts, and the greatest sizes."""
        for gauges, value in zip((self.tier_state, self.tier_used_bytes, self.tier_cap_bytes), tier, strict=True):
            if value is not None:
                gauges[name] = max(int(value), gauges.get(name, 0))


Tally = Counter[tuple[str, str]]
"""What a rank has counted in one job, by counter and label."""


def metrics(kind: type[Stats] = Stats) -> Iterator[tuple[str, Metric]]:
    return ((member.name, member.metadata["metric"]) for member in dataclasses.fields(kind))
