"""The shared RAM tier as one store sees it. It follows the folder to a new file when the old one is cleared."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvkeep.core.digests import Key, digest
from kvkeep.core.tier_stats import TierState, TierStats
from kvkeep.eviction.columns import view
from kvkeep.eviction.policy import Policy, Use
from kvkeep.host.memory import PIECE, Pinner, Pinning
from kvkeep.host.sizes import format_size
from kvkeep.tiers.base import Claim, Loan, MemoryTier, Pages, Watch
from kvkeep.tiers.health import RestingError
from kvkeep.tiers.record import Header
from kvkeep.tiers.shared_ram.attachment import ArenaLoan, Attachment
from kvkeep.tiers.shared_ram.contents import erase_rows
from kvkeep.tiers.shared_ram.file import TierFile
from kvkeep.tiers.shared_ram.folder import problem_with
from kvkeep.tiers.shared_ram.table import Table
from kvkeep.tiers.shared_ram.watch import PageWatch
from kvkeep.tiers.shared_ram.writer import Chunk

log = logging.getLogger("kvkeep")

_LOOK_SECONDS = 0.25
"""How often its thread looks at the folder and the journal."""
_QUIET_SECONDS = 600
"""A warning of one kind is not repeated for this long."""
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Options(NamedTuple):
    """What the settings say about a store's use of the tier."""

    cap: int
    """For a file that the store has to make."""
    policy: Callable[[int], Policy]
    patience: float
    """How long a save waits for the index."""
    key_id: str
    """Stores with different keys never hit each other's chunks."""
    max_age: float | None


