"""The files of a disk tier. The folder may hold other things too; only names of these forms are ever touched.

kvkeep-cap                                     the cap, in bytes
kvkeep-drives                                  if it is one of several: their paths and mount points
kvkeep-index-1.sqlite                          rebuildable from the records
kvkeep-records/<name>.safetensors              complete records
kvkeep-incoming/<name>.part                    records being written, each locked by its writer
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import signal
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from kvkeep.host.filesystems import mount_point
from kvkeep.tiers.disk.forks import close_in_children
from kvkeep.tiers.record import NAME_BYTES, Header, NewerFormatError, RecordError, check, head_size, parse

Checker = Callable[[bytes, int, Iterable[bytes]], Header]
"""Verifies a record that comes in blocks, as `check` does."""

_RECORD = re.compile(r"([0-9a-f]{32})\.safetensors")
_PARTIAL = re.compile(r"([0-9a-f]{32})\.part")
_CAP = re.compile(rb"[1-9]\d{6,18}\r?\n")
_BLOCK = 1 << 20
_SQLITE_PATH_BYTES = 504
_PRIVATE_FILE = stat.S_IFREG | 0o600


class Folder:
    """The paths and file operations of one disk tier. It knows nothing of the index's contents."""

    def __init__(self, root: Path, mount: Path | None = None) -> None:
        self.root = root
        self.mount = mount
        """For one of several drives, its mount point. The folder is not created while nothing is mounted there."""
        self.index = root / "kvkeep-index-1.sqlite"
        self.records = root / "kvkeep-records"
        self.incoming = root / "kvkeep-incoming"
        self._cap = root / "kvkeep-cap"
        self._roster = root / "kvkeep-drives"

    def exists(self) -> bool:
        return self.records.is_dir() and self.incoming.is_dir()

    def is_read_only(self) -> bool:
        """Whether it holds records that this process may read, and not change."""
        if os.access(self.records, os.W_OK) or not os.access(self.records, os.R_OK | os.X_OK):
            return False
        with os.scandir(self.records) as entries:
            return any(_RECORD.fullmatch(entry.name) for entry in entries)

    def create(self) -> None:
        if fault := self.mount_fault():
            raise fault
        for path in (self.root, self.records, self.incoming):
            path.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(self.records, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def mount_fault(self) -> OSError | None:
        """The error to give if the folder's drive is not mounted. Its records would fill the file system below."""
        if self.mount is None or self.records.is_dir() or mount_point(self.root).is_relative_to(self.mount):
            return None
        return OSError(errno.ENODEV, f"its drive is not mounted at {self.mount}")

    def length_problem(self) -> str | None:
        """Why the folder's path is too long for SQLite, if it is."""
        length, limit = len(os.fsencode(os.path.realpath(self.root))), _SQLITE_PATH_BYTES - len(self.index.name) - 1
        return f"is too long: its real path has {length} bytes, and the limit is {limit}" if length > limit else None

    def record(self, name: bytes) -> str:
        return f"{self.records}/{name.hex()}.safetensors"

    def partial(self, name: bytes) -> str:
        return f"{self.incoming}/{name.hex()}.part"

    def delete(self, name: bytes) -> None:
        remove(self.record(name))

    def index_files(self) -> list[str]:
        return [f"{self.index}{suffix}" for suffix in ("", "-wal", "-shm", "-journal")]

    def index_uri(self, *, immutable: bool = False) -> str:
        """It never lets SQLite create the file: beside a deleted index's `-shm`, that ends in SIGBUS for its users."""
        options = "mode=ro&immutable=1" if immutable else "mode=rw"
        return f"{Path(os.path.realpath(self.index)).as_uri()}?{options}"

    def index_inode(self) -> tuple[int, int] | None:
        try:
            status = self.index.stat()
        except FileNotFoundError:
            return None
        return status.st_dev, status.st_ino

    def compare(self, names: bytes) -> tuple[set[bytes], set[bytes]]:
        """The records that are not among these joined names, and those of the names that have no file.

        It takes no step in Python for each, since there may be a million.
        """
        expected = f"{names.hex(' ', NAME_BYTES)} ".replace(" ", ".safetensors ").split() if names else []
        unlisted = set(files := os.listdir(self.records))
        unlisted.difference_update(expected)
        gone = set(expected).difference(files) if len(files) - len(unlisted) < len(expected) else ()
        return _names(unlisted, _RECORD), _names(gone, _RECORD)

    def files(self, names: Iterable[bytes]) -> Iterator[tuple[bytes, os.stat_result]]:
        """Those of the records that have a file, each with its status."""
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                yield name, os.lstat(self.record(name))

    def record_names(self) -> set[bytes]:
        return _names(os.listdir(self.records), _RECORD)

    def partial_names(self) -> set[bytes]:
        return _names(os.listdir(self.incoming), _PARTIAL)

    def start_partial(self, name: bytes) -> int:
        """Create a record's partial file, and hold its lock for as long as the returned descriptor is open."""
        remove(self.partial(name))
        fd = create_private(self.partial(name))
        fcntl.flock(fd, fcntl.LOCK_EX)
        return fd

    def has_writer(self, name: bytes) -> bool:
        """Whether a live process is writing this record. The kernel drops the lock of one that was killed."""
        try:
            with opened(self.partial(name)) as fd:
                return not _try_lock(fd)
        except FileNotFoundError:
            return False
        except BlockingIOError:  # A writer holds a lease on it, as it takes an evicted file over.
            return True

    def read_header(self, name: bytes, *, verify: bool = False, check: Checker = check) -> Header:
        """Read a record's header, and `verify` its checksum in bounded memory. Raises RecordError or OSError."""
        with opened(self.record(name)) as fd:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                raise RecordError("it is not a file")
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL if verify else os.POSIX_FADV_RANDOM)
            head = os.pread(fd, head_size(os.pread(fd, 8, 0)), 0)
            try:
                header = None if verify else parse(head)
            except NewerFormatError:  # Only the checksum tells that from a damaged format number.
                header = None
            header = header or check(head, status.st_size - len(head), _blocks(fd, len(head), status.st_size))
        if header.name != name:
            raise RecordError("it holds another record")
        return header

    def read_cap(self) -> int | None:
        """The cap in bytes, or None if its file is missing or malformed: a truncated number would evict too much."""
        try:
            with opened(self._cap) as fd:
                text = os.read(fd, 32)
        except FileNotFoundError:
            return None
        return int(text) if _CAP.fullmatch(text) else None

    def write_cap(self, cap: int) -> None:
        """Record the cap, in a file of its own so that it outlives a damaged index. Call this under `locked`."""
        self._replace(self._cap, f"{cap}\n")

    def read_roster(self) -> dict[str, str]:
        """The folders that this one has been used with, and their mount points."""
        try:
            with opened(self._roster) as fd:
                return {path: str(mount) for path, mount in json.loads(os.read(fd, _BLOCK)).items()}
        except (FileNotFoundError, ValueError, AttributeError, RecursionError):
            return {}

    def add_to_roster(self, mounts: dict[str, str]) -> None:
        """Call this under `locked`."""
        if not mounts.items() <= (roster := self.read_roster()).items():
            self._replace(self._roster, json.dumps(roster | mounts) + "\n")

    @contextlib.contextmanager
    def locked(self, seconds: float) -> Iterator[None]:
        """Keep other processes from creating or discarding the index, or setting the cap."""
        deadline = time.monotonic() + seconds
        while True:
            with _lock_if_free(self.incoming) as is_ours:
                if is_ours:
                    yield
                    return
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process holds the lock on {self.root}")
            time.sleep(0.005)

    def upkeep_lock(self) -> contextlib.AbstractContextManager[bool]:
        """Keep other processes from doing long chores. It gives False if one is at them."""
        return _lock_if_free(self.records)

    def _replace(self, path: Path, text: str) -> None:
        draft = self.incoming / "cap"
        remove(draft)
        try:
            with open(create_private(draft), "w") as file:
                file.write(text)
            draft.replace(path)
        finally:
            remove(draft)


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[int]:
    """Open a file for reading, without blocking if a pipe or a device has taken its name."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)


def record_name(entry: str) -> bytes | None:
    """The name of the record that a file of this name holds, if it is a record's."""
    return next(iter(_names([entry], _RECORD)), None)


