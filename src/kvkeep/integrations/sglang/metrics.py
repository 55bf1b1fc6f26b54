"""The store's counters in SGLang's `/metrics`. Its server reads each rank's from prometheus-client's files."""

import functools
import time
from typing import Any

import prometheus_client

from kvkeep.store.metrics.stats import Latency, metrics
from kvkeep.store.store import Store

_SECONDS = 0.25


class Exporter:
    """Copies one rank's counters over, a few times a second."""

    def __init__(self, store: Store, model: str, rank: int) -> None:
        self._store, self._labels = store, (model, str(rank))
        self._told: dict[tuple[object, ...], float] = {}
        self._due = 0.0

    def update(self) -> None:
        if (now := time.monotonic()) < self._due or not self._store.is_open:
            return
        self._due, stats = now + _SECONDS, self._store.stats()
        for name, (family, label) in _families().items():
            values = getattr(stats, name)
            for labels, value in [((key,), values[key]) for key in values] if label else [((), values)]:
                series = family.labels(*self._labels, *labels)
                if isinstance(family, prometheus_client.Gauge):
                    series.set(value)
                elif isinstance(value, Latency):
                    self._observe(series, value, name, *labels)
                else:
                    series.inc(self._growth(value, name, *labels))

    def _observe(self, histogram: Any, latency: Latency, *series: str) -> None:
        """The mean of a bucket's new jobs lies in that bucket, and keeps their sum."""
        for bucket, total in latency.counts.items():
            count = round(self._growth(total, *series, bucket))
            seconds = self._growth(latency.sums[bucket], *series, bucket, "sum")
            for _ in range(count):
                histogram.observe(seconds / count)

    def _growth(self, total: float, *series: object) -> float:
        before, self._told[series] = self._told.get(series, 0), total
        return total - before


@functools.cache
def _families() -> dict[str, tuple[Any, str | None]]:
    kinds: dict[str, Any] = {
        "counter": prometheus_client.Counter,
        "gauge": functools.partial(prometheus_client.Gauge, multiprocess_mode="mostrecent"),
        "histogram": functools.partial(prometheus_client.Histogram, buckets=Latency.BOUNDS[:-1]),
    }
    return {
        name: (kinds[kind](f"kvkeep_{name}", text, ["model_name", "tp_rank", *filter(None, [label])]), label)
        for name, (kind, text, label) in metrics()
    }
