"""Walk over the records of a folder that engines may be changing. Nothing here creates or changes a file."""

import contextlib
import errno
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from kvkeep.errors import SettingsError
from kvkeep.settings import load_settings
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.record import Header, NewerFormatError, RecordError

Progress = Callable[[int, int], object]
"""A callback that gets the number of records done, and their total."""

_THREADS = 4
_BATCH = 64


class Scanned(NamedTuple):
    """One record's file. `found` is its header, or why it cannot be used."""

    name: bytes
    file: os.stat_result
    found: Header | RecordError

    @property
    def damaged(self) -> bool:
        return not isinstance(self.found, Header | NewerFormatError)


@contextlib.contextmanager
def chosen_folder(settings: dict[str, Any]) -> Iterator[Folder]:
    """The folder that the settings name, which need not exist. What the system refuses there is a bad setting."""
    root = load_settings(**settings).folder
    if root is None:
        raise SettingsError("disk: it is off, so there is no folder to work on. Example: ~/kv")
    try:
        yield Folder(root)
    except NotADirectoryError:
        raise SettingsError(f"disk: {root} is not a folder. Example: ~/kv") from None
    except OSError as error:
        hint = " Run this as the user who runs the engines." if isinstance(error, PermissionError) else ""
        raise SettingsError(f"disk: {error.filename or root} cannot be used ({error.strerror}).{hint}") from None


def record_names(folder: Folder) -> list[bytes]:
    """The names of a folder's records, sorted. A folder that does not exist has none."""
    try:
        return sorted(folder.record_names())
    except FileNotFoundError:
        return []


def scan(folder: Folder, progress: Progress | None, *, whole: bool = False) -> Iterator[Scanned]:
    """Yield each record's header, verified if `whole`. Several threads read ahead, since a cold disk is slow."""
    names = record_names(folder)
    ahead: deque[Future[list[Scanned]]] = deque()
    threads = ThreadPoolExecutor(_THREADS, "kvkeep-scan")
    try:
        for start in range(0, len(names), _BATCH):
            for later in range(start + len(ahead) * _BATCH, len(names), _BATCH)[: 2 * _THREADS - len(ahead)]:
                ahead.append(threads.submit(_read, folder, names[later : later + _BATCH], whole))
            yield from ahead.popleft().result()
            if progress is not None:
                progress(min(start + _BATCH, len(names)), len(names))
    finally:
        threads.shutdown(cancel_futures=True)


def _read(folder: Folder, names: list[bytes], whole: bool) -> list[Scanned]:
    scanned = []
    for name in names:
        with contextlib.suppress(FileNotFoundError, BlockingIOError):  # An engine has evicted it, or is reusing it.
            scanned.append(Scanned(name, os.lstat(folder.record(name)), _outcome(folder, name, whole)))
    return scanned


def _outcome(folder: Folder, name: bytes, whole: bool) -> Header | RecordError:
    try:
        return folder.read_header(name, verify=whole)
    except RecordError as error:
        return error.with_traceback(None)
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG, errno.EUCLEAN, errno.ELOOP, errno.ENXIO):
            raise
        return RecordError(f"it cannot be read ({error.strerror})")
