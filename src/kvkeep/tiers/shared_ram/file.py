"""The tier's one file, mapped. It needs no numpy, so that `status` starts quickly.

    header | labels | buckets | journal | learnt | a column for each field of a row | arena | slots

The file is sparse, and touching a hole on a full file system is SIGBUS. So the first four parts are reserved when it is
made, and the others from their starts, as far as the header says. A file is never reused: it is unlinked, and replaced.
"""

import ctypes
import errno
import mmap
import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from kvkeep.core.extents import ALIGN, aligned

NAME = "kvkeep-ram-1"
"""When the format changes, raise this number. Each version then has a tier of its own."""
SLOT_BYTES = 40
"""A page's key, the next slot in its bucket, and its row."""
LEARNT_BYTES = 256 << 10
SPARE_ROWS = 4096
"""New chunks need rows to be ranked, before it is known whom they replace."""
COLUMNS = {
    **dict.fromkeys(("serial", "owner", "request", "part", "offset", "size", "used", "last", "parent"), "q"),
    **dict.fromkeys(("namespace", "tenant_high", "tenant_low"), "Q"),
    **dict.fromkeys(("until", "saved", "lent"), "d"),
    **dict.fromkeys(("slot", "pages", "level", "place", "label"), "i"),
    **dict.fromkeys(("ready", "erased"), "b"),
}
"""`Table` explains them."""

_MAGIC = int.from_bytes(b"kvkeep\0\1", "little")
_HUGE_PAGE = 2 << 20
_LABEL_BYTES = 32 << 10
_ROW_STEP, _SLOT_STEP = 1024, 2048
_FIXED, _NORESERVE, _POPULATE_WRITE, _COLLAPSE = 0x10, 0x4000, 23, 25
"""Linux's MAP_FIXED, MAP_NORESERVE, MADV_POPULATE_WRITE and MADV_COLLAPSE, which the mmap module lacks."""
_libc = ctypes.CDLL(None, use_errno=True)


class DamagedFileError(OSError):
    """Something else has the name of the tier's file."""


