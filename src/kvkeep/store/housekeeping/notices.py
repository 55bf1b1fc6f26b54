"""How `clear` tells a folder's running engines what to forget, and learns that they have.

`clear` appends a line to a file. Each engine keeps a read lock on the bytes that it has yet to act on, from its place
to infinity. So a line that nobody locks has been obeyed by all, and is then blanked. A dead engine holds no lock.
"""

import contextlib
import fcntl
import json
import os
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvkeep.core.stamps import Selection
from kvkeep.tiers.disk.forks import close_in_children

_FILE = "kvkeep-erasures"
_FLOCK = struct.Struct("hhqqi4x")
_POLL_SECONDS = 0.01


class Listener:
    """An engine's end. It listens whenever the folder `is_ready`, also if that is deleted and made again."""

    def __init__(self, root: Path, is_ready: Callable[[], bool]) -> None:
        self._path, self._is_ready = root / _FILE, is_ready
        self._closing = contextlib.ExitStack()
        self._fd: int | None = None
        self._place = 0

    def poll(self, obey: Callable[[Selection], None]) -> None:
        if self._fd is not None:
            status = os.fstat(self._fd)
            if status.st_size > self._place:
                lines, _, rest = os.pread(self._fd, status.st_size - self._place, self._place).rpartition(b"\n")
                for selection in filter(None, map(_parse, lines.splitlines())):
                    obey(selection)
                self._move_to(self._fd, status.st_size - len(rest))
            if not status.st_nlink or status.st_size < self._place:
                self.close()
        if self._fd is None and self._is_ready():
            fd = os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOFOLLOW, 0o600)
            self._fd = self._closing.enter_context(close_in_children(fd))
            _lock(fd, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, 0, 0)
            self._move_to(fd, os.fstat(fd).st_size)

    def close(self) -> None:
        self._fd = None
        self._closing.close()

    def _move_to(self, fd: int, place: int) -> None:
        if place:
            _lock(fd, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, place)
        self._place = place


class _Notice(NamedTuple):
    """A folder's file, and where a line ends in it. 0 stands for no end."""

    fd: int
    end: int

    @property
    def is_awaited(self) -> bool:
        return _lock(self.fd, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, 0, self.end) != fcntl.F_UNLCK


def announce(roots: Sequence[Path], selection: Selection, seconds: float) -> bool:
    """Tell these folders' engines to forget. Returns whether all of them have confirmed that within `seconds`."""
    line, deadline = f"\n{json.dumps(selection, default=list)}\n".encode(), time.monotonic() + seconds
    notices: list[_Notice] = []
    is_posted = True
    with contextlib.ExitStack() as files:
        for root in roots:
            try:
                notices += _post(root, line, files)
            except (FileNotFoundError, NotADirectoryError):  # No engine has used the folder.
                pass
            except OSError:
                is_posted = False
        while any(notice.is_awaited for notice in notices):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        for fd, end in notices:
            with contextlib.suppress(OSError):
                os.pwrite(fd, b"\n" * end, 0)
    return is_posted


def _post(root: Path, line: bytes, files: contextlib.ExitStack) -> Iterator[_Notice]:
    """Append a line, if any engine is listening."""
    files.callback(os.close, fd := os.open(root / _FILE, os.O_RDWR | os.O_NOFOLLOW))
    if _Notice(fd, 0).is_awaited:
        with open(root / _FILE, "ab") as file:
            file.write(line)
            file.flush()
            yield _Notice(fd, file.tell())


def _parse(line: bytes) -> Selection | None:
    """None for a line that is blank, or was cut short by a full disk."""
    try:
        *lists, before = json.loads(line)
        models, namespaces, tenants = (None if values is None else frozenset(values) for values in lists)
        return Selection(models, namespaces, tenants, min(float(before), time.time()))
    except (ValueError, TypeError, RecursionError):
        return None


def _lock(fd: int, command: int, kind: int, start: int, length: int) -> int:
    """A lock that belongs to the descriptor, so that it also works within one process. Length 0 has no end."""
    return int(_FLOCK.unpack(fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)))[0])
