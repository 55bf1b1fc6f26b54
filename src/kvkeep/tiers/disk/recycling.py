"""Write a new record over an evicted one. Freeing a file's blocks and finding others can take as long as the write."""

import contextlib
import fcntl
import os
import signal
import stat

from kvkeep.tiers.disk.folder import remove

_PRIVATE_FILE = stat.S_IFREG | 0o600


def take_over(record: str, partial: str, size: int) -> int | None:
    """Turn a record's file into a locked partial file of `size` bytes, and return its descriptor.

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
    """The kernel grants a write lease only to a file's sole user."""
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # A contested lease sends a signal. This one is ignored by default.
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
