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
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from kvkeep.core.cover import Piece
from kvkeep.core.keys import Key
from kvkeep.core.tier_stats import TierState, TierStats
from kvkeep.eviction.policy import Policy, Use
from kvkeep.host.filesystems import free_space, is_full
from kvkeep.host.memory import Bytes, allocate
from kvkeep.settings import MIN_DISK_SIZE
from kvkeep.tiers.base import Pages, Ref, Written
from kvkeep.tiers.disk.arrivals import Arrivals
from kvkeep.tiers.disk.cap import Cap
from kvkeep.tiers.disk.database import Database, StandIn
from kvkeep.tiers.disk.direct import Depth, read_into, write_all
from kvkeep.tiers.disk.folder import Folder, opened, remove, take_over
from kvkeep.tiers.disk.forks import close_in_children
from kvkeep.tiers.disk.index import INDEX_BYTES_A_PAGE, UNLISTED, Index, Standing, covering
from kvkeep.tiers.disk.recovery import admit, label, reap, rebuild, reconcile
from kvkeep.tiers.disk.spread import Space
from kvkeep.tiers.disk.upkeep import Upkeep
from kvkeep.tiers.disk.victims import LEARNT, Victims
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

_STEP_RECORDS, _STEP_BYTES = 128, 256 << 20
"""The most that one transaction evicts to get down to a lower cap."""
_ARRIVAL_SECONDS = 0.1
"""How long the request that first hears of copied records waits for them to be listed."""
_EXPIRY_STEPS = 8
_UNWRITABLE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO


