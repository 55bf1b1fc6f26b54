"""The bounded buffers that pieces pass through. They are reused, because fresh memory is slow."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import jax

from kvkeep.devices.jax.dispatch import Check, poll
from kvkeep.devices.jax.programs import Programs
from kvkeep.host.memory import Bytes, allocate

PIECES = 16
"""The staging size is this many pieces. A `ProgramQueue` has room for all their gathers."""
_WORKING_PIECES = _SCATTER_PIECES = 8
_ABANDONED_PIECES = 4


class Quota:
    """A limit that threads take shares of, without waiting."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self.used = 0

    def take(self, amount: int) -> bool:
        with self._lock:
            if fits := self.used + amount <= self._limit:
                self.used += amount
            return fits

    def give_back(self, amount: int) -> None:
        with self._lock:
            self.used -= amount


class GatherBuffers:
    """Device buffers for gathers. A job that ends early gives back its buffers with their gathers still queued."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._idle: list[tuple[Programs, jax.Array]] = []
        self._abandoned: list[tuple[Programs, jax.Array]] = []
        self.allocated = 0
        self.snapshots = Quota(size)
        """Limits the bytes that saves have set aside, and that no worker has read yet."""
        self.working = Quota(_WORKING_PIECES)
        """Limits the pieces that workers gather themselves. A tier may have dozens of those threads."""

    def has_room(self) -> bool:
        """False while abandoned gathers pile up behind a stuck step, each with its buffer."""
        with self._lock:
            self._reclaim()
            return len(self._abandoned) < _ABANDONED_PIECES

    def take(self, programs: Programs) -> jax.Array:
        with self._lock:
            self._reclaim()
            for at in reversed(range(len(self._idle))):
                if self._idle[at][0] is programs:
                    return self._idle.pop(at)[1]
            self.allocated += programs.gather_bytes
            while self._idle and self.allocated > self._size:
                self.allocated -= self._idle.pop(0)[0].gather_bytes
        try:
            return programs.blank()
        except BaseException:
            self.give_back(programs, None)
            raise

    def give_back(self, programs: Programs, buffer: jax.Array | None) -> None:
        """Take a buffer back. None stands for one that was lost to an error."""
        with self._lock:
            if buffer is None:
                self.allocated -= programs.gather_bytes
            else:
                self._abandoned.append((programs, buffer))
                self._reclaim()

    def _reclaim(self) -> None:
        """Make finished buffers idle. Drop any that holds a failed step's error, which a gather would inherit."""
        for entry in [entry for entry in self._abandoned if entry[1].is_ready()]:
            self._abandoned = [other for other in self._abandoned if other is not entry]
            try:
                entry[1].block_until_ready()
            except jax.errors.JaxRuntimeError:
                self.allocated -= entry[0].gather_bytes
            else:
                self._idle.append(entry)


@dataclass(eq=False)
class Upload:
    """One host buffer for a scatter."""

    memory: Bytes
    reader: jax.Array | None = None
    """JAX may read the memory until this is ready."""


class ScatterBuffers:
    """Host buffers for scatters. They are not the store's, so a queued scatter holds up no lease."""

    def __init__(self, size: int) -> None:
        self._lock = threading.Lock()
        self._idle = [Upload(allocate(size)) for _ in range(_SCATTER_PIECES)]

    @contextlib.contextmanager
    def borrow(self, check: Check) -> Iterator[Upload]:
        upload = poll(self._take, check)
        try:
            yield upload
        finally:
            with self._lock:
                self._idle.append(upload)

    def _take(self) -> Upload | None:
        with self._lock:
            for upload in reversed(self._idle):  # The latest is the likeliest to be in the processor's cache.
                if upload.reader is None or upload.reader.is_ready():
                    self._idle.remove(upload)
                    upload.reader = None
                    return upload
        return None
