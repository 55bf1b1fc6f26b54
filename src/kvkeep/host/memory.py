"""Large host buffers: on huge pages, committed as they are used, and pinned in pieces for DMA."""

import contextlib
import ctypes
import logging
import mmap
import os
import threading
import time
from functools import partial
from typing import Protocol

import numpy as np
import numpy.typing as npt

from kvkeep.core.extents import ALIGN, aligned
from kvkeep.host.interrupts import uninterrupted
from kvkeep.host.limits import memlock_limit
from kvkeep.host.sizes import format_size
from kvkeep.host.threads import ThreadPool

log = logging.getLogger("kvkeep")

Bytes = npt.NDArray[np.uint8]

HUGE_PAGE = 2 << 20
PIECE = 32 << 20
"""Memory is faulted in and pinned this much at a time."""

_PAUSE = 63
"""The driver may hold other threads' launches back while it pins. So while requests are being served, each call is
followed by a pause this many times as long."""
_SERVING_SECONDS = 1.0
"""Requests count as being served for this long after a copy."""

_NORESERVE = 0x4000
_POPULATE_WRITE = 23
"""Linux's MAP_NORESERVE and MADV_POPULATE_WRITE, which the mmap module lacks."""
_libc = ctypes.CDLL(None)

_registered: set["HostMemory"] = set()
"""Keeps pinned buffers mapped until they are unpinned. DMA to a reused address would still reach the old pages."""


class Pinner(Protocol):
    """Registers host memory with a device's DMA engine. It may also name the device's `nearest_cpus()`."""

    def pin(self, address: int, size: int) -> None:
        """Raises OSError if the system refuses."""

    def unpin(self, address: int, size: int) -> None: ...


def allocate(size: int) -> Bytes:
    """Zeroed, page-aligned bytes that cost no memory until they are written.

    A first write to huge pages is about five times as fast as one to small pages.
    """
    boundary = HUGE_PAGE if size >= HUGE_PAGE else ALIGN
    mapping = mmap.mmap(-1, size + boundary, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NORESERVE)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % boundary
    if boundary == HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):  # Not every kernel has huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return whole[start : start + size]


def fault_in(memory: Bytes) -> None:
    """Commit page-aligned memory without changing it or holding the GIL. Before Linux 5.14 this does nothing."""
    _libc.madvise(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory)), _POPULATE_WRITE)


def memlock_advice(pinner: Pinner, pinned: int, size: int) -> str:
    """What to do if RLIMIT_MEMLOCK is why `size` bytes were refused after `pinned` were not, and else nothing."""
    if (limit := memlock_limit()) is None or not pinned <= limit < pinned + size:
        return ""
    if not pinned and limit >= mmap.PAGESIZE:
        page = allocate(mmap.PAGESIZE)
        try:
            pinner.pin(page.ctypes.data, len(page))
        except (OSError, RuntimeError):
            return ""  # It refuses even what the limit allows.
        pinner.unpin(page.ctypes.data, len(page))
    return (
        f"RLIMIT_MEMLOCK is {format_size(limit)}. Run `ulimit -l unlimited`; in Docker, pass --ulimit memlock=-1; "
        "in systemd, set LimitMEMLOCK=infinity; on Kubernetes, add the capability IPC_LOCK."
    )


