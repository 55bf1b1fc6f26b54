"""Ask one rank's tiers which pages they have."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from kvkeep.core.hits import holes
from kvkeep.store.gate import Gate
from kvkeep.store.jobs import Found, LookupJob, Result
from kvkeep.store.rank import Rank, WatchedTier
from kvkeep.store.runs import Run
from kvkeep.tiers.base import Pages


class LookupRun(Run):
    def __init__(self, rank: Rank, job: LookupJob, report: Callable[[Result], None]) -> None:
        super().__init__(rank, job.seconds, report)
        self._job = job
        self._present = tuple(np.zeros(len(chunk.keys), np.bool_) for chunk in job.chunks)
        self._pages: Counter[str] = Counter()
        self._answer = Gate(lambda: report(Found(job.id, self._present, self._pages, self._counted())))

    def start(self) -> None:
        self._try_tiers(self._answer, self._ask, lambda: all(present.all() for present in self._present))
        self._answer.finish()

    def stop(self, reason: str) -> None:
        self._give_up(reason)
        self._answer.shut()

    def _ask(self, watched: WatchedTier) -> None:
        runs, flags = [], []
        for chunk, present in zip(self._job.chunks, self._present, strict=True):
            for hole in holes(present):
                runs.append(Pages(self._rank.part(chunk.group), chunk.keys[hole.start : hole.stop]))
                flags.append(present[hole.start : hole.stop])
        with self._reading(watched) as tier:
            covers = tier.locate(runs)
        with self._answer.passage():
            for present, pieces in zip(flags, covers, strict=True):
                for run, ref, _ in pieces:
                    if ref is not None:
                        present[run.start : run.stop] = True
            self._pages[tier.name] = found = sum(map(np.count_nonzero, flags))
            if tier.is_degraded and found < sum(map(len, flags)):
                self._goes_without(tier.name)
