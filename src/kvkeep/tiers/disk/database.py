"""Connections to a folder's SQLite index, which any process may delete, find damaged or create anew at any time."""

import contextlib
import logging
import os
import sqlite3
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvkeep.tiers.disk.folder import Folder, create_private, remove
from kvkeep.tiers.disk.index import SCHEMA, Index

log = logging.getLogger("kvkeep")

_PAGE = 4096
_CACHE_PAGES = 8192
"""The limit of each connection's cache, which holds the pointers of about 100,000 chunks."""
_DAMAGE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT}
_BAD_VALUES = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, MemoryError)
"""SQLite has no checksums, so damage can also come back as a value of any type and size."""


@dataclass
class _Link:
    """One connection, its lock, and the inode of the file that it has open."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    connection: sqlite3.Connection | None = None
    inode: int | None = None

    def drop(self) -> None:
        if self.connection is not None:
            self.connection.close()
        self.connection = self.inode = None


class Database:
    """Opens transactions on the index. Reads have a connection of their own, so a lookup never waits for a write."""

    def __init__(self, folder: Folder, cap: int, timeout: float) -> None:
        self._folder = folder
        self._timeout = timeout
        self._journal_pages = min(max(cap >> 18, 16), 1000)
        self._reader, self._writer = _Link(), _Link()
        self._closed = False
        self.in_step = False
        """Cleared whenever the index may not match the files. Whoever compares them sets it."""

    def reading(self) -> contextlib.AbstractContextManager[Index]:
        """A read-only transaction."""
        return self._transaction(self._reader, "BEGIN")

    def writing(self) -> contextlib.AbstractContextManager[Index]:
        """A transaction that excludes all other writers, in all processes."""
        return self._transaction(self._writer, "BEGIN IMMEDIATE")

    def overhead(self, index: Index) -> int:
        """The room that the folder needs besides its records: the index, its journal at full size, and directories."""
        journal = max(_size(f"{self._folder.index}-wal"), 3 * self._journal_pages * _PAGE)
        return index.page_count() * _PAGE + journal + _size(self._folder.records) + 16 * _PAGE

    def shrink(self) -> None:
        """Give the space of deleted rows and of the journal back."""
        with self._connected(self._writer) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def close(self) -> None:
        self._closed = True
        for link in (self._reader, self._writer):
            if link.lock.acquire(timeout=self._timeout):  # A thread that is stuck in the disk keeps its connection.
                link.drop()
                link.lock.release()

    @contextlib.contextmanager
    def _transaction(self, link: _Link, begin: str) -> Iterator[Index]:
        with self._connected(link) as connection, connection:
            connection.execute(begin)
            yield Index(connection)

    @contextlib.contextmanager
    def _connected(self, link: _Link) -> Iterator[sqlite3.Connection]:
        if not link.lock.acquire(timeout=self._timeout):
            raise TimeoutError("the index is busy")
        try:
            if self._closed:
                raise OSError("the disk tier is closed")
            if link.connection is None or link.inode != self._inode():
                self._connect(link)
            assert link.connection is not None
            yield link.connection
        except (sqlite3.Error, *_BAD_VALUES) as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
            if code & 0xFF in _DAMAGE or code == sqlite3.SQLITE_READONLY:  # One byte of its header can say that.
                self._discard(link, error)
            raise OSError(f"{self._folder.index}: {error}") from error
        finally:
            link.lock.release()

    def _connect(self, link: _Link) -> None:
        if link.connection is not None:  # Whoever has replaced the index may not live to fill it.
            self.in_step = False
        link.drop()
        self._folder.create()
        with self._folder.locked(self._timeout):
            if self._inode() is None:
                self._remove_files()
                os.close(create_private(self._folder.index))  # SQLite gives its other files the same mode.
                self.in_step = False
            link.inode = self._inode()
            connection = sqlite3.connect(
                self._folder.index, timeout=self._timeout, isolation_level=None, check_same_thread=False
            )
            try:
                if not connection.execute("PRAGMA user_version").fetchone()[0]:
                    self.in_step = False
                    connection.executescript(
                        f"PRAGMA synchronous = OFF; PRAGMA page_size = {_PAGE}; PRAGMA auto_vacuum = FULL;"
                        f"PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {SCHEMA} PRAGMA user_version = 1; COMMIT;"
                    )
                # No syncs: a killed process loses nothing, and after a power cut the files restore the index.
                connection.executescript(
                    f"PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = {self._journal_pages};"
                    f"PRAGMA journal_size_limit = {2 * self._journal_pages * _PAGE};"
                    f"PRAGMA cache_size = {_CACHE_PAGES};"
                )
            except BaseException:
                connection.close()
                raise
            link.connection = connection

    def _discard(self, link: _Link, error: Exception) -> None:
        with self._folder.locked(self._timeout):
            if link.inode == self._inode():  # Otherwise another process has replaced it already.
                self._remove_files()
                log.warning("The index in %s is damaged (%s). It will be rebuilt.", self._folder.root, error)
        link.drop()
        self.in_step = False

    def _remove_files(self) -> None:
        for path in self._folder.index_files():
            remove(path)

    def _inode(self) -> int | None:
        try:
            return self._folder.index.stat().st_ino
        except FileNotFoundError:
            return None


def _size(path: str | os.PathLike[str]) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0
