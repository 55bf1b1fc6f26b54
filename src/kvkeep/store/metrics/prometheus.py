"""The counters for Prometheus, outside vLLM."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Protocol

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvkeep.store.metrics.stats import Latency, Stats, metrics

_FAMILIES = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily, "histogram": HistogramMetricFamily}


class Counting(Protocol):
    """Anything that has the store's counters."""

    def stats(self) -> Stats: ...


class Metrics(Collector):
    """A collector to register with prometheus-client. Each keyword is a `store` label, for anything with `stats()`."""

    def __init__(self, **stores: Counting) -> None:
        self._stores = stores

    def collect(self) -> Iterator[Any]:
        families: dict[str, Any] = {}
        for store, source in self._stores.items():
            stats = source.stats()
            for name, (kind, text, label) in metrics(type(stats)):
                if name not in families:
                    families[name] = _FAMILIES[kind](f"kvkeep_{name}", text, labels=["store", *filter(None, [label])])
                values = getattr(stats, name)
                for labels, value in [([store, key], values[key]) for key in values] if label else [([store], values)]:
                    families[name].add_metric(labels, *(_buckets(value) if kind == "histogram" else [value]))
        return iter(families.values())


def _buckets(latency: Latency) -> tuple[list[tuple[str, int]], float]:
    totals = accumulate(latency.counts[at] for at in range(len(latency.BOUNDS)))
    return list(zip(map(floatToGoString, latency.BOUNDS), totals, strict=True)), latency.seconds
