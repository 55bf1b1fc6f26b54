"""What an attachment tells its user: a report on each call, and a warning and a count for the uncached ones."""

import logging
import threading
from collections import Counter
from dataclasses import dataclass

from kvkeep.store.metrics.stats import Stats, counter

log = logging.getLogger("kvkeep")


@dataclass(frozen=True)
class Report:
    """What kvkeep did for a call. Counts are sums over its prompts, without padding and before beams repeat them."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    tier: str | None = None
    """Where the cached tokens came from: "ram", "disk", "pool", or several, as in "ram+disk"."""
    reason: str | None = None
    """Why the call ran without kvkeep, if it did."""
    miss: str | None = None
    """Why less was reused than could have been, for the prompt that had the most to compute."""


@dataclass
class AttachmentStats(Stats):
    """The store's counters, and the calls that never reached it."""

    uncached_calls: Counter[str] = counter("Calls that ran without kvkeep.", "reason")


class Reports:
    """Keeps the latest report, and each thread's own."""

    def __init__(self) -> None:
        self._latest = Report()
        self._thread = threading.local()
        self._uncached: Counter[str] = Counter()
        self._lock = threading.Lock()

    @property
    def last(self) -> Report:
        is_main = threading.current_thread() is threading.main_thread()  # It reads the calls that it has handed out.
        return self._latest if is_main else getattr(self._thread, "report", self._latest)

    @property
    def uncached_calls(self) -> Counter[str]:
        with self._lock:
            return +self._uncached

    def publish(self, report: Report) -> None:
        self._latest = self._thread.report = report

    def count_uncached(self, reason: str) -> None:
        self.warn(reason)
        with self._lock:
            self._uncached[reason] += 1

    def warn(self, reason: str) -> None:
        """Log why calls run without kvkeep, unless that has been done."""
        with self._lock:
            is_new = reason not in self._uncached
            self._uncached.setdefault(reason, 0)
        if is_new:
            log.warning("Running without kvkeep: %s.", reason)
