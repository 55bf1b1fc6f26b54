"""Keep a folder's index in step with its files, and its files under the cap."""

import contextlib
import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from kvkeep.core.tier_stats import TierState, TierStats
from kvkeep.eviction.policy import Policy
from kvkeep.host.filesystems import free_space, is_full
from kvkeep.settings import MIN_DISK_SIZE
from kvkeep.tiers.base import Ref
from kvkeep.tiers.disk.arrivals import Arrivals
from kvkeep.tiers.disk.cap import Cap
from kvkeep.tiers.disk.database import Database, StandIn
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.disk.index import Index
from kvkeep.tiers.disk.recovery import admit, label, rebuild, reconcile
from kvkeep.tiers.disk.spread import Space
from kvkeep.tiers.disk.upkeep import Upkeep
from kvkeep.tiers.disk.victims import LEARNT, Victims

log = logging.getLogger("kvkeep")

T = TypeVar("T")

_STEP_RECORDS, _STEP_BYTES = 128, 256 << 20
"""The most that one transaction evicts to get down to a lower cap."""
_ARRIVAL_SECONDS = 0.1
"""How long the request that first hears of copied records waits for them to be listed."""
_EXPIRY_STEPS = 8
_UNWRITABLE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO


class FolderManager:
    """It repairs, trims and expires: a little at once, and the rest in the background."""

    def __init__(self, folder: Folder, cap: int | None, policy: Callable[[int], Policy], timeout: float) -> None:
        """It touches no file before `recover`. `cap` is the setting."""
        self._folder, self._policy, self._timeout = folder, policy, timeout
        self._cap = Cap(folder, cap, timeout)
        self.victims = Victims(policy, cap or MIN_DISK_SIZE)
        self.database = Database(folder, cap or MIN_DISK_SIZE, timeout)
        self._stand_in: StandIn | None = None
        self._upkeep = Upkeep(folder, self._on_upkeep_fault)
        self._arrivals = Arrivals(folder)
        self._recovering = threading.RLock()
        self._stats = TierStats()

    @property
    def readable(self) -> Database:
        return self._stand_in or self.database

    def recover(self) -> None:
        """Match the index to the files and the files to the cap, if need be. Long work goes on in the background."""
        with self._recovering:
            try:
                if self._stand_in is not None and is_full(self._folder.root):
                    raise OSError(errno.ENOSPC, f"{self._folder.root}: {os.strerror(errno.ENOSPC)}")
                self._match(self.database)
            except OSError as error:
                self._fall_back(error)
                raise
            if (stand_in := self._stand_in) is not None:
                self._stand_in = None
                stand_in.close()

    def query(self, question: Callable[[Index], T]) -> T:
        """Ask the index, or its stand-in if there is no room to open it."""
        self.meet_arrivals()
        try:
            with self.readable.reading() as index:
                return question(index)
        except OSError as error:
            if self._stand_in is not None or not self._fall_back(error):
                raise
        return self.query(question)

    def stats(self) -> TierStats:
        """As it was last seen. This does no I/O."""
        return self._stats._replace(state=TierState.DEGRADED) if self._stand_in else self._stats

    def space(self) -> Space:
        room = -self.query(self.excess)
        return (
            Space(0, 0)
            if is_full(self._folder.root)
            else Space(self._cap.current(), min(room, free_space(self._folder.root)))
        )

    def discard(self, names: Sequence[bytes]) -> None:
        for start in range(0, len(names), _STEP_RECORDS):
            with self.readable.writing() as index:
                for name in names[start : start + _STEP_RECORDS]:
                    self.delete(index, name)
                self.excess(index)

    def expire(self, before: float) -> None:
        """Delete the records that were saved before this time: a few at once, and the rest in the background."""

        def step() -> bool:
            self.discard(names := self.query(lambda index: index.labels.saved_before(before, _STEP_RECORDS)))
            return len(names) == _STEP_RECORDS

        if all(step() for _ in range(_EXPIRY_STEPS)) and self._upkeep.is_idle:
            self._upkeep.request(lambda: (None for _ in iter(step, False)))

    def remember(self, name: str, text: str) -> None:
        """Keep a short note for other processes. It lives in the index, so it can be lost at any time."""
        with self.database.writing() as index:
            index.add_note(name, text)
        self._trim_soon(self.database)

    def keep_learnt(self, now: float | None) -> None:
        if text := self.victims.learnt(now):
            with contextlib.suppress(OSError):
                self.remember(LEARNT, text)

    def meet_arrivals(self) -> None:
        """List the records that someone has copied into the folder."""
        if self._arrivals.poll():
            self._upkeep.request(self._admit, alone=False)
            self._upkeep.wait(_ARRIVAL_SECONDS)

    def resume_rebuild(self) -> None:
        """The process that began it may have ended."""
        if self._upkeep.is_idle:
            self._upkeep.request(self._rebuild)

    def excess(self, index: Index) -> int:
        """The bytes beyond the cap. It notes both figures for `stats`."""
        held = index.used() + self.database.overhead(index)
        self._stats = TierStats(used=held, cap=(cap := self._cap.current(held)))
        return held - cap

    def excess_for_writer(self, index: Index) -> int:
        """The excess, unless it is more than one step evicts. A writer then makes room only for itself."""
        if (excess := self.excess(index)) > 0 and sum(ref.size for ref in _step(index, excess)) < excess:
            self._upkeep.request(self._trim)
            return 0
        return excess

    def delete(self, index: Index, name: bytes) -> None:
        self._folder.delete(name)
        index.remove(name)
        self.victims.forget(name)

    def close(self) -> None:
        self._upkeep.close(time.monotonic() + self._timeout)
        self._arrivals.close()
        self.keep_learnt(None)
        for database in filter(None, (self.database, self._stand_in)):
            database.close()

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
        if not self.victims.suits(cap):
            self.victims = Victims(self._policy, cap)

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
                self.database.in_step = False
                self._stand_in = self._stand_in or StandIn(self._folder, MIN_DISK_SIZE, self._timeout)
                self._match(self._stand_in)
        return self._stand_in is not None

    def _on_upkeep_fault(self, error: OSError) -> None:
        log.info("The upkeep of %s has stopped (%s). The next request starts it again.", self._folder.root, error)
        self.readable.in_step = False
        self._fall_back(error)

    def _admit(self) -> Iterator[None]:
        if self.readable.drop_if_overwritten():
            self.recover()
        yield from admit(self._folder, self.readable, self._arrivals.take())
        yield from self._trim()

    def _rebuild(self) -> Iterator[None]:
        yield from rebuild(self._folder, self.database)
        yield from self._trim()

    def _label(self) -> Iterator[None]:
        yield from label(self._folder, self.database)
        yield from self._trim()

    def _trim_soon(self, database: Database) -> None:
        """Get down to the cap: at once if that takes one step, and otherwise in the background."""
        if self._trim_step(database):
            self._upkeep.request(self._trim)

    def _trim(self) -> Iterator[None]:
        while self._trim_step(self.readable):
            yield

    def _trim_step(self, database: Database) -> bool:
        """Evict towards the cap for one short transaction. Returns whether more must go."""
        with database.writing() as index:
            excess = self.excess(index) - index.unlisted()  # That is only an estimate, and of the oldest files.
            victims = _step(index, excess)
            for victim in victims:
                self.delete(index, victim.name)
            self.excess(index)
        if victims:
            database.shrink()
        return 0 < sum(victim.size for victim in victims) < excess


def _step(index: Index, excess: int) -> list[Ref]:
    return [ref for ref, _ in index.lowest(min(excess, _STEP_BYTES), _STEP_RECORDS)]
