"""The order in which one process evicts a tier's records. Records are small numbers, which the tier may reuse."""

import copy
import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush
from itertools import groupby
from typing import NamedTuple

import numpy as np

from kvkeep.eviction.columns import MASK, Rows, shards, view
from kvkeep.eviction.policy import UNKNOWN, Policy
from kvkeep.eviction.survival import Ints

OVER = -1 << 10
"""The level of a conversation that is over, which is below every priority."""
_SUNK = -1.0
"""The worth of a run that `sink` has made, which is below any that a policy gives."""
_SLICE = 16384
"""The most runs that are reviewed, or searched for their lowest, in one step."""
_FRONT = 128
"""How many of a slice's lowest runs are put into its heap at a time."""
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
    """The clock at which a level above 0 falls back to 0."""
    kind: int = UNKNOWN
    parent: int = -1
    """The record before its first one, as `Order._link` encodes it, or -1."""


class Order:
    """Finds the records that should be evicted next. It ranks runs: records that one request used, and that rank alike.

    A run is a row of a table, and each record holds only its run's number. A run's parent is the run before it in its
    prompt, and it never ranks above that: it starts with at least its records' old rank, and `review` then caps its
    worth at its parent's. To keep pauses short, no step handles more than a slice of the table.
    """

    def __init__(self) -> None:
        self.count = 0
        """How many records it holds."""
        self._run_of, self._removals = array("i"), array("i")
        """By record: its run or 0, and how often its number has been given up, which shows a link to it as stale."""
        self._rows = rows = Rows(reserved=1)  # Row 0 stands for no run.
        self._fields = [rows.column(code) for code in "dqdqqqqq"]
        self._until, self._level, self._worth, self._clock, _, self._lapse, self._kind, self._parent = self._fields
        self._serial, self._size, self._unread = rows.column(), rows.column("i"), rows.column("i")
        """By run: when it was made, how many records it still has, and how many members `lowest` has yet to pass."""
        self._members = shards()
        """By run: its records as it was made, packed. Those that have left are skipped when they are met."""
        self._made = 0
        self._has_hints = False
        self.unreviewed = 0
        self._basis = Policy(0), 0, 0
        """The latest review's policy and clock, and how many runs had been made when it began."""
        self._heaps: list[list[tuple[float, ...]]] = []
        self._bounds: list[tuple[float, ...]] = []
        """By slice: a heap of its lowest runs, and the rank up to which all of them are in it."""
        self._passed: dict[int, int] = {}
        """The runs in which busy records have been passed over, with what was unread before."""

    def __contains__(self, record: int) -> bool:
        return record < len(self._run_of) and self._run_of[record] > 0

    def run(self, record: int) -> Run:
        return self._read(self._run_of[record])

    def hints(self, record: int) -> tuple[float, int]:
        """Its time to be kept, and its level."""
        row = self._run_of[record]
        return self._until[row], self._level[row]

    def inherit(self, heir: int, record: int) -> None:
        """Pass a record's time and priority on to the longer one that replaces it."""
        run, old = self.run(heir), self.run(record)
        until, level, lapse = max(run.until, old.until), max(run.level, old.level), max(run.lapse, old.lapse)
        if (until, level) != (run.until, run.level):
            self._join(self._start(run._replace(until=until, level=level, lapse=lapse)), [heir])

    def sink(self, records: Iterable[int], clock: int, level: int | None = None) -> None:
        """Evict these first within their level, or within `level`, in this order. Times to keep them still hold."""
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
        """Up to `most` of the records to evict next, in order. Busy ones are skipped from now until `revisit`."""
        run_of = self._run_of
        while heap := min(filter(None, self._heaps), default=None):
            row = int(heap[0][-1])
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
            heappop(heap)
            self._unread[row] = 0
            if row not in self._passed:
                self._rows.free.append(row)
            if not heap:
                self._fill_heap(row // _SLICE)
        return []

    def revisit(self) -> None:
        """Note that records may have ceased to be busy."""
        while self._passed:
            row, unread = self._passed.popitem()
            if not self._unread[row]:
                self._queue(row, self._read(row))
            self._unread[row] = unread

    def start_review(self, policy: Policy, clock: int) -> None:
        """Begin to bring every rank up to date. Call `review` until `unreviewed` is 0; requests may come between."""
        self.unreviewed = len(self._heaps)
        # All slices must be valued alike, though the policy may fit anew meanwhile.
        self._basis = copy.copy(policy) if self.unreviewed > 1 else policy, clock, self._made

    def review(self, now: float) -> float:
        """Review one slice, and clear out its empty runs. Returns the earliest `until` that is still to come in it."""
        self.revisit()
        self.unreviewed = number = self.unreviewed - 1
        (policy, clock, made), rows = self._basis, self._clear_out(slice(number * _SLICE, (number + 1) * _SLICE))
        if policy.learns:
            self._revalue(rows, policy, clock, made)
        expiry = self._expire(rows, clock, now) if self._has_hints else math.inf
        self._fill_heap(number)
        return expiry

    def _clear_out(self, part: slice) -> Ints:
        """Give up the runs that have no records left. Returns the others."""
        unread = view(self._unread)
        rows = unread[part].nonzero()[0] + part.start
        is_live = view(self._size)[rows] > 0
        unread[emptied := rows[~is_live]] = 0
        self._rows.free.frombytes(emptied.tobytes())
        return np.compress(is_live, rows)

    def _revalue(self, rows: Ints, policy: Policy, clock: int, made: int) -> None:
        """Ask the policy what these runs and their ancestors are worth, and cap each at all of its own ancestors."""
        worth, above = view(self._worth), np.zeros(self._rows.size, np.int64)
        above[rows] = parents = self._parents(rows)
        if len(self._heaps) > 1:
            is_listed = np.zeros(len(above), np.bool_)
            is_listed[rows] = is_listed[0] = True
            while len(more := parents[~is_listed[parents]]):
                above[more] = parents = self._parents(more)
                is_listed[more] = True
            rows = is_listed.nonzero()[0][1:]
        due = rows[(worth[rows] != _SUNK) & (view(self._serial)[rows] <= made)]
        worth[due] = policy.worths(view(self._kind)[due], clock - view(self._clock)[due])
        for _ in range(len(rows).bit_length() + 1):  # Each round doubles the ancestors that have been compared.
            if not len(rows := rows[above[rows] > 0]):
                break
            parents = above[rows]
            worth[rows] = np.minimum(worth[rows], worth[parents])
            above[rows] = above[parents]

    def _parents(self, rows: Ints) -> Ints:
        """The parent of each of these runs, or 0."""
        links = view(self._parent)[rows]
        records = np.maximum(links, 0) & _LOW
        parents: Ints = view(self._run_of)[records] * (view(self._removals)[records] == links >> 32)
        return parents

    def _expire(self, rows: Ints, clock: int, now: float) -> float:
        until, level = view(self._until), view(self._level)
        level[rows[(level[rows] > 0) & (view(self._lapse)[rows] <= clock)]] = 0
        until[rows[until[rows] <= now]] = 0
        return float(until[rows].min(where=until[rows] > 0, initial=math.inf))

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
        """Group consecutive records by their run, which is 0 for new ones."""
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
        number = row // _SLICE
        while number >= len(self._heaps):
            self._heaps.append([])
            self._bounds.append((math.inf,))
        if len(self._heaps[number]) > 4 * _FRONT:
            self._fill_heap(number)
        if (rank := (*run[:5], self._serial[row], row)) <= self._bounds[number]:
            heappush(self._heaps[number], rank)

    def _fill_heap(self, number: int) -> None:
        """Select a slice's lowest runs, one field of the rank at a time."""
        columns = [view(column) for column in (*self._fields[:5], self._serial)]
        rows = view(self._unread)[number * _SLICE : (number + 1) * _SLICE].nonzero()[0] + number * _SLICE
        if is_partial := len(rows) > _FRONT:
            lower, wanted = [], _FRONT
            for column in columns:
                values = column[rows]
                if len(rows) > wanted and values.min() < values.max():
                    pivot = np.partition(values, wanted - 1)[wanted - 1]
                    lower.append(rows[values < pivot])
                    rows, wanted = rows[values == pivot], wanted - len(lower[-1])
            rows = np.concatenate([*lower, rows])
        heap = sorted(zip(*[column[rows].tolist() for column in columns], rows.tolist(), strict=True))
        self._heaps[number], self._bounds[number] = heap, heap[-1] if is_partial else (math.inf,)
