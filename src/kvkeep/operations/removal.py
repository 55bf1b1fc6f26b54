"""Take records, or a damaged index, out of a folder that engines may be using."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence

from kvkeep.host.filesystems import is_full
from kvkeep.operations.scanning import Progress
from kvkeep.tiers.disk.folder import Folder, remove

_BATCH = 256
"""Rows deleted in one transaction, so that engines get their turn."""
_LOCK_SECONDS = 2.0


def remove_files(folder: Folder, names: Sequence[bytes], progress: Progress | None = None) -> list[int]:
    """Delete these records' files, and return the size of each one that was deleted."""
    sizes = []
    for done, name in enumerate(names, 1):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            size = os.lstat(folder.record(name)).st_size
            os.unlink(folder.record(name))
            sizes.append(size)
        if progress is not None:
            progress(done, len(names))
    return sizes


def remove_from_index(folder: Folder, names: Sequence[bytes]) -> None:
    """Give the room of removed records back at once. If the index is out of reach, engines find out by themselves."""
    if not names or not folder.index.exists():
        return
    from kvkeep.tiers.disk.database import Database  # It brings numpy, which would slow every command's start.

    database = Database(folder, folder.read_cap() or 0, _LOCK_SECONDS)
    with contextlib.closing(database), contextlib.suppress(OSError):
        for start in range(0, len(names), _BATCH):
            with database.writing() as index:
                for name in names[start : start + _BATCH]:
                    if not os.path.lexists(folder.record(name)):  # An engine may have saved it again.
                        index.remove(name)


@contextlib.contextmanager
def connected(folder: Folder) -> Iterator[sqlite3.Connection]:
    """Open the index to look at it. One that no engine can be changing is read without locks, which need room."""
    if folder.index_inode() is None:
        raise FileNotFoundError(folder.index)
    with contextlib.ExitStack() as cleanup:
        with _locked(folder):  # Or an engine might replace the index between opening it and opening its journal.
            uri = folder.index_uri(immutable=folder.is_read_only() or _lacks_room(folder))
            connection = sqlite3.connect(uri, uri=True, timeout=_LOCK_SECONDS, isolation_level=None)
            cleanup.callback(connection.close)
            connection.execute("PRAGMA user_version").fetchall()
        connection.execute("PRAGMA temp_store = MEMORY")
        yield connection


def _lacks_room(folder: Folder) -> bool:
    """Whether no engine has the index open, or could open it."""
    return is_full(folder.root) and not os.path.exists(f"{folder.index}-wal")


def index_damage(folder: Folder) -> str | None:
    """What SQLite finds wrong with the index. One that is missing or busy is not damaged."""
    try:
        with connected(folder) as connection:
            connection.text_factory = lambda text: text.decode(errors="replace")
            (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    except (TimeoutError, FileNotFoundError):
        return None
    except UnicodeDecodeError:  # SQLite's message quotes the damaged text.
        return "its schema is malformed"
    except sqlite3.Error as error:
        damaged = error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
        return str(error) if damaged else None
    return None if verdict == "ok" else str(verdict).splitlines()[-1]


def remove_index(folder: Folder) -> None:
    """Delete the index. Running engines notice, and the first of them builds a new one."""
    with _locked(folder):
        for path in folder.index_files():
            remove(path)


@contextlib.contextmanager
def _locked(folder: Folder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):  # With no folder to lock, no engine is creating an index.
            stack.enter_context(folder.locked(_LOCK_SECONDS))
        yield