class SharedRamTier(MemoryTier):
    """It never blocks in the kernel, so it needs no threads to keep a deadline. Its one thread tidies up."""

    name = "ram"

    def __init__(self, folder: Path, options: Options) -> None:
        self._folder, self._options, self._cap = folder, options, options.cap
        self._pinning = Pinning()
        self._parts: dict[str, int] = {}
        self._lock = threading.Lock()
        self._attachment: Attachment | None = None
        self._former: list[Attachment] = []
        """Unpinning is slow, so these are left to the thread."""
        self._maps_ahead = False
        self._state = TierState.OK
        self._warned: dict[type, float] = {}
        self._closing = threading.Event()
        try:
            self._current(creates=True)
            self._expire()
        except OSError as error:
            self._state = TierState.DOWN
            self._warn(error)
        self._thread = threading.Thread(target=self._look_after, name="kvkeep-ram", daemon=True)
        self._thread.start()

    @property
    def capacity(self) -> int:
        return self._cap

    @property
    def identity(self) -> str:
        with contextlib.suppress(OSError):
            status = self._folder.stat()
            return f"{_BOOT_ID.read_text().strip()} {status.st_dev} {status.st_ino}"
        return f"{os.uname().nodename} {self._folder}"

    def stats(self) -> TierStats:
        attachment = self._attachment
        return TierStats(self._state, attachment.file.header.used if attachment else 0, self._cap)

    def table(self) -> Table | None:
        """The index of the folder's present file, if it has one that can be used."""
        try:
            attachment = self._current()
        except OSError:
            return None
        return attachment.table if attachment else None

    def part(self, name: str) -> int:
        """The table's number for a part."""
        if name not in self._parts:
            self._parts[name] = int.from_bytes(digest(name, self._options.key_id)[:8], "little", signed=True)
        return self._parts[name]

    def held(self, part: str, keys: Sequence[Key]) -> list[range]:
        runs: list[range] = []
        for pages, record, _ in table.locate(self.part(part), keys) if (table := self.table()) else ():
            if record is not None:
                runs.append(range(runs.pop().start, pages.stop) if runs and runs[-1].stop == pages.start else pages)
        return runs

    def borrow(self, runs: Sequence[Pages], seconds: float) -> Loan | None:
        if not ((attachment := self._attachment) and attachment.enter()):
            self.table()
            if not ((attachment := self._attachment) and attachment.enter()):
                return None
        covers = [attachment.table.locate(self.part(run.part), run.keys) for run in runs]
        return ArenaLoan(attachment, covers, seconds)

    def claim(
        self,
        chunks: Sequence[Header],
        use: Use,
        pinner: Pinner | None,
        wanted: Sequence[bool] | None = None,
        *,
        is_awaited: bool = False,
    ) -> Claim:
        wanted = [True] * len(chunks) if wanted is None else wanted
        listed = [Chunk(chunk, self.part(chunk.part), flag) for chunk, flag in zip(chunks, wanted, strict=True)]
        with contextlib.ExitStack() as on_failure:
            try:
                if not ((attachment := self._current(creates=any(wanted))) and attachment.enter()):
                    raise RestingError("it has been cleared")
                on_failure.callback(attachment.leave)
                claim = attachment.claim(listed, use, pinner, is_awaited)
            except OSError as error:
                if not isinstance(error, RestingError):
                    self._state = TierState.DEGRADED if self._attachment else TierState.DOWN
                    self._warn(error)
                resting = RestingError(str(error))
                resting.tier = self.name
                raise resting from None
            on_failure.pop_all()
        self._state = TierState.OK
        if (refusal := attachment.writer.space.refusal) and self._is_due(MemoryTier):
            log.warning(
                "The shared RAM tier in %s gets %s of its %s (%s). Make its file system larger, or set a smaller ram.",
                *(self._folder, format_size(attachment.file.header.arena), format_size(self._cap), refusal.strerror),
            )
        attachment.writer.space.refusal = None
        return claim

    def spare(self, part: str, keys: Sequence[Key], seconds: float) -> None:
        if table := self.table():
            for _, record, _ in table.locate(self.part(part), keys):
                if record is not None:
                    table.lent[record.row] = time.time() + seconds

    def watch(self) -> Watch:
        return PageWatch(self.table, self.part)

    def prepare(self, pinner: Pinner | None, *, is_whole: bool = False) -> None:
        if attachment := self._attachment:
            attachment.prepare(self._cap if is_whole else attachment.file.header.top + PIECE, pinner)

    def map_ahead(self) -> None:
        self._maps_ahead = True

    def settle(self) -> None:
        if attachment := self._attachment:
            attachment.memory.settle()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            attachment, self._attachment = self._attachment, None
        self._thread.join()
        if attachment is not None:
            attachment.writer.keep_learnt()
            self._former.append(attachment)
        self._let_go()

    def _current(self, *, creates: bool = False) -> Attachment | None:
        if (attachment := self._attachment) is not None and attachment.file.is_current():
            return attachment
        with self._lock:
            if self._attachment is attachment and not self._closing.is_set():
                self._attachment = None
                self._former += [attachment] if attachment else []
                if creates and (problem := problem_with(self._folder)):  # It may have been unmounted.
                    raise OSError(problem.detail.rstrip("."))
                if file := TierFile.open_or_create(self._folder, self._cap) if creates else TierFile.open(self._folder):
                    self._attachment = Attachment(file, self._options.policy, self._options.patience, self._pinning)
                    self._cap = file.cap
            return self._attachment

    def _look_after(self) -> None:
        while not self._closing.wait(_LOOK_SECONDS):
            try:
                self._look()
            except Exception:
                log.exception("Following the shared RAM tier failed.")

    def _look(self) -> None:
        self.table()
        self._let_go()
        with contextlib.suppress(OSError):
            self._expire()
        if attachment := self._attachment:
            attachment.writer.follow()
            while self._maps_ahead and not self._closing.is_set() and attachment.map_ahead():
                pass

    def _expire(self) -> None:
        if (age := self._options.max_age) is not None and (attachment := self._attachment):
            table = attachment.table
            count = table.header.rows
            serials, saved, erased = (view(column)[:count] for column in (table.serial, table.saved, table.erased))
            if rows := np.flatnonzero((serials != 0) & (saved < time.time() - age) & (erased == 0)).tolist():
                erase_rows(table, rows, self._options.patience)

    def _let_go(self) -> None:
        while self._former:
            self._former.pop().close()

    def _warn(self, error: OSError) -> None:
        if self._is_due(type(error)):
            log.warning(
                "Saves go without the shared RAM tier in %s for now: %s.", self._folder, error.strerror or error
            )

    def _is_due(self, kind: type) -> bool:
        if is_due := (now := time.monotonic()) > self._warned.get(kind, -math.inf) + _QUIET_SECONDS:
            self._warned[kind] = now
        return is_due
