"""Keep a forked child from inheriting this process's locks.

SQLite notes in its own memory which file locks the process holds. A child gets those notes but not the locks, and would
use a database that others take for closed. So a fork waits for the transactions in progress, and closes all
connections. A `flock` is the reverse: the child shares it, and would keep it after the parent has died.
"""

import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator

_FORK_SECONDS = 2.0
"""How long a fork waits for transactions. One may be stuck in a drive, or behind a frozen process."""

_links: "weakref.WeakSet[Link]" = weakref.WeakSet()
_forking = threading.RLock()
_paused: list["Link"] = []
_inherited: list[tuple[object, sqlite3.Connection]] = []
"""Connections that were in use at a fork, by their file. Closing one would roll the parent's transaction back."""
_descriptors: set[int] = set()


class Link:
    """One SQLite connection, and the lock to hold while using it. Whoever finds it closed opens it again."""

    def __init__(self, *, in_memory: bool = False) -> None:
        self.lock = threading.Lock()
        self.connection: sqlite3.Connection | None = None
        self.inode: object = None
        """Identifies the file that it has open, or had open last. Set it before connecting."""
        self.in_memory = in_memory
        with _forking:
            _links.add(self)

    def drop(self) -> None:
        if self.connection is not None:
            self.connection.close()
        self.connection = None


def is_inherited(inode: object) -> bool:
    """Whether a fork came in the middle of a transaction on this file. This process can never use that file."""
    return any(inode == inherited for inherited, _ in _inherited)


@contextlib.contextmanager
def close_in_children(fd: int) -> Iterator[int]:
    """Own a descriptor: close it at the end, and in any child that is forked meanwhile."""
    _descriptors.add(fd)
    try:
        yield fd
    finally:
        if fd in _descriptors:
            _descriptors.discard(fd)
            os.close(fd)


def _pause() -> None:
    _forking.acquire()
    deadline = time.monotonic() + _FORK_SECONDS
    for link in list(_links):
        if link.lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _paused.append(link)
            if not link.in_memory:
                link.drop()


def _resume() -> None:
    while _paused:
        _paused.pop().lock.release()
    _forking.release()


def _start_child() -> None:
    global _forking
    busy = [link for link in _links if link not in _paused and not link.in_memory]
    _inherited.extend((link.inode, link.connection) for link in busy if link.connection is not None)
    _links.clear()
    _paused.clear()
    _forking = threading.RLock()
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_start_child)
