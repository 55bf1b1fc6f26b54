"""Know when the last copy has let go of some memory (guarantee 2)."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class ShutError(Exception):
    """The job has expired or was cancelled, so this copy must not start."""


class Gate:
    """Stands before memory that a job has leased, and calls `on_clear` once nothing can touch that memory again.

    That is when all expected work has finished, or when the gate has been shut and those inside have left. A
    worker that is stuck outside, reading a file, therefore delays nothing: it finds the gate shut when it returns.
    """

    def __init__(self, on_clear: Callable[[], None]) -> None:
        self._on_clear: Callable[[], None] | None = on_clear
        self._lock = threading.Lock()
        self._expected = 1
        self._inside = 0
        self.is_shut = False

    def expect(self) -> None:
        """Announce one more piece of work. A new gate expects one, which must not finish before announcing the rest."""
        with self._lock:
            self._expected += 1

    def finish(self) -> None:
        with self._changing():
            self._expected -= 1
            self.is_shut |= not self._expected

    def shut(self) -> None:
        with self._changing():
            self.is_shut = True

    @contextlib.contextmanager
    def passage(self) -> Iterator[None]:
        """Touch the memory only in here."""
        with self._lock:
            if self.is_shut:
                raise ShutError
            self._inside += 1
        try:
            yield
        finally:
            with self._changing():
                self._inside -= 1

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        on_clear = None
        with self._lock:
            yield
            if self.is_shut and not self._inside:
                on_clear, self._on_clear = self._on_clear, None
        if on_clear is not None:
            on_clear()
