"""The moving half: it runs one rank's jobs on worker threads, and knows nothing of what the RAM tier holds."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from kvkeep.devices.base import Fence
from kvkeep.store.jobs import Ended, Found, JobId, Loaded, LoadJob, LookupJob, Result, SaveJob
from kvkeep.store.load_run import LoadRun
from kvkeep.store.lookup_run import LookupRun
from kvkeep.store.rank import Rank, Replica
from kvkeep.store.runs import CopyRun, Run
from kvkeep.store.save_run import SaveRun
from kvkeep.store.workers import Alarms
from kvkeep.tiers.base import Tier

log = logging.getLogger("kvkeep")

_NOTES = "notes"
_MAX_UNNOTED = 64
_NOTE_SECONDS = 1.0
"""The tiers hear of a hit after this long, or before the next save if that is sooner. Telling them at once would
compete for the GIL with the pass that computes the first token."""


class Mover:
    """`report` is called with each result, from any thread. The mover closes `tiers`.

    `shards` names this rank's share of each group that ranks split between them. Groups that it leaves out are the
    same on all ranks, and are stored once in a tier that they share.
    """

    def __init__(
        self,
        *,
        ram: int,
        tiers: Sequence[Tier],
        timeout: float,
        report: Callable[[Result], None],
        shards: Mapping[int, str] | None = None,
        replica: Replica | None = None,
    ) -> None:
        self._rank = Rank(ram, tiers, timeout, shards or {}, replica or Replica())
        self.pin, self.wait_for_pinning = self._rank.pin, self._rank.ram.settle
        self._report = report
        self._alarms = Alarms()
        self._runs: dict[JobId, Run] = {}
        self._ended = threading.Condition()
        self._note_delay = _NOTE_SECONDS if tiers else 0
        self._unnoted: list[LoadRun] = []

    def look_up(self, job: LookupJob) -> None:
        self._start(job.id, LookupRun(self._rank, job, self._relay))

    def copy(self, job: LoadJob | SaveJob, fence: Fence) -> None:
        """Start a load or a save. The compute thread records `fence` after the pages' last reader and writer."""
        run = self._copy_run(job, fence)
        if isinstance(job, SaveJob):
            self._note_uses()
            run.snapshot([keep.placement for keep in job.keeps if keep.placement])
        self._start(job.id, run)

    def refuse(self, job: LoadJob | SaveJob, fence: Fence, reason: str) -> None:
        """Answer a job without copying anything."""
        self._runs[job.id] = self._copy_run(job, fence)
        self.cancel(job.id, reason)

    def cancel(self, job: JobId, reason: str = "cancelled") -> None:
        """Start no more of a job's copies. Its results come when those in flight have ended."""
        if (run := self._runs.get(job)) is not None:
            run.stop(reason)

    def flush(self) -> None:
        """Wait until the jobs started so far have ended, or their deadlines have passed."""
        runs = dict(self._runs)
        deadline = max((run.deadline for run in runs.values()), default=0.0)
        with self._ended:
            self._ended.wait_for(lambda: runs.keys().isdisjoint(list(self._runs)), deadline - time.monotonic())

    def close(self) -> None:
        for job in list(self._runs):
            self.cancel(job)
        self._note_uses()
        self._rank.close()
        self._alarms.close()

    def _copy_run(self, job: LoadJob | SaveJob, fence: Fence) -> CopyRun:
        if isinstance(job, LoadJob):
            return LoadRun(self._rank, job, fence, self._relay)
        return SaveRun(self._rank, job, fence, self._relay)

    def _start(self, job: JobId, run: Run) -> None:
        self._runs[job] = run
        self._alarms.set(job, run.deadline, partial(self.cancel, job, "timeout"))
        run.start()

    def _note_later(self, run: LoadRun) -> None:
        self._unnoted.append(run)
        if not self._note_delay or len(self._unnoted) >= _MAX_UNNOTED:
            self._note_uses()
        elif len(self._unnoted) == 1:
            self._alarms.set(_NOTES, time.monotonic() + self._note_delay, self._note_uses)

    def _note_uses(self) -> None:
        with self._ended:
            runs, self._unnoted = self._unnoted, []
            for run in runs:
                run.note_use()

    def _relay(self, result: Result) -> None:
        if isinstance(result, Found | Loaded | Ended):
            self._alarms.clear(result.job)
            with self._ended:
                if isinstance(run := self._runs.pop(result.job), LoadRun):
                    self._note_later(run)
                self._ended.notify_all()
        try:
            self._report(result)
        except Exception:  # An engine's lease callback can raise. The job must still come to its end.
            log.exception("Reporting a result failed.")
