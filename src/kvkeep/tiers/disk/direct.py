"""Whole-file reads and writes that bypass the page cache where the file system allows it."""

import contextlib
import errno
import fcntl
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from kvkeep.host.memory import Bytes

_DIRECT: int = getattr(os, "O_DIRECT", 0)
_QUEUE_BYTES = 64 << 20
"""The queue depth. It lasts over 2 ms at 25 GB/s, so even an array of fast disks stays busy."""


def bypass_cache(fd: int) -> bool:
    """Ask for direct I/O, and return whether the file system agreed."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, _DIRECT)
    except OSError:
        return False
    return bool(_DIRECT)


def read_into(fd: int, buffer: Bytes) -> int:
    """Fill `buffer` from the start of a file, and return how many bytes there were."""
    return _transfer(fd, os.preadv, buffer, 0)


def write_all(fd: int, buffers: Sequence[Bytes]) -> None:
    """Write the buffers from the start of a file, or raise an OSError.

    Each gets a call of its own, the last one first. On ext4, a small header that goes first slows a write by a quarter.
    """
    offset = sum(map(len, buffers))
    for buffer in reversed(buffers):
        offset -= len(buffer)
        if _transfer(fd, os.pwritev, buffer, offset) < len(buffer):
            raise OSError(errno.EIO, "the file system accepted no more bytes")


def _transfer(fd: int, call: Callable[[int, list[memoryview], int], int], buffer: Bytes, offset: int) -> int:
    direct, done = bypass_cache(fd), 0
    while done < len(buffer):
        try:
            moved = call(fd, [buffer.data[done:]], offset + done)
        except OSError as error:
            if error.errno != errno.EINVAL or not direct:
                raise
            # Some file systems take the flag and refuse the call; a short transfer also breaks the alignment.
            direct = False
            fcntl.fcntl(fd, fcntl.F_SETFL, 0)
            continue
        if not moved:
            break
        done += moved
    return done


class Depth:
    """Limits the queue depth, in bytes, of a disk's reads or of its writes.

    Large transfers that are queued together also end together: the processor idles until then, and the disk afterwards.
    With a bound, the next ones start while the last ones are checked and copied.
    """

    def __init__(self) -> None:
        self._queued = 0
        self._changed = threading.Condition(threading.Lock())

    @contextlib.contextmanager
    def slot(self, size: int) -> Iterator[None]:
        """Wrap a transfer of `size` bytes. It waits until the queue has room."""
        with self._changed:
            self._changed.wait_for(lambda: self._queued < _QUEUE_BYTES)
            self._add(size)
        try:
            yield
        finally:
            with self._changed:
                self._add(-size)

    def _add(self, size: int) -> None:
        self._queued += size
        if self._queued < _QUEUE_BYTES:
            self._changed.notify()  # Whoever wakes passes it on.