class DiskTier:
    """Records as files in one folder, under a cap that all its processes share."""

    name = "disk"
    is_shared = is_degraded = False
    keeps_metadata = is_writable = True
    threads = 16, 16
    """The threads mostly wait, so their number follows the queue that a disk needs, not the cores."""

    def __init__(self, folder: Folder, cap: int | None, policy: Callable[[int], Policy], timeout: float) -> None:
        """It touches no file before `recover`. `cap` is the setting."""
        self.root = folder.root
        self._folder, self._policy, self._timeout = folder, policy, timeout
        self._cap = Cap(folder, cap, timeout)
        self._victims = Victims(policy, cap or MIN_DISK_SIZE)
        self._database = Database(folder, cap or MIN_DISK_SIZE, timeout)
        self._stand_in: StandIn | None = None
        self._upkeep = Upkeep(folder, self._on_upkeep_fault)
        self._arrivals = Arrivals(folder)
        self._recovering = threading.RLock()
        self._reads, self._writes = Depth(), Depth()
        self._stats = TierStats()
        self._writing: set[bytes] = set()
        """The records that this tier is writing. Their writers are alive, so their locks need no testing."""

    def recover(self) -> None:
        """Match the index to the files and the files to the cap, if need be. Long work goes on in the background."""
        with self._recovering:
            try:
                if self._stand_in is not None and is_full(self.root):
                    raise OSError(errno.ENOSPC, f"{self.root}: {os.strerror(errno.ENOSPC)}")
                self._match(self._database)
            except OSError as error:
                self._fall_back(error)
                raise
            if (stand_in := self._stand_in) is not None:
                self._stand_in = None
                stand_in.close()

    def locate(self, runs: Sequence[Pages]) -> list[list[Piece[Ref]]]:
        return self.query(lambda index: [covering(index, run.part, run.keys) for run in runs])

    def find(self, part: str, keys: Sequence[Key]) -> dict[Key, tuple[Ref, int]]:
        return self.query(lambda index: index.find(part, keys))

    def stats(self) -> TierStats:
        """As it was last seen. This does no I/O."""
        return self._stats._replace(state=TierState.DEGRADED) if self._stand_in else self._stats

    def space(self) -> Space:
        room = -self.query(self._excess)
        return Space(0, 0) if is_full(self.root) else Space(self._cap.current(), min(room, free_space(self.root)))

    def files(self, names: Sequence[bytes]) -> dict[bytes, tuple[int, int]]:
        """The device and inode of each of these records that is here."""
        return {name: (file.st_dev, file.st_ino) for name, file in self._folder.files(names)}

    def discard(self, names: Sequence[bytes]) -> None:
        for start in range(0, len(names), _STEP_RECORDS):
            with self._readable.writing() as index:
                for name in names[start : start + _STEP_RECORDS]:
                    self._delete(index, name)
                self._excess(index)

    def expire(self, before: float) -> None:
        """Delete the records that were saved before this time: a few at once, and the rest in the background."""

        def step() -> bool:
            self.discard(names := self.query(lambda index: index.labels.saved_before(before, _STEP_RECORDS)))
            return len(names) == _STEP_RECORDS

        if all(step() for _ in range(_EXPIRY_STEPS)) and self._upkeep.is_idle:
            self._upkeep.request(lambda: (None for _ in iter(step, False)))

    def query(self, question: Callable[[Index], T]) -> T:
        """Ask the index, or its stand-in if there is no room to open it."""
        self._meet_arrivals()
        try:
            with self._readable.reading() as index:
                return question(index)
        except OSError as error:
            if self._stand_in is not None or not self._fall_back(error):
                raise
        return self.query(question)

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
        self._meet_arrivals()
        with self._database.writing() as index:
            standings = self._victims.note(
                index, chunks, [self._holders(index, chunk) for chunk in chunks], use, branch
            )
            self._excess(index)
        self._keep_learnt(use.now if use else 0.0)
        return standings

    def write(
        self, header: Header, payload: Bytes, score: Standing, abandoned: threading.Event | None = None
    ) -> Written:
        """A caller that stops waiting sets `abandoned` before it lets the payload change."""
        head = allocate(head_length(header))
        size = len(head) + len(payload)
        with contextlib.ExitStack() as cleanup:
            with self._database.writing() as index:
                claims = index.claims()
                reap(self._folder, index, (claims | self._folder.partial_names()) - self._writing)
                if UNLISTED in claims and self._upkeep.is_idle:  # The process that began a rebuild may have ended.
                    self._upkeep.request(self._rebuild)
                owed = self._victims.begin(header.name)
                if header.name in index.claims():
                    return Written(True, 0)
                if self._exists(index, header.name):
                    if None in self._holders(index, header) and not index.is_foreign(header.name):
                        index.add(header, size, score)  # Its pointers were damaged.
                    return Written(True, 0)
                claim = Ref(header.name, size + len(header.keys) * INDEX_BYTES_A_PAGE)
                excess = self._excess_for_writer(index) + claim.size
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
            with self._database.writing() as index:
                os.rename(self._folder.partial(header.name), self._folder.record(header.name))
                for superseded in index.within(header) - {header.name}:
                    self._delete(index, superseded)
                index.unclaim(header.name)
                index.add(header, size, score)
                self._excess(index)
        return Written(True, len(victims))

    def recall(self, name: str) -> str | None:
        return self.query(lambda index: index.note(name))

    def remember(self, name: str, text: str) -> None:
        """Keep a short note for other processes. It lives in the index, so it can be lost at any time."""
        with self._database.writing() as index:
            index.add_note(name, text)
        self._trim_soon(self._database)

    def close(self) -> None:
        self._upkeep.close(time.monotonic() + self._timeout)
        self._arrivals.close()
        self._keep_learnt(None)
        for database in filter(None, (self._database, self._stand_in)):
            database.close()

    @property
    def _readable(self) -> Database:
        return self._stand_in or self._database

    def _set_up(self, database: Database) -> None:
        """Create what is missing of the folder and its index, and follow its cap."""
        if not self._folder.exists():
            self._folder.create()
            database.in_step = False
        with database.writing():  # Notices an index that was deleted or replaced.
            pass
        if not database.in_step:
            self._cap.settle()
        database.resize(cap := self._cap.current())
        if not self._victims.suits(cap):
            self._victims = Victims(self._policy, cap)

    def _match(self, database: Database) -> None:
        self._set_up(database)
        if database.in_step:
            return
        database.in_step = True  # First, so that losing the index meanwhile clears it again.
        try:
            self._arrivals.watch()
            if reconcile(self._folder, database):
                chore = self._rebuild if database.is_shared else partial(rebuild, self._folder, database)
                self._upkeep.request(chore, alone=database.is_shared)
            self._trim_soon(database)
            with database.reading() as index:
                if database.is_shared and index.labels.count_missing():
                    self._upkeep.request(self._label)
        except BaseException:
            database.in_step = False
            raise

    def _fall_back(self, error: OSError) -> bool:
        """If the error is a lack of room, serve the records through a stand-in. Returns whether there is one."""
        with self._recovering, contextlib.suppress(OSError):
            if error.errno in _UNWRITABLE and self._folder.records.is_dir():
                self._database.in_step = False
                self._stand_in = self._stand_in or StandIn(self._folder, MIN_DISK_SIZE, self._timeout)
                self._match(self._stand_in)
        return self._stand_in is not None

    def _on_upkeep_fault(self, error: OSError) -> None:
        log.info("The upkeep of %s has stopped (%s). The next request starts it again.", self.root, error)
        self._readable.in_step = False
        self._fall_back(error)

    def _meet_arrivals(self) -> None:
        if self._arrivals.poll():
            self._upkeep.request(self._admit, alone=False)
            self._upkeep.wait(_ARRIVAL_SECONDS)

    def _admit(self) -> Iterator[None]:
        if self._readable.drop_if_overwritten():
            self.recover()
        yield from admit(self._folder, self._readable, self._arrivals.take())
        yield from self._trim()

    def _rebuild(self) -> Iterator[None]:
        yield from rebuild(self._folder, self._database)
        yield from self._trim()

    def _label(self) -> Iterator[None]:
        yield from label(self._folder, self._database)
        yield from self._trim()

    def _keep_learnt(self, now: float | None) -> None:
        if text := self._victims.learnt(now):
            with contextlib.suppress(OSError):
                self.remember(LEARNT, text)

    def _unlist(self, index: Index, newcomer: bytes, excess: int) -> list[Ref]:
        """Unlist up to `excess` bytes of records that are worth less than the newcomer. Their files are left."""
        victims = []
        can_fit = excess <= index.used()
        while can_fit and excess > 0 and (victim := self._victims.choose(index, newcomer)) is not None:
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
            self._database.in_step = False  # Someone has removed a folder.
            raise
        self._writing.add(name)
        with close_in_children(fd):
            try:
                yield fd
            except BaseException as error:
                remove(self._folder.partial(name))  # The next writer drops the claim.
                self._database.in_step &= not isinstance(error, FileNotFoundError)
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
        with self._readable.writing() as index:
            if isinstance(error, MissingRecordError):
                self._exists(index, ref.name)
            elif isinstance(error, NewerFormatError):
                log.info("Left %s alone: %s.", path, error)
                index.add_foreign(Ref(ref.name, os.path.getsize(path)))
            elif index.has(ref.name):
                log.warning("Dropped the damaged record %s: %s.", path, error)
                self._delete(index, ref.name)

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

    def _excess(self, index: Index) -> int:
        """The bytes beyond the cap. It notes both figures for `stats`."""
        held = index.used() + self._database.overhead(index)
        self._stats = TierStats(used=held, cap=(cap := self._cap.current(held)))
        return held - cap

    def _excess_for_writer(self, index: Index) -> int:
        """The excess, unless it is more than one step evicts. A writer then makes room only for itself."""
        if (excess := self._excess(index)) > 0 and sum(ref.size for ref in _step(index, excess)) < excess:
            self._upkeep.request(self._trim)
            return 0
        return excess

    def _trim_soon(self, database: Database) -> None:
        """Get down to the cap: at once if that takes one step, and otherwise in the background."""
        if self._trim_step(database):
            self._upkeep.request(self._trim)

    def _trim(self) -> Iterator[None]:
        while self._trim_step(self._readable):
            yield

    def _trim_step(self, database: Database) -> bool:
        """Evict towards the cap for one short transaction. Returns whether more must go."""
        with database.writing() as index:
            excess = self._excess(index) - index.unlisted()  # That is only an estimate, and of the oldest files.
            victims = _step(index, excess)
            for victim in victims:
                self._delete(index, victim.name)
            self._excess(index)
        if victims:
            database.shrink()
        return 0 < sum(victim.size for victim in victims) < excess

    def _delete(self, index: Index, name: bytes) -> None:
        self._folder.delete(name)
        index.remove(name)
        self._victims.forget(name)


def _step(index: Index, excess: int) -> list[Ref]:
    return [ref for ref, _ in index.lowest(min(excess, _STEP_BYTES), _STEP_RECORDS)]


def _has_lesser(index: Index, than: Standing, size: int) -> bool:
    """Whether records of a lower standing make up `size` bytes."""
    return sum(ref.size for ref, standing in index.lowest(size) if standing[:2] < than[:2]) >= size
