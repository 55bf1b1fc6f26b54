"""Host memory that records pass through. It is apart from the RAM tier, so a full RAM tier blocks nothing."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator

from kvkeep.core.extents import Extents, aligned
from kvkeep.host.memory import Bytes, HostMemory, Pinner, Pinning, allocate
from kvkeep.tiers.base import StrayTransferError

_SIZE = 128 << 20
"""Enough for a disk's readers to hold a record of 8 MiB each. Only as much as they have held at once is resident."""


class Staging:
    """One buffer, lent in parts to the threads of one direction of one tier.

    They are served in turn. Records are dealt out to drives in their order, so any other would leave some drives idle.
    """

    def __init__(self, pinning: Pinning) -> None:
        self._pinning = pinning
        self._memory = HostMemory(_SIZE, pinning)
        self._extents = Extents(_SIZE)
        self._freed = threading.Condition()
        self._line: deque[object] = deque()

    @contextlib.contextmanager
    def borrow(self, size: int, pinner: Pinner | None, deadline: float) -> Iterator[Bytes]:
        """`size` bytes, rounded up to the alignment. A record larger than the whole buffer goes alone."""
        size = aligned(size)
        share = min(size, _SIZE)
        with self._freed:
            offset = self._take_in_turn(share, deadline)
            memory, extents = self._memory, self._extents
        try:
            yield memory.view(offset, size, pinner) if size == share else allocate(size)
        except StrayTransferError:  # This memory is never used again.
            with self._freed:
                if memory is self._memory and size == share:
                    self._memory, self._extents = HostMemory(_SIZE, self._pinning), Extents(_SIZE)
            raise
        finally:
            with self._freed:
                extents.give_back(offset, share)
                self._freed.notify_all()

    def pin(self, pinner: Pinner) -> None:
        self._memory.reserve(_SIZE, pinner)

    def close(self) -> None:
        self._memory.close()

    def _take_in_turn(self, size: int, deadline: float) -> int:
        self._line.append(turn := object())
        try:
            while self._line[0] is not turn or (offset := self._extents.take(size)) is None:
                if not self._freed.wait(deadline - time.monotonic()):
                    raise TimeoutError("no staging memory became free")
            return offset
        finally:
            self._line.remove(turn)
            self._freed.notify_all()
