"""The store's counters, for vLLM's log line and its Prometheus endpoint."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvkeep.store.metrics.stats import Latency, metrics
from kvkeep.store.planning.manager import Manager
from kvkeep.store.tickets import Save, Ticket

_METRICS = dict(metrics())


class Meter:
    """Tracks the jobs in flight, and how much each counter has grown since vLLM last asked."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._watched: list[Ticket] = []
        self._reported: dict[str, dict[str, float]] = {"counts": {}, "jobs": {}, "seconds": {}}
        self._has_news = False

    @property
    def expects_results(self) -> bool:
        """Whether any job is in flight. A save past its deadline is not counted, unless it still holds blocks."""
        now = time.monotonic()
        return any(not ticket.done or now < ticket.started + ticket.seconds for ticket in self._watched)

    def watch(self, ticket: Ticket) -> None:
        self._has_news = True
        if not ticket.done:
            self._watched.append(ticket)

    def collect(self) -> None:
        self._has_news = True
        self._watched = [t for t in self._watched if not (t.ended if isinstance(t, Save) else t.done)]

    def take(self) -> dict[str, Any] | None:
        """What has happened since the last call. Series are named `name` or `name/label`, and buckets `job/number`."""
        if not self._has_news:
            return None
        self._has_news = False
        stats = self._manager.stats()
        gauges: dict[str, float] = {}
        totals: dict[str, dict[str, float]] = {part: {} for part in self._reported}
        for name, (kind, _, label) in _METRICS.items():
            value = getattr(stats, name)
            if kind != "histogram":
                series = {f"{name}/{key}": value[key] for key in value} if label else {name: value}
                (gauges if kind == "gauge" else totals["counts"]).update(series)
        for job, latency in stats.job_seconds.items():
            for bucket, count in latency.counts.items():
                totals["jobs"][f"{job}/{bucket}"], totals["seconds"][f"{job}/{bucket}"] = count, latency.sums[bucket]
        before, self._reported = self._reported, totals
        news = {
            part: {name: more for name, total in values.items() if (more := total - before[part].get(name, 0))}
            for part, values in totals.items()
        }
        return {**news, "gauges": gauges}


@dataclass
class Report(KVConnectorStats):
    """The counters in vLLM's form, for its log. `data` is what `Meter.take` returns."""

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Report":
        """The sum of two reports. Both stay as they are, since vLLM shows them to several loggers."""
        sums = {
            part: dict(Counter(self.data.get(part, {})) + Counter(other.data.get(part, {})))
            for part in ("counts", "jobs", "seconds")
        }
        return Report({**sums, "gauges": {**self.data.get("gauges", {}), **other.data.get("gauges", {})}})

    def reduce(self) -> dict[str, int | float]:
        line = dict(sorted(self.data["counts"].items()))
        for job in sorted({name.partition("/")[0] for name in self.data["jobs"]}):
            seconds, count = (
                sum(value for name, value in self.data[part].items() if name.startswith(f"{job}/"))
                for part in ("seconds", "jobs")
            )
            line[f"{job}_ms"] = round(seconds / count * 1000, 1)
        return {f"kvkeep_{name}".replace("/", "_"): value for name, value in {**line, **self.data["gauges"]}.items()}


class Exporter(KVConnectorPromMetrics):
    """Adds reports to vLLM's Prometheus metrics."""

    def __init__(self, config: Any, types: Any, labels: list[str], values_by_engine: dict[int, list[object]]) -> None:
        super().__init__(config, types, labels, values_by_engine)
        classes = {"counter": self._counter_cls, "gauge": self._gauge_cls, "histogram": self._histogram_cls}
        options: dict[str, Any] = {
            "gauge": {"multiprocess_mode": "mostrecent"},
            "histogram": {"buckets": Latency.BOUNDS[:-1]},
        }
        self._metrics = {
            name: classes[kind](
                name=f"vllm:kvkeep_{name}",
                documentation=text,
                labelnames=[*labels, *filter(None, [label])],
                **options.get(kind, {}),
            )
            for name, (kind, text, label) in _METRICS.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for counter, count in transfer_stats_data["counts"].items():
            name, *label = counter.split("/")
            self._metrics[name].labels(*engine, *label).inc(count)
        for gauge, value in transfer_stats_data["gauges"].items():
            name, *label = gauge.split("/")
            self._metrics[name].labels(*engine, *label).set(value)
        for bucket, count in transfer_stats_data["jobs"].items():
            histogram = self._metrics["job_seconds"].labels(*engine, bucket.partition("/")[0])
            for _ in range(count):  # The mean of a bucket's jobs lies in that bucket, and keeps their sum.
                histogram.observe(transfer_stats_data["seconds"].get(bucket, 0.0) / count)
