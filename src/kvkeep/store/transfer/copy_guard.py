"""Know when the last copy has let go of some memory (guarantee 2)."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class StoppedError(Exception):
    """The job has expired or was cancelled, so this copy must not start."""


class CopyGuard:
    """Guards memory that a job has leased, and calls `on_clear` once nothing can touch that memory again.

    That is when all expected work has finished, or when the guard has been shut and the copies in flight have ended.
    A thread that is stuck elsewhere, reading a file, therefore delays nothing: it finds the guard shut when it returns.
    """

    def __init__(self, on_clear: Callable[[], None]) -> None:
        self._on_clear: Callable[[], None] | None = on_clear
        self._lock = threading.Lock()
        self._expected = 1
        self._copying = 0
        self.is_shut = False

    def expect(self) -> None:
        """Announce one more piece of work. A new guard expects one, which must announce the rest before it finishes."""
        with self._lock:
            self._expected += 1

    def finish(self) -> None:
        self._change(finished=1)

    def shut(self) -> None:
        self._change(shuts=True)

    @contextlib.contextmanager
    def access(self) -> Iterator[None]:
        """Touch the memory only in here."""
        with self._lock:
            if self.is_shut:
                raise StoppedError
            self._copying += 1
        try:
            yield
        finally:
            self._change(copied=1)

    def _change(self, *, finished: int = 0, copied: int = 0, shuts: bool = False) -> None:
        with self._lock:
            self._expected -= finished
            self._copying -= copied
            self.is_shut |= shuts or not self._expected
            if not self.is_shut or self._copying:
                return
            on_clear, self._on_clear = self._on_clear, None
        if on_clear is not None:
            on_clear()
