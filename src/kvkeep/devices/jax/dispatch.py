"""What a copy waits for: a fair lock on the arrays, a bound on queued programs, and waits with deadlines."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

T = TypeVar("T")

Check = Callable[[], None]
"""Raises if the caller should wait no longer."""

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.00005, 0.002
_MAX_QUEUED = 20
"""JAX blocks a thread that dispatches to a device with 32 unfinished programs. The other 12 are left for the engine's
steps, and for several models that see room at the same moment."""


def no_deadline() -> None:
    """The `Check` that never raises."""


def deadline_in(seconds: float) -> Check:
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() >= deadline:
            raise TimeoutError

    return check


def poll(ready: Callable[[], T | None], check: Check) -> T:
    """Wait until `ready` returns a true value, or until `check` raises. JAX's own waits take no deadline."""
    start = time.monotonic()
    while not (result := ready()):
        check()
        time.sleep(min(_FIRST_POLL_SECONDS + (time.monotonic() - start) / 8, _LAST_POLL_SECONDS))
    return result


class FairLock:
    """A reentrant lock that serves in order of arrival. With Python's own, a loop of steps would starve the copies."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[int] = deque()

    @contextlib.contextmanager
    def hold(self, check: Check = no_deadline) -> Iterator[None]:
        me = threading.get_ident()
        if self.is_held():
            yield
            return
        try:
            with self._changed:
                self._waiting.append(me)
                while not self._changed.wait_for(lambda: self._waiting[0] == me, _LAST_POLL_SECONDS):
                    check()
            yield
        finally:
            with self._changed, contextlib.suppress(ValueError):  # Ctrl-C may have come before we were in line.
                self._waiting.remove(me)
                self._changed.notify_all()

    def is_held(self) -> bool:
        with self._changed:
            return threading.get_ident() in self._waiting


class ProgramQueue:
    """Counts kvkeep's programs that a device has yet to finish."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tokens: list[jax.Array] = []

    def has_room(self) -> bool:
        with self._lock:
            self._tokens = [token for token in self._tokens if not token.is_ready()]
            return len(self._tokens) < _MAX_QUEUED

    def add(self, token: jax.Array) -> None:
        """`token` is ready when its program has ended, and is never donated."""
        with self._lock:
            self._tokens.append(token)


@functools.cache
def queue_of(device: object) -> ProgramQueue:
    """A device's queue, which all the models on it share."""
    return ProgramQueue()
