"""Watch a pool from a thread of its own, so that no request has to find out that it is back."""

import logging
import threading

from kvkeep.tiers.remote.backend import Backend, RefusedError

log = logging.getLogger("kvkeep")

_CHECK_SECONDS = 1.0


class Monitor:
    def __init__(self, backend: Backend, label: str) -> None:
        self._backend = backend
        self._label = label
        self._checked, self._closed = threading.Event(), threading.Event()
        self.problem: OSError | None = TimeoutError("it does not answer")
        self._speaks = False
        self._thread = threading.Thread(target=self._watch, name="kvkeep-pool", daemon=True)
        self._thread.start()

    def first_check(self, seconds: float) -> None:
        """Raises a RefusedError. Any other problem may pass, so it is only logged."""
        self._checked.wait(seconds)
        problem = self.problem
        if isinstance(problem, RefusedError):
            raise problem
        self._speaks = True
        if problem is not None:
            self._warn(problem)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(0.1)  # A check that is stuck ends when the backend closes.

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
            self._note(problem)
            self._closed.wait(_CHECK_SECONDS)

    def _note(self, problem: OSError | None) -> None:
        before, self.problem = self.problem, problem
        self._checked.set()
        if not self._speaks or self._closed.is_set():
            return
        if problem is None and before is not None:
            log.warning("The pool at %s works again.", self._label)
        elif problem is not None and (
            before is None or isinstance(problem, RefusedError) > isinstance(before, RefusedError)
        ):
            self._warn(problem)

    def _warn(self, problem: OSError) -> None:
        log.warning("The pool at %s is failing: %s. Requests go on without it until it works.", self._label, problem)
