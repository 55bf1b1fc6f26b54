"""Faults between a worker's store and the kernel. Each counts only when a call of the product's has set it off."""

import contextlib
import ctypes
import errno
import os
import resource
import signal
import threading
from collections import defaultdict
from functools import partial

CALLS = {
    "full disk": ("pwritev", "pwritev", "create", "rename"),
    "I/O error": ("pwritev", "preadv", "preadv", "create", "open", "rename", "unlink"),
    "short transfer": ("pwritev", "preadv"),
    "lost write": ("pwritev",),
    "stalled write": ("pwritev", "pwritev", "rename"),
    "stalled read": ("preadv", "open"),
}

_CAPABILITY_VERSION = 0x20080522
_DAC_OVERRIDE = 1 << 1


class SystemCalls:
    """Stands in for the functions of `os` that the disk tier uses, on every thread but the worker's own."""

    def __init__(self, tally, random):
        self.opened = set()
        """The paths that the store has tried to read since the last `disarm`."""
        self._tally, self._random = tally, random
        self._armed = defaultdict(list)
        self._unstall = threading.Event()
        self._too_large = False
        for name in ("pwritev", "preadv", "open", "rename", "unlink"):
            setattr(os, name, partial(self._call, name, getattr(os, name)))
        signal.signal(signal.SIGXFSZ, lambda *_: setattr(self, "_too_large", True))

    def arm(self, kind):
        """One of the next calls meets this fault."""
        self._armed[self._random.choice(CALLS[kind])].append((kind, self._random.random(), self._unstall))

    def disarm(self):
        """A stall lasts until here, so an operation that waits for it never returns."""
        self._armed.clear()
        self.opened.clear()
        self._unstall.set()
        self._unstall = threading.Event()

    @contextlib.contextmanager
    def size_limit(self):
        """The kernel refuses to let files grow. Unlike the other faults, this one reaches SQLite too."""
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        self._too_large = False
        resource.setrlimit(resource.RLIMIT_FSIZE, (self._random.choice([0, 4096, 6000, 40_000]), before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        if self._too_large:
            self._tally.fault("file size limit", True)

    def _call(self, name, real, *arguments, **options):
        if threading.current_thread() is threading.main_thread():
            return real(*arguments, **options)
        if name == "open" and arguments[1] & os.O_CREAT:
            name = "create"
        armed = None
        with contextlib.suppress(IndexError):
            armed = self._armed[name].pop()
        if armed:
            return self._misbehave(*armed, name, real, arguments)
        if name == "open":
            self.opened.add(arguments[0])
        try:
            return real(*arguments, **options)
        except PermissionError:
            self._tally.add("denials")
            raise

    def _misbehave(self, kind, share, unstall, name, real, arguments):
        self._tally.fault(kind, True)
        if kind.startswith("stalled"):
            unstall.wait()
            return real(*arguments)
        if name in ("pwritev", "preadv"):
            fd, buffers, offset = arguments
            size = sum(map(len, buffers))
            moved = real(fd, _first(buffers, int(share * size) // 4096 * 4096), offset)
            if kind == "short transfer":  # Any count, also one that breaks the alignment of direct I/O.
                return moved - int(share * 1e6) % 2 * min(moved, 1234)
            if kind == "lost write":
                os.ftruncate(fd, offset + size)
                return size
        code = errno.ENOSPC if kind == "full disk" else errno.EIO
        raise OSError(code, os.strerror(code))


def _first(buffers, size):
    parts = []
    for buffer in buffers:
        parts.append(buffer[:size])
        size -= len(parts[-1])
    return parts


def obey_file_modes():
    """Make a read-only folder hold for root too, on this thread and those that it starts. Other users lose nothing."""
    libc = ctypes.CDLL(None, use_errno=True)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    sets[0] &= ~_DAC_OVERRIDE
    if libc.capset(header, sets):
        raise OSError(ctypes.get_errno(), "cannot give up CAP_DAC_OVERRIDE")
