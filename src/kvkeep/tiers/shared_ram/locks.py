"""Locks on bytes of the tier's file. The kernel drops them when their process ends, and no call here blocks in it."""

import contextlib
import fcntl
import os
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from kvkeep.tiers.shared_ram.file import TierFile

COPYING = 0
"""Shared by all who are touching the arena. `clear` takes it alone, before it frees the memory."""
ATTACHED = 1
"""Shared by all who use the tier. It is taken alone to change the cap. Each later byte stands for one owner of rows."""
_INDEX = 1 << 62
"""Held alone, to change the index. The lock's length is its holder's process id, so it is never held anonymously."""

_FLOCK = struct.Struct("hhqqi4x")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.00005, 0.002

_forking = threading.RLock()
_open: set["Locks"] = set()


class IndexHeldError(TimeoutError):
    """Another process has locked the index, and does not let go."""


class Locks:
    """One user's locks. They belong to a descriptor of its own, which is never mapped and which no child inherits."""

    def __init__(self, file: TierFile) -> None:
        self._header = file.header
        self._threads = threading.Lock()
        self._stuck_turn = -1
        """The turn at the index that was waited for in vain. It gets no second wait."""
        with _forking:
            self._fd = os.open(f"/proc/self/fd/{file.fd}", os.O_RDWR)
            _open.add(self)

    def take(self, byte: int, *, shared: bool = False, seconds: float = 0) -> bool:
        """Whether the lock could be had within `seconds`."""
        return any(self._set(byte, fcntl.F_RDLCK if shared else fcntl.F_WRLCK) for _ in _tries(seconds))

    def drop(self, byte: int) -> None:
        self._set(byte, fcntl.F_UNLCK)

    def is_taken(self, byte: int) -> bool:
        """Whether anyone else has the lock."""
        return self._length_taken(byte) > 0

    def holder(self) -> int:
        """The id of the process in which someone else has locked the index, or 0."""
        return self._length_taken(_INDEX)

    @contextlib.contextmanager
    def index(self, seconds: float) -> Iterator[None]:
        """Lock the index, or raise IndexHeldError: after `seconds`, or at once if its holder is seen to be frozen."""
        header, pid = self._header, os.getpid()
        with self._threads:
            for pause in _tries(seconds):
                if has_it := self._set(_INDEX, fcntl.F_WRLCK, pid):
                    break
                if pause == _LONGEST_PAUSE and (header.turn == self._stuck_turn or is_stopped(self.holder())):
                    break
            if not has_it:
                self._stuck_turn = header.turn
                raise IndexHeldError(f"process {self.holder()} holds its index")
            try:
                header.turn += 1
                yield
            finally:
                self._set(_INDEX, fcntl.F_UNLCK, pid)

    def close(self) -> None:
        with _forking:
            if self in _open:
                _open.remove(self)
                os.close(self._fd)
                self._fd = -1

    def _length_taken(self, byte: int) -> int:
        answer = fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
        kind, _, _, length, _ = _FLOCK.unpack(answer)
        return 0 if kind == fcntl.F_UNLCK else int(length)

    def _set(self, byte: int, kind: int, length: int = 1) -> bool:
        try:
            fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, byte, length, 0))
        except BlockingIOError:
            return False
        return True


def _tries(seconds: float) -> Iterator[float]:
    """Yields at once, and then after growing pauses until the time is up. The value is the latest pause."""
    deadline, pause = time.monotonic() + seconds, 0.0
    yield pause
    while time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE))
        yield pause


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process. One in another container cannot be seen."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t")
    except OSError:
        return False


def _close_in_child() -> None:
    """A child that kept these descriptors would keep its parent's locks after the parent had died."""
    for locks in list(_open):
        locks.close()
    _forking.release()


os.register_at_fork(before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_close_in_child)
