"""Ask one rank's tiers which pages they have."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kvkeep.store.gate import Gate
from kvkeep.store.jobs import Found, LookupJob, Result
from kvkeep.store.rank import Rank, WatchedTier
from kvkeep.store.runs import Run


class LookupRun(Run):
    def __init__(self, rank: Rank, job: LookupJob, report: Callable[[Result], None]) -> None:
        super().__init__(rank, job.seconds, report)
        self._job = job
        self._present = tuple(np.zeros(len(chunk.keys), np.bool_) for chunk in job.chunks)
        self._answer = Gate(lambda: report(Found(job.id, self._present, self._counted())))

    def start(self) -> None:
        for watched in self._rank.tiers:
            if watched.reads.available():
                self._spawn(self._rank.readers, self._answer, partial(self._ask, watched))
            else:
                self._fault("rested")
        self._answer.finish()

    def stop(self, reason: str) -> None:
        self._fault(reason)
        self._answer.shut()

    def _ask(self, watched: WatchedTier) -> None:
        for chunk, present in zip(self._job.chunks, self._present, strict=True):
            with watched.reads.watch():
                found = watched.tier.find(self._rank.part(chunk.group), chunk.keys)
            with self._answer.passage(), self._lock:
                present |= [key in found for key in chunk.keys]
