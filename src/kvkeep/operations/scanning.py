"""Walk over the records of a folder that engines may be changing. Nothing here creates or changes a file."""

import contextlib
import errno
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from kvkeep.errors import SettingsError
from kvkeep.settings import Settings
from kvkeep.tiers.disk.drives import Drive, survey
from kvkeep.tiers.disk.folder import Checker, Folder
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


def chosen_drives(settings: Settings, *, is_needed: bool = True) -> list[Drive]:
    """The folders that the settings name, which need not exist."""
    if is_needed and not settings.folders:
        raise SettingsError("disk: it is off, so there is no folder to work on. Example: ~/kv")
    return survey(settings.folders, settings.timeout)


def reachable(settings: Settings, drives: Sequence[Drive]) -> list[Path]:
    """The folder of the shared RAM tier, if there is one, and those of the drives that answer."""
    return [*filter(None, [settings.ram_folder]), *(drive.folder.root for drive in drives if not drive.fault)]


def visit(drives: Sequence[Drive], work: Callable[[Folder], object]) -> dict[Folder, str]:
    """Work on each folder in turn. Returns those that cannot be used, and why; if that is all, it is a bad setting."""
    problems = {}
    for folder, fault, _ in drives:
        try:
            if fault:
                raise fault
            work(folder)
        except NotADirectoryError:
            problems[folder] = f"{folder.root} is not a folder. Example: ~/kv"
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not os.path.exists(folder.root):
                problems[folder] = f"{folder.root} does not exist."
                continue
            hint = " Run this as the user who runs the engines." if isinstance(error, PermissionError) else ""
            problems[folder] = f"{error.filename or folder.root} cannot be used ({error.strerror or error}).{hint}"
    if problems and len(problems) == len(drives):
        raise SettingsError(f"disk: {problems[drives[0].folder]}")
    return problems


def record_names(folder: Folder) -> list[bytes]:
    """The names of a folder's records, sorted. A folder that does not exist has none."""
    try:
        return sorted(folder.record_names())
    except FileNotFoundError:
        return []


def scan(
    folder: Folder, progress: Progress | None, *, whole: Checker | None = None, names: list[bytes] | None = None
) -> Iterator[Scanned]:
    """Yield the header of these records or all, verified by `whole`. Threads read ahead, since a cold disk is slow."""
    names = record_names(folder) if names is None else names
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


def _read(folder: Folder, names: list[bytes], whole: Checker | None) -> list[Scanned]:
    scanned = []
    for name in names:
        with contextlib.suppress(FileNotFoundError, BlockingIOError):  # An engine has evicted it, or is reusing it.
            scanned.append(Scanned(name, os.lstat(folder.record(name)), _outcome(folder, name, whole)))
    return scanned


def _outcome(folder: Folder, name: bytes, whole: Checker | None) -> Header | RecordError:
    try:
        return folder.read_header(name, verify=True, check=whole) if whole else folder.read_header(name)
    except RecordError as error:
        return error.with_traceback(None)
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG, errno.EUCLEAN, errno.ELOOP, errno.ENXIO):
            raise
        return RecordError(f"it cannot be read ({error.strerror})")
