"""Read a record's file in bounded memory, with no index and no store."""

import os
import stat
from collections.abc import Iterator

from kvkeep.tiers.disk.folder import Folder, opened
from kvkeep.tiers.record import Header, NewerFormatError, RecordError, check, head_size, parse

_BLOCK = 1 << 20


def inspect(folder: Folder, name: bytes, *, whole: bool = False) -> Header:
    """A record's header. With `whole`, its checksum is verified too. Raises RecordError or OSError."""
    with opened(folder.record(name)) as fd:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise RecordError("it is not a file")
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL if whole else os.POSIX_FADV_RANDOM)
        head = os.pread(fd, head_size(os.pread(fd, 8, 0)), 0)
        try:
            header = None if whole else parse(head)
        except NewerFormatError:  # Only the checksum tells that from a damaged format number.
            header = None
        header = header or check(head, status.st_size - len(head), _blocks(fd, len(head), status.st_size))
    if header.name != name:
        raise RecordError("it holds another record")
    return header


def _blocks(fd: int, start: int, stop: int) -> Iterator[bytes]:
    for offset in range(start, stop, _BLOCK):
        yield os.pread(fd, _BLOCK, offset)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)  # A scan must not push the host's files out of memory.
