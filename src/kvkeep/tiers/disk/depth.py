"""Bound the bytes that wait in the disk's queue.

Large transfers that are queued together also end together: the processor idles until then, and the disk afterwards.
With a bound, the next ones start while the last ones are checked and copied.
"""

import contextlib
import threading
from collections.abc import Iterator

_BYTES = 64 << 20
"""More than 25 GB/s move in 2 ms, so even an array of fast disks stays busy."""


class Depth:
    """Limits the queue depth, in bytes, of a disk's reads or of its writes."""

    def __init__(self) -> None:
        self._queued = 0
        self._changed = threading.Condition(threading.Lock())

    @contextlib.contextmanager
    def slot(self, size: int) -> Iterator[None]:
        """Wrap a transfer of `size` bytes. It waits until the queue has room."""
        with self._changed:
            self._changed.wait_for(lambda: self._queued < _BYTES)
            self._add(size)
        try:
            yield
        finally:
            with self._changed:
                self._add(-size)

    def _add(self, size: int) -> None:
        self._queued += size
        if self._queued < _BYTES:
            self._changed.notify()  # Whoever wakes passes it on.
