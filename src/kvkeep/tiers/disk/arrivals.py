"""Hear of the records that other programs put into a folder, through inotify. Listing it would take far too long."""

import contextlib
import ctypes
import logging
import os
import struct
import threading
from collections.abc import Iterator
from functools import partial

from kvkeep.tiers.disk.folder import Folder, record_name

log = logging.getLogger("kvkeep")

_libc = ctypes.CDLL(None, use_errno=True)
_EVENT = struct.Struct("iIII")
_CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE = 0x8, 0x40, 0x80, 0x100
_MOVE_SELF, _OVERFLOW, _IGNORED = 0x800, 0x4000, 0x8000


class Arrivals:
    """It has no thread: the kernel queues the events until `poll` reads them.

    A kvkeep renames its records in from the folder of partial files, which tells them from all others.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._fd: int | None = None
        self._is_watching = self._is_closed = False
        self._own_move = 0
        self._created: set[bytes] = set()
        """The files that may still be being written."""
        self._news: set[bytes] | None = set()

    def watch(self) -> None:
        """Start, or follow the folder if it has been replaced. Call this before listing it."""
        with self._lock:
            if self._fd is None and not self._is_closed:
                if (fd := _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
                    message = "Records that are copied into %s will be found only at a start (inotify: %s)."
                    log.info(message, self._folder.root, os.strerror(ctypes.get_errno()))
                    return
                self._fd = fd
            self._add_watches()

    def poll(self) -> bool:
        """Read the queued events. Returns whether records have come, or the index may have been copied over."""
        with self._lock:
            if self._fd is None:
                return False
            is_news = False
            for mask, cookie, entry in _events(self._fd):
                is_news |= self._note(mask, cookie, entry)
            if not self._is_watching and self._add_watches():
                self._news, is_news = None, True
            return is_news

    def take(self) -> set[bytes] | None:
        """The records that have come, in whole or in part, since the last call. None if events were lost."""
        with self._lock:
            news, self._news = self._news, set()
        return news

    def close(self) -> None:
        self._is_closed = True
        if self._lock.acquire(timeout=1):  # A thread may be stuck in the drive.
            if self._fd is not None:
                os.close(self._fd)
            self._fd = None
            self._lock.release()

    def _add_watches(self) -> bool:
        if self._fd is not None:
            add = partial(_libc.inotify_add_watch, self._fd)
            add(bytes(self._folder.root), _CLOSE_WRITE | _MOVED_TO)
            add(bytes(self._folder.incoming), _MOVED_FROM)
            self._is_watching = add(bytes(self._folder.records), _CREATE | _CLOSE_WRITE | _MOVED_TO | _MOVE_SELF) >= 0
        return self._is_watching

    def _note(self, mask: int, cookie: int, entry: bytes) -> bool:
        if mask & _MOVED_FROM:
            self._own_move = cookie
        elif mask & (_MOVE_SELF | _OVERFLOW | _IGNORED):
            self._is_watching = False
            self._created.clear()
        elif entry == os.fsencode(self._folder.index.name):
            return True
        elif mask & _CREATE or entry in self._created or (mask & _MOVED_TO and cookie != self._own_move):
            if (name := record_name(os.fsdecode(entry))) is None:
                return False
            (self._created.add if mask & _CREATE else self._created.discard)(entry)
            if self._news is not None:
                self._news.add(name)
            return True
        return False


def _events(fd: int) -> Iterator[tuple[int, int, bytes]]:
    """The mask, the cookie that pairs the halves of a rename, and the file's name."""
    with contextlib.suppress(BlockingIOError):
        while data := os.read(fd, 1 << 16):
            at = 0
            while at < len(data):
                _, mask, cookie, length = _EVENT.unpack_from(data, at)
                at += _EVENT.size + length
                yield mask, cookie, data[at - length : at].rstrip(b"\0")
