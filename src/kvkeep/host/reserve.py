"""A bounded stock of memory that is already faulted in. Writing to fresh memory is 2 to 20 times as slow."""

import threading
import weakref
from functools import partial

import numpy as np

from kvkeep.core.extents import Extents
from kvkeep.host.interrupts import uninterrupted
from kvkeep.host.memory import HUGE_PAGE, Bytes, allocate, fault_in
from kvkeep.host.threads import ThreadPool


class Reserve:
    """Lends from one buffer. A loan ends when the last view of it is gone, since views may outlive any caller."""

    def __init__(self, size: int) -> None:
        self._bytes = allocate(size)
        self._extents = Extents(size)
        self._loans: list[tuple[weakref.ref[Bytes], int, int]] = []
        self._lock = threading.Lock()
        self._thread = ThreadPool("reserve", 1)
        self._is_warm = False

    def warm(self, size: int) -> None:
        """Fault in the first `size` bytes in the background, once."""
        if size and not self._is_warm:
            with uninterrupted():
                self._is_warm = self._thread.submit(partial(self._fault_in, size))

    def take(self, size: int) -> Bytes:
        """Bytes with any contents: from the stock if there is room, else fresh."""
        with self._lock:
            loans, self._loans = self._loans, []
            for loan in loans:
                if loan[0]() is None:
                    self._extents.give_back(*loan[1:])
                else:
                    self._loans.append(loan)
            offset = self._extents.take(size)
            if offset is None:
                return allocate(size)
            # Going through a memoryview makes this array the base of all views of it, so it lives as long as they do.
            lent = np.frombuffer(self._bytes[offset : offset + size].data, np.uint8)
            self._loans.append((weakref.ref(lent), offset, size))
            return lent

    def close(self) -> None:
        """The memory goes back to the system with the last loan."""
        with self._lock:
            self._bytes, self._extents, self._loans = allocate(0), Extents(0), []
        self._thread.close()

    def _fault_in(self, size: int) -> None:
        for start in range(0, min(size, len(self._bytes)), HUGE_PAGE):
            fault_in(self._bytes[start : min(start + HUGE_PAGE, size)])
