"""The order in which one process evicts a tier's records. Records are small numbers, which the tier may reuse."""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from heapq import heapify, heappop, heappush
from itertools import groupby
from typing import NamedTuple

import numpy as np

from kvkeep.eviction.policy import UNKNOWN, Policy
from kvkeep.eviction.survival import Floats, Ints
from kvkeep.eviction.tables import MASK, Rows, shards, view

OVER = -1 << 10
"""A level below every priority."""
_SUNK = -1.0
_FRONT = 512
"""How many of the lowest runs are put into the heap at a time."""
_SLICE = 8192
"""Rows that numpy handles at once, so that its temporary arrays stay in the processor's cache."""
_LOW = (1 << 32) - 1


class Run(NamedTuple):
    """The rank of records that go together. The lowest goes first, by the first five fields."""

    until: float
    """The time until which to keep it, in seconds since the epoch, or 0."""
    level: int
    """The priority, less the default."""
    worth: float
    clock: int
    """When it was last used."""
    height: int
    """Its first block's place in the request, negated, so that a tail goes before its prefix."""
    lapse: int = 0
    """When a level above 0 ends."""
    kind: int = UNKNOWN
    parent: int = -1
    """A link to the record before it."""


class Order:
    """A table of runs, so that a request costs a row for each of its parts, and one number for each record.

    No run ranks above the one that it hangs on. A run that takes records over starts with at least their old rank,
    and `review` then caps each run's worth at its parent's. Only the lowest runs are in a heap.
    """

    def __init__(self) -> None:
        self.count = 0
        """How many records it holds."""
        self._run_of, self._removals = array("i"), array("i")
        """By record: its run or 0, and how often its number has been given up, which dates a link to it."""
        self._rows = rows = Rows(reserved=1)  # Row 0 stands for no run.
        self._fields = [rows.column(code) for code in "dqdqqqqq"]
        self._until, self._level, self._worth, self._clock, self._height, self._lapse = self._fields[:6]
        self._kind, self._parent = self._fields[6:]
        self._serial, self._size, self._unread = rows.column(), rows.column("i"), rows.column("i")
        """By run: when it was made, how many records it still has, and how many members `lowest` has yet to pass."""
        self._members = shards()
        """By run: its records as it was made, packed. Those that have left are skipped when they are met."""
        self._made = 0
        self._has_hints = False
        self._heap: list[tuple[float, ...]] = []
        self._bound: tuple[float, ...] = ()
        """Every run up to this rank is in the heap."""
        self._passed: dict[int, int] = {}
        """The runs in which busy records have been passed over, with what was unread before."""

    def __contains__(self, record: int) -> bool:
        return record < len(self._run_of) and self._run_of[record] > 0

    def run(self, record: int) -> Run:
        return self._read(self._run_of[record])

    def inherit(self, heir: int, record: int) -> None:
        """Pass a record's time and priority on to the longer one that replaces it."""
        run, old = self.run(heir), self.run(record)
        until, level, lapse = max(run.until, old.until), max(run.level, old.level), max(run.lapse, old.lapse)
        if (until, level) != (run.until, run.level):
            self._join(self._start(run._replace(until=until, level=level, lapse=lapse)), [heir])

    def sink(self, records: Iterable[int], clock: int, level: int | None = None) -> None:
        """Make these the next of their level to go, or of this one, in this order. Times to keep them still hold."""
        for at, (row, members) in enumerate(self._by_run(list(filter(self.__contains__, records)))):
            run = Run(
                self._until[row], self._level[row] if level is None else level, _SUNK, clock, at, self._lapse[row]
            )
            self._join(self._start(run), members[::-1])

    def remove(self, records: Iterable[int]) -> None:
        run_of, removals, sizes, count = self._run_of, self._removals, self._size, 0
        for record in records:
            if row := run_of[record]:
                run_of[record] = 0
                removals[record] += 1
                sizes[row] -= 1
                count += 1
        self.count -= count

    def lowest(self, most: int, is_busy: Callable[[int], object] | None = None) -> list[int]:
        """Some of the records that should go next, in order; none if all are busy. Those sit out until `revisit`."""
        run_of = self._run_of
        while self._heap or self._fill_heap():
            row = int(self._heap[0][-1])
            members = memoryview(self._members[row & MASK][row]).cast("i")
            while self._size[row] and (stop := self._unread[row]):
                start = max(stop - most - 16, 0)
                own = [record for record in members[start:stop].tolist()[::-1] if run_of[record] == row]
                if is_busy is not None and any(map(is_busy, own)):
                    self._passed.setdefault(row, stop)
                    own = [record for record in own if not is_busy(record)]
                if own:
                    return own[:most]
                self._unread[row] = start
            heappop(self._heap)
            self._unread[row] = 0
            if row not in self._passed:
                self._rows.free.append(row)
        return []

    def revisit(self) -> None:
        """Note that records may have ceased to be busy."""
        while self._passed:
            row, unread = self._passed.popitem()
            if not self._unread[row]:
                self._queue(row, self._read(row))
            self._unread[row] = unread

    def review(self, policy: Policy, clock: int, now: float) -> float:
        """Bring every rank up to date, and clear out empty runs. Returns when the next time to keep a run ends."""
        self.revisit()
        self._heap, self._bound = [], ()
        worth, unread, is_live = view(self._worth), view(self._unread), view(self._size) > 0
        emptied = ((unread > 0) > is_live).nonzero()[0]
        unread[emptied] = 0
        self._rows.free.frombytes(emptied.tobytes())
        if policy.learns:
            kinds, clocks = view(self._kind), view(self._clock)
            for start in range(0, len(worth), _SLICE):
                part = slice(start, start + _SLICE)
                fresh = policy.worths(kinds[part], clock - clocks[part])
                np.copyto(worth[part], fresh, where=worth[part] != _SUNK)
        self._cap_at_parents(worth, (is_live & (view(self._parent) >= 0)).nonzero()[0])
        if not self._has_hints:
            return math.inf
        until, level = view(self._until), view(self._level)
        level[(level > 0) & (view(self._lapse) <= clock)] = 0
        until[until <= now] = 0
        return float(until.min(where=is_live & (until > 0), initial=math.inf))

    def _cap_at_parents(self, worth: Floats, rows: Ints) -> None:
        """Each round doubles the number of ancestors that a run has been compared with."""
        if not len(rows):
            return
        links, above = view(self._parent)[rows], np.zeros(len(worth), np.int64)
        records = links & _LOW
        above[rows] = view(self._run_of)[records] * (view(self._removals)[records] == links >> 32)
        for _ in range(len(rows).bit_length() + 1):
            if not len(rows := rows[above[rows] > 0]):
                break
            parents = above[rows]
            worth[rows] = np.minimum(worth[rows], worth[parents])
            above[rows] = above[parents]

    def _lift(self, records: Sequence[int], places: Sequence[int], like: Run) -> int:
        """Add or renew one part of a request, which ranks as `like` at least. Returns its last run."""
        pieces: list[tuple[Run, list[int]]] = []
        at = 0
        for old, members in self._by_run(records):
            until, level, worth, clock, _, lapse, kind, parent = like
            if old:
                self._parent[old] = self._link(members[-1])
                if self._until[old] or self._level[old] > level:
                    until, level = max(until, self._until[old]), max(level, self._level[old])
                    lapse = max(lapse, self._lapse[old])
                worth = max(worth, self._worth[old])
            if at and (until, level) == pieces[-1][0][:2]:
                pieces[-1][1].extend(members)
            else:
                if at:
                    parent, worth = self._link(records[at - 1]), min(worth, pieces[-1][0].worth)
                elif parent >= 0:
                    worth = min(worth, self._worth[self._run_of[parent & _LOW]])
                pieces.append((Run(until, level, worth, clock, -places[at], lapse, kind, parent), members))
            at += len(members)
        for run, members in pieces:
            self._join(row := self._start(run), members)
        return row

    def _by_run(self, records: Sequence[int]) -> list[tuple[int, list[int]]]:
        """Consecutive records of the same run together, and likewise new ones."""
        try:
            return [(row, list(members)) for row, members in groupby(records, self._run_of.__getitem__)]
        except IndexError:
            for column in self._run_of, self._removals:
                column.frombytes(bytes(column.itemsize * (max(records) + 64 - len(column))))
            return self._by_run(records)

    def _link(self, record: int) -> int:
        return self._removals[record] << 32 | record

    def _read(self, row: int) -> Run:
        return Run(*[column[row] for column in self._fields])

    def _start(self, run: Run) -> int:
        row = self._rows.free.pop() if self._rows.free else self._rows.take(1)[0]
        for column, value in zip(self._fields, run, strict=True):
            column[row] = value
        self._serial[row] = self._made = self._made + 1
        self._has_hints |= run.until > 0 or run.level > 0
        self._queue(row, run)
        return row

    def _join(self, row: int, records: list[int]) -> None:
        """Give a new run its records."""
        if len(set(records)) < len(records):
            records = list(dict.fromkeys(records))
        run_of, sizes = self._run_of, self._size
        for record in records:
            sizes[run_of[record]] -= 1
            run_of[record] = row
        self.count -= sizes[0]
        sizes[0] = 0
        sizes[row] = self._unread[row] = len(records)
        self._members[row & MASK][row] = array("i", records).tobytes()

    def _queue(self, row: int, run: Run) -> None:
        if len(self._heap) > 4 * _FRONT:
            self._heap, self._bound = [], ()
        if (rank := (*run[:5], self._serial[row], row)) <= self._bound:
            heappush(self._heap, rank)

    def _fill_heap(self) -> bool:
        """Select the lowest runs, one field of the rank at a time. Returns whether there are any."""
        columns = [view(column) for column in (*self._fields[:5], self._serial)]
        rows, self._bound = view(self._unread).nonzero()[0], (math.inf,)
        if is_partial := len(rows) > _FRONT:
            lower, wanted = [], _FRONT
            for column in columns:
                values = column[rows]
                if values.min() < values.max():
                    pivot = np.partition(values, wanted - 1)[wanted - 1]
                    lower.append(rows[values < pivot])
                    rows, wanted = rows[values == pivot], wanted - len(lower[-1])
            rows = np.concatenate([*lower, rows])
        self._heap = list(zip(*[column[rows].tolist() for column in columns], rows.tolist(), strict=True))
        heapify(self._heap)
        if is_partial:
            self._bound = max(self._heap)
        return bool(self._heap)
