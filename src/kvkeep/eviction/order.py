"""The order in which one process evicts a tier's records."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from heapq import heapify, heappop, heappush
from typing import Generic, TypeVar

from kvkeep.eviction.policy import UNKNOWN, Part, Policy

R = TypeVar("R", bound=Hashable)

Rank = tuple[float, int, float, int, int]
"""The lowest goes first: by the time until which to keep it, level, worth, last use, and place from the end."""

OVER = -1 << 10
"""A level below every priority."""
_SUNK = -1.0


@dataclass(eq=False, slots=True)
class Run(Generic[R]):
    """Records that go together, the last first. Those that have moved to another run are skipped when they are met."""

    until: float
    """Seconds since the epoch, or 0."""
    level: int
    """The priority, less the default."""
    lapse: int
    """When a level above 0 ends."""
    worth: float
    clock: int
    place: int
    kind: int = UNKNOWN
    parent: R | None = None
    records: list[R] = field(default_factory=list)


class Order(Generic[R]):
    """A heap of runs, so that a request costs a few steps of the heap and a dictionary entry for each record.

    No run ranks above the one that it hangs on. A run that takes records over starts with at least their old rank,
    and `review` then caps each run's worth at its parent's.
    """

    def __init__(self) -> None:
        self.runs: dict[R, Run[R]] = {}
        self._heap: list[tuple[float, int, float, int, int, int, Run[R]]] = []
        self._passed: list[tuple[R, Run[R]]] = []
        self._serials = itertools.count()

    @property
    def heap_size(self) -> int:
        return len(self._heap)

    def lift(self, records: Sequence[R], places: Sequence[int], part: Part, like: Run[R]) -> Run[R]:
        """Add or renew one part of a request. `like` has the request's standing, and the record before the part."""
        run, at = like, 0
        for old, group in itertools.groupby(records, self.runs.get):
            members = list(group)
            until, level, lapse, worth = like.until, like.level, like.lapse, part.worth
            if old is not None:
                old.parent = members[-1]
                if old.until or old.level > level:
                    until, level, lapse = max(until, old.until), max(level, old.level), max(lapse, old.lapse)
                if old.worth > worth:
                    worth = old.worth
            if at and worth > run.worth:
                worth = run.worth
            if not at or until != run.until or level != run.level:
                parent = records[at - 1] if at else like.parent
                if not at and (above := self.runs.get(parent)) is not None:  # type: ignore[arg-type]
                    worth = min(worth, above.worth)
                run = self._push(Run(until, level, lapse, worth, like.clock, places[at], part.kind, parent, []))
            self._join(run, members)
            at += len(members)
        return run

    def follow(self, records: Sequence[R], place: int, last: Run[R]) -> None:
        """Add records right behind a run, whatever has happened since it was made."""
        if new := [record for record in records if record not in self.runs]:
            self._join(self._push(replace(last, place=max(place, last.place + 1), records=[])), new)

    def inherit(self, heir: R, record: R) -> None:
        """Pass a record's time and priority on to the longer one that replaces it."""
        run, old = self.runs[heir], self.runs[record]
        until, level, lapse = max(run.until, old.until), max(run.level, old.level), max(run.lapse, old.lapse)
        if (until, level) != (run.until, run.level):
            self._join(self._push(replace(run, until=until, level=level, lapse=lapse, records=[])), [heir])

    def sink(self, records: Iterable[R], clock: int, level: int | None = None) -> None:
        """Make these the next of their level to go, or of this one, in this order. Times to keep them still hold."""
        listed = [record for record in records if record in self.runs]
        for at, (old, group) in enumerate(itertools.groupby(listed, self.runs.__getitem__)):
            run: Run[R] = Run(old.until, old.level if level is None else level, old.lapse, _SUNK, clock, -at)
            self._join(self._push(run), list(group)[::-1])

    def remove(self, record: R) -> None:
        self.runs.pop(record, None)

    def lowest(self, is_busy: Callable[[R], object]) -> R | None:
        """The record that should go next. Busy ones sit out until `revisit`."""
        heap = self._heap
        while heap:
            run = heap[0][-1]
            records = run.records
            while records:
                record = records[-1]
                if self.runs.get(record) is run:
                    if not is_busy(record):
                        return record
                    self._passed.append((record, run))
                records.pop()
            heappop(heap)
        return None

    def rank(self, record: R) -> Rank:
        run = self.runs[record]
        return run.until, run.level, run.worth, run.clock, -run.place

    def revisit(self) -> None:
        """Note that records may have ceased to be busy."""
        while self._passed:
            record, run = self._passed.pop()
            if not run.records:
                self._push(run)
            run.records.append(record)

    def trim(self, count: int) -> None:
        """Evict until `count` records are left, where none is busy."""
        runs, heap = self.runs, self._heap
        while (excess := len(runs) - count) > 0:
            run = heap[0][-1]
            for record in run.records[-excess:]:
                if runs.get(record) is run:
                    del runs[record]
            del run.records[-excess:]
            if not run.records:
                heappop(heap)

    def review(self, policy: Policy, clock: int, now: float) -> float:
        """Bring every rank up to date. It takes a step for each run, and clears out those that have emptied.

        Returns when the next time to keep a run ends.
        """
        self.revisit()
        run_of, live = self.runs.get, {}
        for item in self._heap:
            run = item[-1]
            records = run.records
            if records and (run_of(records[0]) is not run or run_of(records[-1]) is not run):
                run.records = records = [record for record in records if run_of(record) is run]
            if records:
                live[run] = (-run.clock, run.place)
        runs = sorted(live, key=live.__getitem__)
        worths = policy.worths([run.kind for run in runs], [clock - run.clock for run in runs])
        for run, worth in zip(runs, worths, strict=True):
            above = run_of(run.parent)  # type: ignore[arg-type]
            if run.worth != _SUNK:
                run.worth = worth if above is None or worth < above.worth else above.worth
            if run.until and run.until <= now:
                run.until = 0
            if run.level > 0 and run.lapse <= clock:
                run.level = 0
        serials = self._serials
        self._heap = [(r.until, r.level, r.worth, r.clock, -r.place, next(serials), r) for r in runs]
        heapify(self._heap)
        return min((run.until for run in runs if run.until), default=math.inf)

    def _push(self, run: Run[R]) -> Run[R]:
        heappush(self._heap, (run.until, run.level, run.worth, run.clock, -run.place, next(self._serials), run))
        return run

    def _join(self, run: Run[R], records: list[R]) -> None:
        run.records += records
        self.runs.update(dict.fromkeys(records, run))
