"""Connections to a folder's SQLite index, which any process may delete, find damaged or create anew at any time."""

import contextlib
import errno
import functools
import logging
import os
import sqlite3
from collections.abc import Iterator

from kvkeep.host.filesystems import is_full
from kvkeep.tiers.disk import labels
from kvkeep.tiers.disk.folder import Folder, create_private, remove
from kvkeep.tiers.disk.forks import Link, is_inherited
from kvkeep.tiers.disk.index import SCHEMA, Index

log = logging.getLogger("kvkeep")

_PAGE = 4096
_CACHE_PAGES = 8192
"""The limit of each connection's cache, which holds the pointers of about 100,000 chunks."""
_VERSION = 2
"""Version 1 has no labels. A kvkeep that made it takes any number but 0. A later version may only add tables,
indexes and triggers, since a changed one counts as damage."""
_DAMAGE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT}
_BAD_VALUES = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, MemoryError)
"""SQLite has no checksums, so damage can also come back as a value of any type and size."""


class Database:
    """Opens transactions on the index. Reads have a connection of their own, so a lookup never waits for a write."""

    is_shared = True
    """Whether other processes use it too."""

    def __init__(self, folder: Folder, cap: int, timeout: float) -> None:
        self._folder = folder
        self._timeout = timeout
        self._journal_pages = _journal_pages(cap)
        self._reader, self._writer = Link(), Link()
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

    def resize(self, cap: int) -> None:
        """Suit the journal to another cap."""
        old, self._journal_pages = self._journal_pages, _journal_pages(cap)
        if self._journal_pages != old:
            with self._connected(self._writer) as connection:
                self._tune(connection)
        if self._journal_pages < old:
            self.shrink()

    def shrink(self) -> None:
        """Give the space of deleted rows and of the journal back."""
        with self._connected(self._writer) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def drop_if_overwritten(self) -> bool:
        """Delete the index if another folder's has been copied over it. Returns whether that was so."""
        if not self.is_shared:
            return False
        with self._folder.locked(self._timeout):
            if is_overwritten := self._is_overwritten():
                self._remove_files()
        return is_overwritten

    def close(self) -> None:
        self._closed = True
        for link in (self._reader, self._writer):
            if link.lock.acquire(timeout=self._timeout):  # A thread that is stuck in the disk keeps its connection.
                link.drop()
                link.lock.release()

    @contextlib.contextmanager
    def _transaction(self, link: Link, begin: str) -> Iterator[Index]:
        with self._connected(link) as connection, connection:
            connection.execute(begin)
            yield Index(connection)

    @contextlib.contextmanager
    def _connected(self, link: Link) -> Iterator[sqlite3.Connection]:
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
            elif code & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
                number = errno.ENOSPC if code == sqlite3.SQLITE_FULL or is_full(self._folder.root) else errno.EIO
                raise OSError(number, f"{self._folder.index}: {error}") from error
            raise OSError(f"{self._folder.index}: {error}") from error
        finally:
            link.lock.release()

    def _connect(self, link: Link) -> None:
        link.drop()
        self._folder.create()
        with self._folder.locked(self._timeout):
            if (inode := self._inode()) is None or is_inherited(inode) or self._is_overwritten():
                self._remove_files()
                os.close(create_private(self._folder.index))  # SQLite gives its other files the same mode.
                self.in_step = False
            if link.inode not in (None, inode):  # Whoever has replaced the index may not live to fill it.
                self.in_step = False
            link.inode = self._inode()
            link.connection = _open(self._folder.index_uri(), self._timeout)
            try:
                self._tune(link.connection)
                self._create_tables(link.connection)
                if link.connection.execute("PRAGMA application_id").fetchone()[0] != (mark := self._mark()):
                    link.connection.executescript(f"PRAGMA application_id = {mark}; PRAGMA wal_checkpoint(FULL)")
            except BaseException:
                link.drop()
                raise

    def _tune(self, connection: sqlite3.Connection) -> None:
        # No syncs: a killed process loses nothing, and after a power cut the files restore the index.
        connection.executescript(
            f"PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = {self._journal_pages};"
            f"PRAGMA journal_size_limit = {2 * self._journal_pages * _PAGE}; PRAGMA cache_size = {_CACHE_PAGES};"
        )

    def _create_tables(self, connection: sqlite3.Connection) -> None:
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if not version:
            self.in_step = False
            connection.executescript(
                f"PRAGMA page_size = {_PAGE}; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL"
            )
        if version < _VERSION:
            tables = labels.SCHEMA if version else SCHEMA
            connection.executescript(f"BEGIN IMMEDIATE; {tables} PRAGMA user_version = {_VERSION}; COMMIT;")
        if not _sound_definitions() <= _definitions(connection):  # A flipped bit can leave valid SQL.
            raise sqlite3.DatabaseError("its schema has changed")

    def _discard(self, link: Link, error: Exception) -> None:
        with self._folder.locked(self._timeout):
            if link.inode == self._inode():  # Otherwise another process has replaced it already.
                self._remove_files()
                log.warning("The index in %s is damaged (%s). It will be rebuilt.", self._folder.root, error)
        link.drop()
        self.in_step = False

    def _mark(self) -> int:
        """The number that the index's file carries. It follows from the inode, so a fresh copy's is wrong."""
        return (self._folder.index_inode() or (0, 0))[1] % (2**31 - 1) + 1

    def _is_overwritten(self) -> bool:
        """Whether the file is a copy, beside a journal that may be another's. SQLite would mix the two unawares."""
        with contextlib.suppress(sqlite3.Error, UnicodeDecodeError):
            if _size(f"{self._folder.index}-shm"):
                with contextlib.closing(_open(self._folder.index_uri(immutable=True), self._timeout)) as file:
                    return file.execute("PRAGMA application_id").fetchone()[0] not in (0, self._mark())
        return False

    def _remove_files(self) -> None:
        for path in self._folder.index_files():
            remove(path)

    def _inode(self) -> object:
        return self._folder.index_inode()


class StandIn(Database):
    """A private index in memory, for as long as the folder's own cannot be opened: even a reader needs some room.

    It starts as a copy of that one's file, which lacks what is still in the journal. The records supply the rest.
    """

    is_shared = False

    def __init__(self, folder: Folder, cap: int, timeout: float) -> None:
        super().__init__(folder, cap, timeout)
        self._reader = self._writer = Link(in_memory=True)
        self._trusts_file = True

    def _connect(self, link: Link) -> None:
        link.connection = _open("file::memory:", self._timeout)
        if self._trusts_file:
            with (
                contextlib.suppress(sqlite3.Error),
                contextlib.closing(_open(self._folder.index_uri(immutable=True), self._timeout)) as file,
            ):
                file.backup(link.connection)
        self._create_tables(link.connection)

    def _discard(self, link: Link, error: Exception) -> None:
        link.drop()
        self._trusts_file = self.in_step = False

    def _inode(self) -> object:
        return None


def _open(uri: str, timeout: float) -> sqlite3.Connection:
    return sqlite3.connect(uri, uri=True, timeout=timeout, isolation_level=None, check_same_thread=False)


def _definitions(connection: sqlite3.Connection) -> set[str]:
    """The SQL of each table, index and trigger, however it is spaced."""
    return {" ".join(sql.split()) for (sql,) in connection.execute("SELECT sql FROM sqlite_master").fetchall() if sql}


@functools.cache
def _sound_definitions() -> set[str]:
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(SCHEMA)
        return _definitions(connection)


def _journal_pages(cap: int) -> int:
    return min(max(cap >> 18, 16), 1000)


def _size(path: str | os.PathLike[str]) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0
