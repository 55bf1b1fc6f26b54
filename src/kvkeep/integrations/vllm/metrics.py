"""The store's counters and its jobs' latencies, for vLLM's log line and its Prometheus endpoint."""

import statistics
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvkeep.store.decider import Decider
from kvkeep.store.tickets import Load, Lookup, Save, Ticket

COUNTERS = {
    "lookups": (None, "Lookups."),
    "hit_tokens": ("tier", "Tokens that were loaded instead of computed."),
    "failed_loads": (None, "Loads that ended in a recompute or an abort."),
    "loaded_bytes": ("tier", "Bytes loaded, summed over ranks."),
    "saved_bytes": ("tier", "Bytes saved, summed over ranks."),
    "evictions": ("tier", "Chunks evicted."),
    "dropped_saves": ("reason", "Saves that left something out."),
    "faults": ("kind", "Faults that became misses."),
}
GAUGES = {"ram_bytes": "Bytes in each rank's RAM tier.", "jobs": "Jobs in flight.", "leases": "Leases that they hold."}
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Meter:
    """Times each job from its planning to its last result, as a request would feel it."""

    def __init__(self, decider: Decider) -> None:
        self._decider = decider
        self._watched: dict[Ticket, tuple[float, int]] = {}
        self._own: Counter[str] = Counter()
        self._reported: Counter[str] = Counter()
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)
        self._has_news = False

    @property
    def expects_results(self) -> bool:
        """A save that is stuck in a dead disk holds no blocks, so past its deadline it is not waited for."""
        now = time.monotonic()
        return any(not ticket.done or now < start + ticket.seconds for ticket, (start, _) in self._watched.items())

    def watch(self, ticket: Ticket, tokens: int) -> None:
        self._watched[ticket] = time.monotonic(), tokens
        self._has_news = True
        if ticket.done:
            self._close(ticket)

    def collect(self) -> None:
        self._has_news = True
        for ticket in [t for t in self._watched if (t.ended if isinstance(t, Save) else t.done)]:
            self._close(ticket)

    def take(self) -> dict[str, Any] | None:
        """What has happened since the last call. Counters are named `name` or `name/label`."""
        if not self._has_news:
            return None
        self._has_news = False
        stats, totals = self._decider.stats(), self._own.copy()
        totals["lookups"] = stats.lookups
        for name in ("loaded_bytes", "saved_bytes", "evictions", "dropped_saves", "faults"):
            totals.update({f"{name}/{label}": count for label, count in getattr(stats, name).items()})
        counts, self._reported = totals - self._reported, totals
        seconds, self._seconds = self._seconds, defaultdict(list)
        return {"counts": dict(counts), "seconds": dict(seconds), "gauges": {n: getattr(stats, n) for n in GAUGES}}

    def _close(self, ticket: Ticket) -> None:
        start, tokens = self._watched.pop(ticket)
        kind = "lookup" if isinstance(ticket, Lookup) else "load" if isinstance(ticket, Load) else "save"
        self._seconds[kind].append(time.monotonic() - start)
        if isinstance(ticket, Load) and ticket.complete:
            in_ram = round(tokens * ticket.ram_share)
            below = "pool" if "pool" in ticket.tiers else "disk"
            self._own.update({"hit_tokens/ram": in_ram, f"hit_tokens/{below}": tokens - in_ram})
        elif isinstance(ticket, Load):
            self._own["failed_loads"] += 1


@dataclass
class Report(KVConnectorStats):
    """`data` is what `Meter.take` returns."""

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Report":
        """This leaves both alone, since vLLM shows the same data to several loggers."""
        counts = Counter(self.data.get("counts", {})) + Counter(other.data.get("counts", {}))
        ours, theirs = self.data.get("seconds", {}), other.data.get("seconds", {})
        seconds = {kind: ours.get(kind, []) + theirs.get(kind, []) for kind in {*ours, *theirs}}
        gauges = {**self.data.get("gauges", {}), **other.data.get("gauges", {})}
        return Report({"counts": dict(counts), "seconds": seconds, "gauges": gauges})

    def reduce(self) -> dict[str, int | float]:
        line = {name.replace("/", "_"): count for name, count in sorted(self.data["counts"].items())}
        for kind, seconds in sorted(self.data["seconds"].items()):
            line[f"{kind}_ms"] = round(statistics.fmean(seconds) * 1000, 1)
        return {f"kvkeep_{name}": value for name, value in {**line, **self.data["gauges"]}.items()}


class Exporter(KVConnectorPromMetrics):
    def __init__(self, config: Any, types: Any, labels: list[str], values_by_engine: dict[int, list[object]]) -> None:
        super().__init__(config, types, labels, values_by_engine)
        self._counters = {
            name: self._counter_cls(
                name=f"vllm:kvkeep_{name}", documentation=text, labelnames=[*labels, *filter(None, [label])]
            )
            for name, (label, text) in COUNTERS.items()
        }
        self._gauges = {
            name: self._gauge_cls(
                name=f"vllm:kvkeep_{name}", documentation=text, labelnames=labels, multiprocess_mode="mostrecent"
            )
            for name, text in GAUGES.items()
        }
        self._latency = self._histogram_cls(
            name="vllm:kvkeep_job_seconds",
            documentation="Time from planning a job to its last result.",
            labelnames=[*labels, "job"],
            buckets=_BUCKETS,
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for counter, count in transfer_stats_data["counts"].items():
            name, *label = counter.split("/")
            self._counters[name].labels(*engine, *label).inc(count)
        for name, value in transfer_stats_data["gauges"].items():
            self._gauges[name].labels(*engine).set(value)
        for kind, durations in transfer_stats_data["seconds"].items():
            for seconds in durations:
                self._latency.labels(*engine, kind).observe(seconds)
