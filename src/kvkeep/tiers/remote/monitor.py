"""Watch a pool from a thread of its own, so that no request has to find out that it is back."""

import logging
import threading

from kvkeep.host.interrupts import uninterrupted
from kvkeep.tiers.remote.backend import LONGEST_CONNECT, Client, RefusedError

log = logging.getLogger("kvkeep")

_CHECK_SECONDS = 1.0
_CLOSE_SECONDS = 2 * LONGEST_CONNECT + 1
"""Closing cannot cut short a connect or a handshake, and a check may be at the start of both."""


class Monitor:
    """Checks a backend once a second, and logs when it fails or recovers. `problem` is the last check's error."""

    def __init__(self, backend: Client, label: str) -> None:
        self._backend = backend
        self._label = label
        self._checked, self._closed = threading.Event(), threading.Event()
        self.problem: OSError | None = TimeoutError("it does not answer")
        self._logs_changes = False
        self._thread = threading.Thread(target=self._watch, name="kvkeep-pool", daemon=True)

    def start(self, seconds: float) -> None:
        """Start, and wait up to `seconds` for the first check. A RefusedError is raised, and other problems logged."""
        with uninterrupted():  # A thread whose start was interrupted cannot be joined.
            self._thread.start()
        self._checked.wait(seconds)
        problem = self.problem
        if isinstance(problem, RefusedError):
            raise problem
        self._logs_changes = True
        if problem is not None:
            self._warn(problem)

    def close(self) -> None:
        """Close the backend, which wakes a check that is waiting for a server, and wait for the thread to end."""
        with uninterrupted():
            self._closed.set()
            self._backend.close()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_SECONDS)

    def _watch(self) -> None:
        advised = False
        while not self._closed.is_set():
            problem = None
            try:
                self._backend.check()
                if not advised:
                    for advice in self._backend.advice():
                        log.warning("%s", advice)
                    advised = True
            except OSError as error:
                problem = error
            except Exception as error:
                problem = OSError(f"{type(error).__name__}: {error}")
            self._report(problem)
            self._closed.wait(_CHECK_SECONDS)

    def _report(self, problem: OSError | None) -> None:
        before, self.problem = self.problem, problem
        self._checked.set()
        if not self._logs_changes or self._closed.is_set():
            return
        is_newly_refused = isinstance(problem, RefusedError) and not isinstance(before, RefusedError)
        if problem is None and before is not None:
            log.warning("The pool at %s works again.", self._label)
        elif problem is not None and (before is None or is_newly_refused):
            self._warn(problem)

    def _warn(self, problem: OSError) -> None:
        log.warning("The pool at %s is failing: %s. Requests go on without it until it works.", self._label, problem)