class FileHeader(ctypes.Structure):
    """The numbers at the start of the file."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("magic", "cap"),
            *("rows", "slots", "arena", "labels", "learnt"),  # How much of each part is reserved, or is in use.
            "turn",  # How often the index has been locked.
            *("serial", "changes", "hits"),  # The latest record's number, and two counts that say when to look again.
            *("head", "clock", "used", "top"),  # The journal's end, the policies' time, and the arena's use and reach.
        )
    )


class Geometry(NamedTuple):
    """The size of each part of a file, which follows from its cap."""

    rows: int
    slots: int
    buckets: int
    journal: int

    @classmethod
    def of(cls, cap: int) -> "Geometry":
        chunks = min(cap // ALIGN, 1 << 22)
        return cls(
            rows=aligned(chunks + SPARE_ROWS + 1, _ROW_STEP),
            slots=aligned(min(max(cap // 128, 1 << 16), 1 << 28), _SLOT_STEP),
            buckets=1 << max(chunks.bit_length(), 12),
            journal=aligned(min(max(cap // 256, 256 << 10), 16 << 20)),
        )


class TierFile:
    """An open file. It stays open and mapped for as long as anything refers to it."""

    def __init__(self, folder: Path, fd: int, new_cap: int = 0) -> None:
        self.folder, self.path, self.fd = folder, os.path.join(folder, NAME), fd
        weakref.finalize(self, os.close, fd)
        status = os.fstat(fd)
        self._inode = status.st_dev, status.st_ino
        self._page = max(status.st_blksize, _HUGE_PAGE)
        self.cap = cap = new_cap or self._read_cap(status)
        self.geometry = geometry = Geometry.of(cap)
        sizes = {"header": ALIGN, "labels": _LABEL_BYTES, "buckets": 4 * geometry.buckets, "journal": geometry.journal}
        sizes["learnt"] = LEARNT_BYTES
        sizes |= {name: aligned(geometry.rows * _width(name)) for name in COLUMNS}
        sizes["gap"] = -sum(sizes.values()) % self._page
        sizes |= {"arena": aligned(cap), "slots": geometry.slots * SLOT_BYTES}
        self._parts: dict[str, range] = {}
        end = 0
        for name, size in sizes.items():
            self._parts[name], end = range(end, end + size), end + size
        self.mapping, self._start = _map(fd, end, self._page)
        if new_cap:
            os.posix_fallocate(fd, 0, self._parts["learnt"].start)
        self.header: Any = FileHeader.from_buffer(self.mapping, self._start)
        if new_cap:
            self.header.magic, self.header.cap = _MAGIC, cap
            self.reserve_rows(1)
            self.reserve_slots(1)
        elif self.start_in_file("slots") + self.header.slots * SLOT_BYTES > os.fstat(fd).st_size:
            raise DamagedFileError(f"{self.path} is cut short")

    @classmethod
    def open(cls, folder: Path) -> "TierFile | None":
        try:
            return cls(folder, os.open(folder / NAME, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK))
        except FileNotFoundError:
            return None

    @classmethod
    def create(cls, folder: Path, cap: int) -> "TierFile":
        """An empty tier with no name yet, so that a process that is killed leaves nothing behind."""
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return cls(folder, os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o600), cap)

    @classmethod
    def open_or_create(cls, folder: Path, cap: int) -> "TierFile":
        while True:
            try:
                if file := cls.open(folder):
                    return file
            except DamagedFileError:
                (folder / NAME).unlink(missing_ok=True)
            if (file := cls.create(folder, cap)).link():
                return file

    def link(self) -> bool:
        """Make this the folder's tier, unless it has one."""
        try:  # With a descriptor as an argument, Python calls linkat, which can follow this link.
            os.link(f"/proc/self/fd/{self.fd}", self.path, src_dir_fd=self.fd, follow_symlinks=True)
        except FileExistsError:
            return False
        return True

    def is_current(self) -> bool:
        """Whether this is still the folder's tier."""
        try:
            status = os.stat(self.path)
        except OSError:
            return False
        return (status.st_dev, status.st_ino) == self._inode

    def start_in_file(self, part: str) -> int:
        return self._parts[part].start

    def start_in_mapping(self, part: str) -> int:
        return self._start + self._parts[part].start

    def view(self, part: str) -> memoryview:
        start = self.start_in_mapping(part)
        return memoryview(self.mapping)[start : start + len(self._parts[part])]

    def reserve(self, part: str, start: int, stop: int) -> None:
        """Make some bytes of a part safe to touch. Raises OSError if the file system has no room for them."""
        os.posix_fallocate(self.fd, self.start_in_file(part) + start, stop - start)

    def reserve_rows(self, count: int) -> None:
        if (count := min(aligned(count, _ROW_STEP), self.geometry.rows)) > (start := self.header.rows):
            for name in COLUMNS:
                self.reserve(name, start * _width(name), count * _width(name))
            self.header.rows = count

    def reserve_slots(self, count: int) -> None:
        if (count := aligned(count, _SLOT_STEP)) > (start := self.header.slots):
            self.reserve("slots", start * SLOT_BYTES, count * SLOT_BYTES)
            self.header.slots = count

    def reserve_arena(self, end: int) -> None:
        """Reserve the arena up to `end`, on huge pages if there are any. Processes may do this at the same time."""
        size = len(self._parts["arena"])
        while (start := self.header.arena) < min(end, size):
            stop = min(start + self._page, size)
            if stop - start == self._page:
                self.reserve("arena", start, start + ALIGN)  # Linux makes a huge page only where there is a small one.
                self._advise(_COLLAPSE, start, stop)
            self.reserve("arena", start, stop)
            self._advise(_POPULATE_WRITE, start, stop)
            self.header.arena = max(self.header.arena, stop)

    def wipe(self, start: int, size: int) -> None:
        """Zero a reserved part of the arena."""
        ctypes.memset(self._address(start), 0, size)

    def give_back(self, start: int = 0, stop: int | None = None) -> None:
        """Free a part of the arena, in a file that is no longer the tier and that no copy touches."""
        self._advise(mmap.MADV_REMOVE, start, len(self._parts["arena"]) if stop is None else stop)

    def _advise(self, advice: int, start: int, stop: int) -> None:
        _libc.madvise(ctypes.c_void_p(self._address(start)), ctypes.c_size_t(stop - start), advice)

    def _address(self, offset: int) -> int:
        return ctypes.addressof(self.header) + self.start_in_file("arena") + offset

    def _read_cap(self, status: os.stat_result) -> int:
        if status.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, f"its {NAME} belongs to another user")
        size = ctypes.sizeof(FileHeader)
        header = FileHeader.from_buffer_copy(os.pread(self.fd, size, 0).ljust(size, b"\0"))
        if header.magic != _MAGIC or not 0 < header.cap < status.st_size:
            raise DamagedFileError(f"{self.path} is not a RAM tier")
        return int(header.cap)


def _width(column: str) -> int:
    return {"b": 1, "i": 4}.get(COLUMNS[column], 8)


def _map(fd: int, size: int, page: int) -> tuple[mmap.mmap, int]:
    """Map a file, and say where in the mapping it starts.

    Python cannot map past a file's end, or on a huge page's boundary. So the file is laid over an anonymous mapping.
    """
    size = aligned(size, page)
    mapping = mmap.mmap(-1, size + page, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NORESERVE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    start, access, flags = -address % page, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _FIXED | _NORESERVE
    if _libc.mmap(ctypes.c_void_p(address + start), ctypes.c_size_t(size), access, flags, fd, ctypes.c_int64(0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapping, start
