"""Whose turn it is to touch an engine's arrays, and waits that can be given up."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

Check = Callable[[], None]
"""Raises if the caller should wait no longer."""

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.00005, 0.002


def never() -> None:
    """A wait with no end."""


def within(seconds: float) -> Check:
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() >= deadline:
            raise TimeoutError

    return check


def poll(ready: Callable[[], object], check: Check) -> None:
    """JAX's own waits take no deadline."""
    start = time.monotonic()
    while not ready():
        check()
        time.sleep(min(_FIRST_POLL_SECONDS + (time.monotonic() - start) / 8, _LAST_POLL_SECONDS))


class Turns:
    """A reentrant lock that serves in order of arrival. With Python's own, a loop of steps would starve the copies."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[int] = deque()

    @contextlib.contextmanager
    def take(self, check: Check = never) -> Iterator[None]:
        me = threading.get_ident()
        if self.is_mine():
            yield
            return
        try:
            with self._changed:
                self._line.append(me)
                while not self._changed.wait_for(lambda: self._line[0] == me, _LAST_POLL_SECONDS):
                    check()
            yield
        finally:
            with self._changed, contextlib.suppress(ValueError):  # Ctrl-C may have come before we were in line.
                self._line.remove(me)
                self._changed.notify_all()

    def is_mine(self) -> bool:
        with self._changed:
            return threading.get_ident() in self._line
