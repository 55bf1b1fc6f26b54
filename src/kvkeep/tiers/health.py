"""A circuit breaker: a tier that fails or stalls is rested (skipped for a while), so only one request pays for it."""

import contextlib
import errno
import logging
import threading
import time
from collections.abc import Iterator

from kvkeep.core.deadlines import allowance
from kvkeep.core.tier_stats import TierState

log = logging.getLogger("kvkeep")

_FAILURES_BEFORE_REST = 3
_FIRST_REST, _LONGEST_REST = 0.5, 8.0
_RELAPSE_SECONDS = 30.0
"""A tier that fails again this soon is not logged again, and gets twice as long a rest."""


class RestingError(OSError):
    """The tier is known to be down. It has logged that, and finds out by itself when it is back."""

    tier = ""
    """Its name, which `Health.watch` fills in."""


class Health:
    """The circuit breaker for a tier's reads, or for its writes. A full disk stops writes, but must not stop reads."""

    def __init__(self, tier: str, operations: str, timeout: float) -> None:
        self._tier, self._what = tier, f"{operations} the {tier} tier"
        self._timeout = timeout
        self._lock = threading.Lock()
        self._due: list[float] = []
        self._failures: int | None = None
        """The failures since a record last got through, or None while all is well."""
        self._rest = _FIRST_REST
        self._rest_until = self._failed_at = float("-inf")

    def available(self) -> bool:
        """False during a rest, and while an operation is overdue. The first use after that tests the tier again."""
        with self._lock:
            return self._rest_until <= time.monotonic() < min(self._due, default=float("inf"))

    def state(self) -> TierState:
        """Down while it is being rested again and again, and degraded after fewer failures. Both lapse if unused."""
        with self._lock:
            failures = self._failures if time.monotonic() < self._failed_at + _RELAPSE_SECONDS else None
        if not self.available() or (failures or 0) >= _FAILURES_BEFORE_REST:
            return TierState.DOWN
        return TierState.OK if failures is None else TierState.DEGRADED

    @contextlib.contextmanager
    def watch(self, size: int = 0) -> Iterator[None]:
        """Wrap an operation that moves `size` bytes. It is overdue halfway to its deadline, and has failed there."""
        # It shares the tier's rate with the operations in flight, which are of much the same size.
        start, seconds = time.monotonic(), allowance(self._timeout, size * (len(self._due) + 1))
        due = start + seconds / 2
        with self._lock:
            self._due.append(due)
        try:
            yield
        except RestingError as error:
            error.tier = self._tier
            raise
        except OSError as error:
            # A full tier answers at once and may have room at any moment, so a rest would gain nothing.
            self._fail(str(error), 0 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 1)
            raise
        else:
            if (took := time.monotonic() - start) > seconds:
                self._fail(f"one took {took:.1f} s", _FAILURES_BEFORE_REST)
            elif size:  # An index that answers says little about the records.
                with self._lock:
                    if self._rest_until < start:
                        self._failures = None
        finally:
            with self._lock:
                self._due.remove(due)

    def blame(self) -> None:
        """Rest the tier because a job missed its deadline there, even if each single operation was in time."""
        self._fail("a request missed its deadline", _FAILURES_BEFORE_REST)

    def _fail(self, cause: str, weight: int) -> None:
        with self._lock:
            now = time.monotonic()
            calm = now - _RELAPSE_SECONDS - self._timeout
            if self._failures is None and self._failed_at < calm:
                log.warning("%s are failing (%s). Requests go on without them until they work.", self._what, cause)
            self._failures, self._failed_at = (self._failures or 0) + weight, now
            if weight and self._failures >= _FAILURES_BEFORE_REST and now >= self._rest_until:
                self._rest = min(self._rest * 2, _LONGEST_REST) if self._rest_until > calm else _FIRST_REST
                self._rest_until = now + self._rest
