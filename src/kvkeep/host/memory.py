"""Large host buffers: on huge pages, committed as they are used, and pinned in pieces for DMA."""

import contextlib
import ctypes
import logging
import mmap
import resource
import threading
from typing import Protocol

import numpy as np
import numpy.typing as npt

from kvkeep.core.extents import ALIGN, aligned
from kvkeep.host.sizes import format_size

log = logging.getLogger("kvkeep")

Bytes = npt.NDArray[np.uint8]

HUGE_PAGE = 2 << 20
PIECE = 32 << 20
"""Memory is faulted in and pinned this much at a time."""

_NORESERVE = 0x4000
_POPULATE_WRITE = 23
"""Linux's MAP_NORESERVE and MADV_POPULATE_WRITE, which the mmap module lacks."""
_libc = ctypes.CDLL(None)

_registered: set["HostMemory"] = set()
"""Pinned buffers stay mapped until they are unpinned. DMA to a reused address would still reach the old pages."""


class Pinner(Protocol):
    """Registers host memory with a device's DMA engine."""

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


class Pinning:
    """What the system has allowed so far, shared by all of a store's buffers so that it warns once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._call_size = PIECE
        self._pinned = 0

    def pin(self, pinner: Pinner, address: int, size: int) -> list[tuple[int, int]]:
        """Pin as much of a range as possible, and return the registrations. Refused calls are retried at half size."""
        done: list[tuple[int, int]] = []
        end = address + size
        with self._lock:
            while address < end and self._call_size >= HUGE_PAGE:
                size = min(self._call_size, end - address)
                try:
                    pinner.pin(address, size)
                except OSError as error:
                    self._call_size //= 2
                    if self._call_size < HUGE_PAGE:
                        self._warn(error)
                else:
                    done.append((address, size))
                    self._pinned += size
                    address += size
        return done

    def _warn(self, error: OSError) -> None:
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        hint = "" if limit == resource.RLIM_INFINITY else f" RLIMIT_MEMLOCK is {format_size(limit)}; see `ulimit -l`."
        log.warning(
            "Pinned %s of host memory, and the system refused more (%s). The rest is pageable: copies are slower.%s",
            format_size(self._pinned),
            error,
            hint,
        )


class HostMemory:
    """One buffer of `size` bytes, made ready from its start as far as it is used."""

    def __init__(self, size: int, pinning: Pinning) -> None:
        self._bytes = allocate(aligned(size))
        self._pinning = pinning
        self._lock = threading.Lock()
        self._reserved = self._offered = 0
        self._pins: list[tuple[Pinner, int, int]] = []

    def view(self, offset: int, size: int, pinner: Pinner | None) -> Bytes:
        """A range to copy to or from. Whether it is pinned is settled first, since that must not change in mid-DMA."""
        if pinner is not None and offset + size > self._offered:
            self._pin(offset + size, pinner)
        return self._bytes[offset : offset + size]

    def reserve(self, end: int, pinner: Pinner | None) -> None:
        """Fault in and pin the memory up to `end`, so that the next copies need not."""
        fault_in(self._bytes[self._reserved : end])
        self._reserved = max(self._reserved, end - end % ALIGN)
        if pinner is not None:
            self._pin(end, pinner)

    def close(self) -> None:
        """Unpin. The memory goes back to the system with the last view of it."""
        with self._lock:
            for pinner, address, size in self._pins:
                pinner.unpin(address, size)
            self._pins.clear()
            _registered.discard(self)
            self._bytes = np.empty(0, np.uint8)

    def _pin(self, end: int, pinner: Pinner) -> None:
        with self._lock:
            end = min(aligned(end, PIECE), len(self._bytes))
            if end > self._offered:
                fault_in(self._bytes[self._offered : end])  # While the driver does that, no thread can launch a kernel.
                done = self._pinning.pin(pinner, self._bytes.ctypes.data + self._offered, end - self._offered)
                self._pins += [(pinner, address, size) for address, size in done]
                self._offered = end
                if done:
                    _registered.add(self)