class Pinning:
    """Pins ranges in calls as large as the system allows. A store's buffers share one, so that it warns once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._call_size = PIECE
        self._pinned = 0
        self.last_copy = float("-inf")

    @property
    def is_refused(self) -> bool:
        return self._call_size < HUGE_PAGE

    def pin(self, pinner: Pinner, address: int, size: int) -> list[tuple[int, int]]:
        """Pin as much of a range as possible, and return the registrations. Refused calls are retried at half size."""
        done: list[tuple[int, int]] = []
        end = address + size
        with self._lock:
            while address < end and not self.is_refused:
                size = min(self._call_size, end - address)
                try:
                    pinner.pin(address, size)
                except OSError as error:
                    self._call_size //= 2
                    if self.is_refused:
                        self._warn(error, memlock_advice(pinner, self._pinned, size))
                else:
                    done.append((address, size))
                    self._pinned += size
                    address += size
        return done

    def pause_after(self, seconds: float) -> float:
        """How long to leave the driver alone after a call that took this long."""
        return min(seconds * _PAUSE, max(self.last_copy + _SERVING_SECONDS - time.monotonic(), 0))

    def _warn(self, error: OSError, advice: str) -> None:
        log.warning(
            "Pinned %s of host memory, and the system refused more (%s). The rest is pageable: copies are slower.%s",
            format_size(self._pinned),
            error,
            advice and f" {advice}",
        )


class HostMemory:
    """One buffer of `size` bytes, made ready from its start as far as it is used.

    A thread of its own pins it, so no copy waits for that. Until then, copies take the memory as pageable.
    """

    def __init__(self, size: int | Bytes, pinning: Pinning) -> None:
        """In place of a size, it takes memory that is mapped already."""
        self._bytes = allocate(aligned(size)) if isinstance(size, int) else size
        self._pinning = pinning
        self._lock = threading.Lock()
        self._faulted = self._wanted = 0
        self._pins: list[tuple[Pinner, int, int]] = []
        self._thread = ThreadPool("pin", 1)
        self._closing = threading.Event()

    def view(self, offset: int, size: int, pinner: Pinner | None) -> Bytes:
        """A range to copy to or from. It is pinned soon, if it is not yet."""
        if pinner is not None:
            self._pinning.last_copy = time.monotonic()
            if offset + size > self._wanted:
                self.reserve(offset + size, pinner)
        return self._bytes[offset : offset + size]

    def reserve(self, end: int, pinner: Pinner | None) -> None:
        """Start pinning the memory up to `end`. With no pinner, fault it in, so that the next copies need not."""
        if pinner is None:
            fault_in(self._bytes[self._faulted : end])
            self._faulted = max(self._faulted, end - end % ALIGN)
            return
        with self._lock:
            if (stop := min(aligned(end, PIECE), len(self._bytes))) > self._wanted:
                self._thread.submit(partial(self._pin, pinner, self._wanted, stop))
                self._wanted = stop

    def settle(self) -> None:
        """Wait until the pinning that has been asked for has ended."""
        reached = threading.Event()
        with uninterrupted():  # A thread whose start was interrupted would outlive `close`.
            is_queued = self._thread.submit(reached.set)
        if is_queued:
            reached.wait()

    def close(self) -> None:
        """Unpin. The memory goes back to the system with the last view of it."""
        self._closing.set()
        self._thread.close()
        for pinner, address, size in self._pins:
            pinner.unpin(address, size)
        self._pins.clear()
        _registered.discard(self)
        self._bytes = np.empty(0, np.uint8)

    def _pin(self, pinner: Pinner, first: int, stop: int) -> None:
        _move_near(pinner)
        for offset in range(first, stop, PIECE):
            if self._closing.is_set() or self._pinning.is_refused:
                return
            piece = self._bytes[offset : offset + PIECE]
            fault_in(piece)  # If the driver had to do that, no thread could launch a kernel meanwhile.
            start = time.monotonic()
            if done := self._pinning.pin(pinner, piece.ctypes.data, len(piece)):
                self._pins += [(pinner, address, size) for address, size in done]
                _registered.add(self)
            self._closing.wait(self._pinning.pause_after(time.monotonic() - start))


def _move_near(pinner: Pinner) -> None:
    """Keep this thread on the device's NUMA node, since Linux puts a page on the node that touches it first."""
    if hasattr(pinner, "nearest_cpus") and (cpus := pinner.nearest_cpus() & os.sched_getaffinity(0)):
        os.sched_setaffinity(0, cpus)
