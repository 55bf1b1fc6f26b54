"""Rest a tier that fails or stalls, so that only the first request pays for it."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

log = logging.getLogger("kvkeep")

_FAILURES_BEFORE_REST = 3
_FIRST_REST, _LONGEST_REST = 0.5, 8.0


class Health:
    """The state of one direction of one tier. A full disk stops writes, but must not stop reads."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._lock = threading.Lock()
        self._due: list[float] = []
        self._failures = 0
        self._rest, self._rest_until = _FIRST_REST, 0.0

    def available(self) -> bool:
        """False during a rest, and while an operation is overdue. The first use after that is the probe."""
        with self._lock:
            return self._rest_until <= time.monotonic() < min(self._due, default=float("inf"))

    @contextlib.contextmanager
    def watch(self, seconds: float) -> Iterator[None]:
        """Wrap one operation, which is overdue after half of `seconds` and has failed after all of them."""
        start = time.monotonic()
        due = start + seconds / 2
        with self._lock:
            self._due.append(due)
        try:
            yield
        except OSError as error:
            self._fail(str(error), 1)
            raise
        else:
            if (took := time.monotonic() - start) > seconds:
                self._fail(f"one took {took:.1f} s", _FAILURES_BEFORE_REST)
            else:
                self._failures, self._rest = 0, _FIRST_REST
        finally:
            with self._lock:
                self._due.remove(due)

    def _fail(self, cause: str, weight: int) -> None:
        with self._lock:
            if not self._failures:
                log.warning("%s are failing (%s). Requests go on without them until they work.", self._what, cause)
            self._failures += weight
            if self._failures >= _FAILURES_BEFORE_REST and time.monotonic() >= self._rest_until:
                self._rest_until = time.monotonic() + self._rest
                self._rest = min(self._rest * 2, _LONGEST_REST)
