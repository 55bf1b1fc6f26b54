"""Ask one rank's tiers which pages they have: one after another, the nearest first, and each on its own threads."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kvkeep.core.hits import holes
from kvkeep.store.jobs import Found, LookupJob, Result
from kvkeep.store.transfer.copy_guard import CopyGuard
from kvkeep.store.transfer.resources import Resources
from kvkeep.store.transfer.task import Task
from kvkeep.tiers.base import Pages

_MOST_LOCATED = 1 << 15
"""Records whose places are kept for loads. Lookups that no load follows would otherwise add to them for ever."""


class LookupTask(Task):
    """Runs one `LookupJob`, and notes where each record is, for the load that follows."""

    def __init__(self, rank: Resources, job: LookupJob, report: Callable[[Result], None]) -> None:
        super().__init__(rank, job.seconds, report)
        self._job = job
        self._present = tuple(np.zeros(len(chunk.keys), np.bool_) for chunk in job.chunks)
        self._found = self._found_remotely = 0
        self._answer = CopyGuard(self._on_answered)

    def start(self) -> None:
        if (shared := self._rank.shared) is not None:
            with self._surviving():
                for chunk, present in zip(self._job.chunks, self._present, strict=True):
                    for run in shared.held(self._rank.part(chunk.group), chunk.keys):
                        present[run.start : run.stop] = True
        self._go_on(0)
        self._answer.finish()

    def stop(self, reason: str) -> None:
        self._give_up(reason)
        self._answer.shut()

    def _go_on(self, first: int) -> None:
        if not all(present.all() for present in self._present) and (number := self._readable_tier(first)) is not None:
            self._spawn(self._rank.tiers[number].readers, self._answer, partial(self._take_turn, number))

    def _take_turn(self, number: int) -> None:
        with self._surviving():
            self._ask(number)
        self._go_on(number + 1)

    def _ask(self, number: int) -> None:
        runs, flags, located = [], [], self._rank.located
        for chunk, present in zip(self._job.chunks, self._present, strict=True):
            for hole in holes(present):
                position = chunk.position and chunk.position.within(chunk.keys, hole)
                runs.append(Pages(self._rank.part(chunk.group), chunk.keys[hole.start : hole.stop], position))
                flags.append(present[hole.start : hole.stop])
        with self._reading(self._rank.tiers[number]) as tier:
            covers = tier.locate(runs)
        if len(located) > _MOST_LOCATED:
            located.clear()
        with self._answer.access():
            for (part, keys, _), present, pieces in zip(runs, flags, covers, strict=True):
                for run, ref, first in pieces:
                    if ref is not None:
                        present[run.start : run.stop] = True
                        located[part, keys[run[-1]]] = number, *ref, run[-1] - first, len(run)
            found = sum(map(np.count_nonzero, flags))
            self._found += found
            self._found_remotely += found * tier.is_shared
            if tier.is_degraded and found < sum(map(len, flags)):
                self._goes_without(tier.name)

    def _on_answered(self) -> None:
        self._report(Found(self._job.id, self._present, self._found_remotely / max(self._found, 1), self._counted()))