def create_private(path: str | Path) -> int:
    """A new file that only its owner can read, since KV reveals the prompt."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def remove(path: str | Path) -> None:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        os.unlink(path)


@contextlib.contextmanager
def _lock_if_free(folder: Path) -> Iterator[bool]:
    with close_in_children(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        try:
            yield _try_lock(fd)
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough if a child has yet to close its copy.


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _names(entries: Iterable[str], pattern: re.Pattern[str]) -> set[bytes]:
    return {bytes.fromhex(match[1]) for entry in entries if (match := pattern.fullmatch(entry))}


def _blocks(fd: int, start: int, stop: int) -> Iterator[bytes]:
    for offset in range(start, stop, _BLOCK):
        yield os.pread(fd, _BLOCK, offset)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)  # A scan must not push the host's files out of memory.


def take_over(record: str, partial: str, size: int) -> int | None:
    """Turn a record's file into a locked partial file of `size` bytes, and return its descriptor.

    Freeing a file's blocks and finding others can take as long as the write.
    If anybody could see its bytes change, or it does not fit, it is deleted instead.
    """
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        found = os.lstat(record)
        if (found.st_mode, found.st_uid, found.st_nlink, found.st_size) == (_PRIVATE_FILE, os.geteuid(), 1, size):
            os.rename(record, partial)
            cleanup.callback(remove, partial)
            fd = os.open(partial, os.O_WRONLY)
            cleanup.callback(os.close, fd)
            _check_not_open_elsewhere(fd)
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cleanup.pop_all()
            return fd
    remove(record)
    return None


def _check_not_open_elsewhere(fd: int) -> None:
    """Raise OSError if the file is open anywhere else: the kernel grants a write lease only to its sole user."""
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # A contested lease sends a signal. This one is ignored by default.
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
