"""The files of a disk tier. The folder may hold other things too; only names of these forms are ever touched.

kvkeep-cap                                     the cap, in bytes
kvkeep-index-1.sqlite                          rebuildable from the records
kvkeep-records/<name>.safetensors              complete records
kvkeep-incoming/<name>.part                    records being written, each locked by its writer
"""

import contextlib
import errno
import fcntl
import os
import re
import signal
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from kvkeep.tiers.record import Header, NewerFormatError, RecordError, check, head_size, parse

_RECORD = re.compile(r"([0-9a-f]{32})\.safetensors")
_PARTIAL = re.compile(r"([0-9a-f]{32})\.part")
_CAP = re.compile(rb"[1-9]\d{6,18}\r?\n")
_BLOCK = 1 << 20
_PRIVATE_FILE = stat.S_IFREG | 0o600


class Folder:
    """The paths and file operations of one disk tier. It knows nothing of the index's contents."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.index = root / "kvkeep-index-1.sqlite"
        self.records = root / "kvkeep-records"
        self._incoming = root / "kvkeep-incoming"
        self._cap = root / "kvkeep-cap"

    def create(self) -> None:
        for path in (self.root, self.records, self._incoming):
            path.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(self.records, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def record(self, name: bytes) -> str:
        return f"{self.records}/{name.hex()}.safetensors"

    def partial(self, name: bytes) -> str:
        return f"{self._incoming}/{name.hex()}.part"

    def index_files(self) -> list[str]:
        return [f"{self.index}{suffix}" for suffix in ("", "-wal", "-shm", "-journal")]

    def record_names(self) -> set[bytes]:
        return _names(self.records, _RECORD)

    def partial_names(self) -> set[bytes]:
        return _names(self._incoming, _PARTIAL)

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

    def read_header(self, name: bytes, *, verify: bool = False) -> Header:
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
        draft = self._incoming / "cap"
        remove(draft)
        with open(create_private(draft), "w") as file:
            file.write(f"{cap}\n")
        draft.replace(self._cap)

    @contextlib.contextmanager
    def locked(self, seconds: float) -> Iterator[None]:
        """Keep other processes from creating or discarding the index, or setting the cap."""
        deadline = time.monotonic() + seconds
        with opened(self._incoming) as fd:
            while not _try_lock(fd):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process holds the lock on {self.root}")
                time.sleep(0.005)
            try:
                yield
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough if the process has forked meanwhile.


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[int]:
    """Open a file for reading, without blocking if a pipe or a device has taken its name."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)


def create_private(path: str | Path) -> int:
    """A new file that only its owner can read, since KV reveals the prompt."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def remove(path: str | Path) -> None:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        os.unlink(path)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _names(folder: Path, pattern: re.Pattern[str]) -> set[bytes]:
    return {bytes.fromhex(match[1]) for entry in os.listdir(folder) if (match := pattern.fullmatch(entry))}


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
