"""Objects as files on a file system that many hosts share. It takes no lock: a file is written, and then renamed."""

import contextlib
import errno
import os
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

import numpy as np

from kvkeep.host.filesystems import nearest_existing
from kvkeep.host.memory import Bytes, allocate
from kvkeep.tiers.disk.direct import read_into, write_all
from kvkeep.tiers.health import RestingError
from kvkeep.tiers.objects.storage import ROOT, Listed, Stat, read_header
from kvkeep.tiers.record import MissingRecordError, RecordError
from kvkeep.tiers.remote.backend import RefusedError

_GONE = errno.ENOENT, errno.ESTALE
"""NFS answers with the second for a file that another host has removed or replaced."""
_UNUSABLE = errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG


class SharedFolder:
    """A `Storage`. Its files are private to their owner, and to the folder's group if that may write to the folder."""

    threads = 16, 8
    stats_at_once = 256

    def __init__(self, folder: str, patience: float) -> None:
        self._folder, self._root = Path(folder), f"{folder}/{ROOT}"
        self._patience = patience
        self._inspection: Future[bool] | None = None
        self._mode: int | None = None
        """That of new folders, once a check has got through."""
        self._is_writable = True

    def check(self) -> None:
        """A frozen mount holds its caller for ever, so another thread looks. After a success, requests tell enough."""
        if self._mode is not None:
            return
        if (inspection := self._inspection) is None:
            inspection = self._inspection = Future()
            threading.Thread(target=self._inspect, args=(inspection,), name="kvkeep-pool-check", daemon=True).start()
        if not wait([inspection], self._patience).done:
            raise TimeoutError("its file system does not answer")
        self._inspection = None
        try:
            self._is_writable = inspection.result()
        except OSError as error:
            kind = RefusedError if error.errno in _UNUSABLE else OSError
            raise kind(f"{error.filename} cannot be used ({error.strerror})") from None

    def advice(self) -> list[str]:
        fix = "Mount it writable, and give this user or its group access"
        return [] if self._is_writable else [f"The pool's folder {self._folder} is read-only, so saves fail. {fix}."]

    def stat(self, path: str) -> Stat | None:
        try:
            with self._open(path) as (fd, size):
                header = read_header(partial(_read_start, fd))
            return Stat(size, len(header.keys), header.saved)
        except RecordError:  # The next save replaces a file with no header.
            return None

    def get_into(self, path: str, buffer: Bytes) -> int:
        with self._open(path) as (fd, size):
            if size > len(buffer):
                raise MissingRecordError("a longer one has replaced it")
            return read_into(fd, buffer)

    def get_start(self, path: str, size: int) -> bytes | None:
        with contextlib.suppress(MissingRecordError), self._open(path) as (fd, _):
            return _read_start(fd, size)
        return None

    def put(self, path: str, head: bytes, payload: Bytes, pages: int) -> None:
        target, mode = self._place(path), self._mode or 0
        temporary = f"{target}.{os.urandom(8).hex()}.tmp"
        aligned_head = allocate(len(head))
        aligned_head[:] = np.frombuffer(head, np.uint8)
        try:
            fd = _create(temporary, mode)
            try:
                write_all(fd, [aligned_head, payload])
            finally:
                os.close(fd)  # NFS may report a failed write only here.
            os.rename(temporary, target)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise

    def delete(self, path: str) -> None:
        with _unless_gone():
            os.unlink(self._place(path))

    def list(self) -> Iterator[Listed]:
        if not self._folder.is_dir():
            raise OSError("its folder does not exist")
        return _walk(self._root, "")

    def close(self) -> None:
        pass

    def _inspect(self, outcome: Future[bool]) -> None:
        """Find out whether files can be made. The first save makes the folder."""
        try:
            place = nearest_existing(Path(self._root))
            os.scandir(place).close()
            is_writable = os.access(place, os.W_OK | os.X_OK)
            if not is_writable and not self._folder.exists():
                raise PermissionError(errno.EACCES, f"it cannot be made in {place}", self._folder)
            is_for_group = self._folder.exists() and self._folder.stat().st_mode & stat.S_IWGRP
            self._mode = 0o770 if is_for_group else 0o700
            outcome.set_result(is_writable)
        except OSError as error:
            outcome.set_exception(error)

    def _place(self, path: str) -> str:
        if self._mode is None:
            raise RestingError(f"{self._folder} does not answer")
        return f"{self._root}/{path}"

    @contextlib.contextmanager
    def _open(self, path: str) -> Iterator[tuple[int, int]]:
        """A file's descriptor and size."""
        with _unless_gone():
            fd = os.open(self._place(path), os.O_RDONLY | os.O_NONBLOCK)  # Or a FIFO of that name would hold it.
            try:
                if stat.S_ISREG((status := os.fstat(fd)).st_mode):
                    yield fd, status.st_size
                    return
            finally:
                os.close(fd)
        raise MissingRecordError("it has been removed")


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _GONE:
            raise


def _read_start(fd: int, size: int) -> bytes:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # Or the system would read ahead, into the payload.
    return os.pread(fd, size, 0)


def _create(path: str, mode: int) -> int:
    """Open a new file, and make the folders that it lacks. The umask must not shut out the pool's group."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        fd = os.open(path, flags, mode & 0o660)
    except FileNotFoundError:
        _make_folders(Path(path), mode)
        fd = os.open(path, flags, mode & 0o660)
    if mode & stat.S_IWGRP:
        with contextlib.suppress(OSError):  # Not every file system has modes.
            os.fchmod(fd, mode & 0o660)
    return fd


def _make_folders(file: Path, mode: int) -> None:
    fan, version, root, folder = file.parents[:4]
    folder.mkdir(mode, parents=True, exist_ok=True)
    for level in (root, version, fan):
        with contextlib.suppress(FileExistsError):
            level.mkdir(mode)
            if mode & stat.S_IWGRP:
                with contextlib.suppress(OSError):
                    level.chmod(level.stat().st_mode | mode)


def _walk(folder: str, prefix: str) -> Iterator[Listed]:
    """Links are not followed, and files may vanish meanwhile."""
    with _unless_gone(), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path, f"{prefix}{entry.name}/")
            else:
                with _unless_gone():
                    status = entry.stat(follow_symlinks=False)
                    yield Listed(status.st_mtime, status.st_size, prefix + entry.name)
