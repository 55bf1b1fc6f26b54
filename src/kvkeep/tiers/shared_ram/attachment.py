"""One process's hold on one file of the tier, and the loans and claims that jobs take from it."""

import contextlib
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from kvkeep.core.cover import Piece
from kvkeep.core.extents import aligned
from kvkeep.eviction.policy import Policy, Use
from kvkeep.host.memory import PIECE, Bytes, HostMemory, Pinner, Pinning
from kvkeep.tiers.base import Stretch
from kvkeep.tiers.shared_ram.file import TierFile
from kvkeep.tiers.shared_ram.locks import ATTACHED, COPYING, IndexHeldError, Locks
from kvkeep.tiers.shared_ram.table import Record, Table
from kvkeep.tiers.shared_ram.writer import PINNED, Chunk, Room, Writer


class Attachment:
    """The arena is touched only between `enter` and `leave`, and all locks last until the last of those."""

    def __init__(self, file: TierFile, policy: Callable[[int], Policy], patience: float, pinning: Pinning) -> None:
        self.file, self.table = file, Table(file)
        self._locks = Locks(file)
        owner = ATTACHED + 1 + secrets.randbelow(PINNED // 2)
        if not (self._locks.take(ATTACHED, shared=True) and self._locks.take(owner)):
            self._locks.close()
            raise BlockingIOError("another process is changing its cap")
        self.writer = Writer(self.table, self._locks, owner, policy, patience)
        self.memory = HostMemory(np.frombuffer(file.view("arena"), np.uint8), pinning)
        self._lock = threading.Lock()
        self._users = self._mapped = 0
        self._is_closed = False

    def enter(self) -> bool:
        """False if the file has been cleared away. After True, its memory stays until `leave`."""
        with self._lock:
            if self._is_closed or not (self._users or self._locks.take(COPYING, shared=True)):
                return False
            self._users += 1
        if not (is_current := self.file.is_current()):
            self.leave()
        return is_current

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
            self._locks.drop(COPYING)
            if not self._is_closed:
                return
        self._let_go()

    def claim(self, chunks: Sequence[Chunk], use: Use, pinner: Pinner | None, is_awaited: bool) -> "ArenaClaim":
        """Call it after `enter`. The claim leaves."""
        table = self.table
        new = [header.size for header, part, is_wanted in chunks if is_wanted and not table.find(part, header.keys[-1])]
        if new and use.stores:
            with contextlib.suppress(OSError):  # Fresh memory is slow, so it is taken before the lock.
                self.file.reserve_arena(self.file.header.top + sum(map(aligned, new)))
        return ArenaClaim(self, chunks, self.writer.make_room(chunks, use, pinner is not None, is_awaited), pinner)

    def prepare(self, end: int, pinner: Pinner | None) -> None:
        """Reserve and map the arena up to `end`, or pin it, as far as the file system has plenty of room."""
        file, end = self.file, min(end, self.file.cap)
        with contextlib.suppress(OSError):
            total, _, free = shutil.disk_usage(file.folder)
            if total:
                end = min(end, file.header.arena + max(free - PIECE, 0))
        if pinner is not None:
            self.memory.reserve(end, pinner)  # Its thread faults the memory in with a call that can fail.
        elif self.enter():
            with contextlib.suppress(OSError):
                file.reserve_arena(end)
            self.leave()

    def map_ahead(self) -> bool:
        """Map one more piece of what others have filled, to spare a hit its page faults. Whether there was any."""
        if (end := min(self.file.header.arena, self._mapped + PIECE)) <= self._mapped or not self.enter():
            return False
        self.memory.reserve(end, None)
        self._mapped = end
        self.leave()
        return True

    def close(self) -> None:
        with self._lock:
            is_idle, self._is_closed = not self._users and not self._is_closed, True
        if is_idle:
            self._let_go()

    def _let_go(self) -> None:
        self.memory.close()
        self._locks.close()


class ArenaLoan:
    """Implements `Loan`. It is made after `enter`, and leaves."""

    def __init__(self, attachment: Attachment, covers: list[list[Piece[Record]]], seconds: float) -> None:
        self._attachment, self._until = attachment, time.time() + seconds
        self.stretches = list(map(_stretches, covers))
        self._records = {record.offset: record for pieces in covers for _, record, _ in pieces if record}
        lent = attachment.table.lent
        for record in self._records.values():
            lent[record.row] = self._until

    def note_hit(self) -> None:
        """The journal hears of a hit later. Until then, this keeps other processes from evicting it first."""
        used, header = self._attachment.table.used, self._attachment.table.header
        clock = header.clock + 1
        for record in self._records.values():
            used[record.row] = clock
        header.hits += 1

    def view(self, end: int, pinner: Pinner | None) -> Bytes:
        return self._attachment.memory.view(0, end, pinner)

    def is_intact(self, offsets: Iterable[int]) -> bool:
        return self._attachment.table.holds(map(self._records.__getitem__, offsets))

    def release(self) -> None:
        lent = self._attachment.table.lent
        for record in self._records.values():
            if lent[record.row] == self._until:  # Or a later loan has it.
                lent[record.row] = 0
        self._attachment.leave()


class ArenaClaim:
    """Implements `Claim`. Publishing and releasing need no lock, so no frozen process can hold them up."""

    def __init__(self, attachment: Attachment, chunks: Sequence[Chunk], room: Room, pinner: Pinner | None) -> None:
        self._attachment, self._table, self._chunks, self._room = attachment, attachment.table, chunks, room
        view = attachment.memory.view
        self.buffers = {at: view(record.offset, aligned(record.size), pinner) for at, record in room.new.items()}
        self.held, self.is_short, self.evicted = room.held, room.is_short, room.evicted

    def publish(self, filled: Iterable[int] | None = None) -> None:
        table, new = self._table, self._room.new
        published = [(self._chunks[at], new[at]) for at in (new if filled is None else filled)]
        for _, record in published:
            table.ready[record.row] = True
            if table.erased[record.row]:
                table.hide(record.row)
        table.header.changes += 1
        shared = [(chunk, record) for chunk, record in published if table.overlaps(record.row, chunk.header.keys)]
        if shared:
            with contextlib.suppress(IndexHeldError):  # They are evicted in time.
                self._attachment.writer.supersede(shared)

    def release(self) -> None:
        for record in self._room.new.values():
            self._table.owner[record.row] = 0
        self.buffers = {}
        self._attachment.leave()


def _stretches(pieces: list[Piece[Record]]) -> list[Stretch]:
    """Join records of one length that follow each other."""
    joined: list[tuple[int, list[int], int, int]] = []
    following = pages = -1
    for run, record, first in pieces:
        if record is not None and first == following == run.start and record.pages == pages:
            joined[-1][1].append(record.offset)
        else:
            pages = record.pages if record else 0
            joined.append((run.start, [record.offset] if record else [], first, pages))
        following = first + pages
    stops = [start for start, *_ in joined[1:]] + [piece.run.stop for piece in pieces[-1:]]
    return [Stretch(range(start, stop), *rest) for (start, *rest), stop in zip(joined, stops, strict=True)]  # type: ignore[arg-type]
