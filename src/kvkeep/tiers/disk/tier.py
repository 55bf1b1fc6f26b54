"""The disk tier: write, find, read and evict records in a local folder.

A write takes three steps, and a process may be killed between any two instructions of them:

1. In a transaction: evict, create and lock the partial file or take a victim's over, and claim its size.
2. Write the partial file.
3. In a transaction: rename it, and turn the claim into a record.

A claim or a partial file with no lock belongs to a dead process; the next writer undoes it. Files go before their
rows' deletion is committed, so a kill can leave a row with no file, which is a miss, but never an uncounted file.
"""

import contextlib
import errno
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from kvkeep.core.cover import Piece
from kvkeep.core.keys import Key
from kvkeep.core.tier_stats import TierStats
from kvkeep.eviction.policy import Policy, Use
from kvkeep.host.memory import Bytes, allocate
from kvkeep.tiers.base import Pages, Ref, Written
from kvkeep.tiers.disk.direct import Depth, read_into, write_all
from kvkeep.tiers.disk.folder import Folder, opened, remove, take_over
from kvkeep.tiers.disk.folder_manager import FolderManager
from kvkeep.tiers.disk.forks import close_in_children
from kvkeep.tiers.disk.index import INDEX_BYTES_A_PAGE, UNLISTED, Index, Standing, covering
from kvkeep.tiers.disk.recovery import reap
from kvkeep.tiers.disk.spread import Space
from kvkeep.tiers.record import (
    Decoder,
    Header,
    MissingRecordError,
    NewerFormatError,
    RecordError,
    decode,
    encode,
    head_length,
)

log = logging.getLogger("kvkeep")

T = TypeVar("T")


class DiskTier:
    """Records as files in one folder, under a cap that all its processes share."""

    name = "disk"
    is_shared = is_degraded = False
    keeps_metadata = is_writable = True
    threads = 16, 16
    """The threads mostly wait, so their number follows the queue that a disk needs, not the cores."""
    _manager_class = FolderManager

    def __init__(self, folder: Folder, cap: int | None, policy: Callable[[int], Policy], timeout: float) -> None:
        """It touches no file before `recover`. `cap` is the setting."""
        self.root, self._folder = folder.root, folder
        self._manager = self._manager_class(folder, cap, policy, timeout)
        self._reads, self._writes = Depth(), Depth()
        self._writing: set[bytes] = set()
        """The records that this tier is writing. Their writers are alive, so their locks need no testing."""

    def recover(self) -> None:
        self._manager.recover()

    def locate(self, runs: Sequence[Pages]) -> list[list[Piece[Ref]]]:
        return self.query(lambda index: [covering(index, run.part, run.keys) for run in runs])

    def find(self, part: str, keys: Sequence[Key]) -> dict[Key, tuple[Ref, int]]:
        return self.query(lambda index: index.find(part, keys))

    def stats(self) -> TierStats:
        return self._manager.stats()

    def space(self) -> Space:
        return self._manager.space()

    def files(self, names: Sequence[bytes]) -> dict[bytes, tuple[int, int]]:
        """The device and inode of each of these records that is here."""
        return {name: (file.st_dev, file.st_ino) for name, file in self._folder.files(names)}

    def discard(self, names: Sequence[bytes]) -> None:
        self._manager.discard(names)

    def expire(self, before: float) -> None:
        self._manager.expire(before)

    def query(self, question: Callable[[Index], T]) -> T:
        return self._manager.query(question)

    def read(self, ref: Ref, buffer: Bytes, decode: Decoder = decode) -> tuple[Header, Bytes]:
        try:
            header, chunk = decode(self._read_file(ref, buffer))
            if header.name != ref.name:
                raise RecordError("it holds another record")
        except RecordError as error:
            with contextlib.suppress(OSError):  # If the index is out of order too, the next read tries again.
                self._drop(ref, error)
            raise
        return header, chunk

    def refresh(self, chunks: Sequence[Header], use: Use | None = None, branch: int = -1) -> list[Standing | None]:
        self.recover()
        self._manager.meet_arrivals()
        with self._manager.database.writing() as index:
            standings = self._manager.victims.note(
                index, chunks, [self._holders(index, chunk) for chunk in chunks], use, branch
            )
            self._manager.excess(index)
        self._manager.keep_learnt(use.now if use else 0.0)
        return standings

    def write(
        self, header: Header, payload: Bytes, score: Standing, abandoned: threading.Event | None = None
    ) -> Written:
        """A caller that stops waiting sets `abandoned` before it lets the payload change."""
        head = allocate(head_length(header))
        size = len(head) + len(payload)
        with contextlib.ExitStack() as cleanup:
            with self._manager.database.writing() as index:
                claims = index.claims()
                reap(self._folder, index, (claims | self._folder.partial_names()) - self._writing)
                if UNLISTED in claims:
                    self._manager.resume_rebuild()
                owed = self._manager.victims.begin(header.name)
                if header.name in index.claims():
                    return Written(True, 0)
                if self._exists(index, header.name):
                    if None in self._holders(index, header) and not index.is_foreign(header.name):
                        index.repair(header, size, score)
                    return Written(True, 0)
                claim = Ref(header.name, size + len(header.keys) * INDEX_BYTES_A_PAGE)
                excess = self._manager.excess_for_writer(index) + claim.size
                if owed and not _has_lesser(index, score, excess + owed):
                    excess += owed  # Otherwise those that it overtook can evict for themselves, and reuse the files.
                victims = self._unlist(index, header.name, excess)
                fits = sum(victim.size for victim in victims) >= excess
                spare = next((victim for victim in victims if fits and victim.size == size), None)
                for victim in set(victims) - {spare}:
                    self._folder.delete(victim.name)
                if not fits:
                    return Written(False, len(victims))
                fd = cleanup.enter_context(self._partial_file(header.name, spare))
                index.claim(claim)
            head[:] = np.frombuffer(encode(header, payload), np.uint8)  # Hashing first would shuffle the claims.
            with self._writes.slot(size):
                write_all(fd, [head, payload])
            if abandoned and abandoned.is_set():  # The checksum may be that of another request's bytes.
                raise TimeoutError("a write took too long")
            with self._manager.database.writing() as index:
                os.rename(self._folder.partial(header.name), self._folder.record(header.name))
                for superseded in index.within(header) - {header.name}:
                    self._manager.delete(index, superseded)
                index.unclaim(header.name)
                index.add(header, size, score)
                self._manager.excess(index)
        return Written(True, len(victims))

    def recall(self, name: str) -> str | None:
        return self.query(lambda index: index.note(name))

    def remember(self, name: str, text: str) -> None:
        self._manager.remember(name, text)

    def close(self) -> None:
        self._manager.close()

    def _unlist(self, index: Index, newcomer: bytes, excess: int) -> list[Ref]:
        """Unlist up to `excess` bytes of records that are worth less than the newcomer. Their files are left."""
        victims = []
        can_fit = excess <= index.used()
        while can_fit and excess > 0 and (victim := self._manager.victims.choose(index, newcomer)) is not None:
            index.remove(victim.name)
            victims.append(victim)
            excess -= victim.size
        return victims

    @contextlib.contextmanager
    def _partial_file(self, name: bytes, spare: Ref | None) -> Iterator[int]:
        """Open and lock a record's partial file, which is the spare's file if that can be reused."""
        taken = take_over(self._folder.record(spare.name), self._folder.partial(name), spare.size) if spare else None
        try:
            fd = self._folder.start_partial(name) if taken is None else taken
        except FileNotFoundError:
            self._manager.database.in_step = False  # Someone has removed a folder.
            raise
        self._writing.add(name)
        with close_in_children(fd):
            try:
                yield fd
            except BaseException as error:
                remove(self._folder.partial(name))  # The next writer drops the claim.
                self._manager.database.in_step &= not isinstance(error, FileNotFoundError)
                raise
            finally:
                self._writing.discard(name)

    def _read_file(self, ref: Ref, buffer: Bytes) -> Bytes:
        try:
            with opened(self._folder.record(ref.name)) as fd:
                if not os.fstat(fd).st_size:
                    raise RecordError("it is empty")
                with self._reads.slot(len(buffer)):
                    return buffer[: read_into(fd, buffer)]
        except FileNotFoundError:
            raise MissingRecordError("its file is gone") from None
        except OSError as error:
            if error.errno in (errno.EIO, errno.EISDIR, errno.EACCES):
                raise RecordError(error.strerror) from None
            raise

    def _drop(self, ref: Ref, error: RecordError) -> None:
        path = self._folder.record(ref.name)
        with self._manager.readable.writing() as index:
            if isinstance(error, MissingRecordError):
                self._exists(index, ref.name)
            elif isinstance(error, NewerFormatError):
                log.info("Left %s alone: %s.", path, error)
                index.add_foreign(Ref(ref.name, os.path.getsize(path)))
            elif index.has(ref.name):
                log.warning("Dropped the damaged record %s: %s.", path, error)
                self._manager.delete(index, ref.name)

    def _holders(self, index: Index, chunk: Header) -> list[bytes | None]:
        """The records that hold a chunk's pages, with None for each hole."""
        pieces = covering(index, chunk.part, chunk.keys)
        return [ref.name if ref and self._exists(index, ref.name) else None for _, ref, _ in pieces]

    def _exists(self, index: Index, name: bytes) -> bool:
        """Whether a record is listed and has its file. A listing with no file is removed."""
        if os.path.lexists(self._folder.record(name)):
            return index.has(name)
        index.remove(name)
        return False


def _has_lesser(index: Index, than: Standing, size: int) -> bool:
    """Whether records of a lower standing make up `size` bytes."""
    return sum(ref.size for ref, standing in index.lowest(size) if standing[:2] < than[:2]) >= size
