"""Choose what leaves the shared RAM tier.

Every process has a ranking of all the records, and a policy of its own. It replays the others' requests from the
journal, so it decides as one process with all the traffic would. A record whose latest use it has not heard of, such as
one from before it started, is ranked by that row's columns, as a block of unknown kind.
"""

import contextlib
import marshal
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import gt
from typing import Any, NamedTuple, cast

import numpy as np

from kvkeep.eviction.columns import view
from kvkeep.eviction.order import OVER, Run
from kvkeep.eviction.policy import UNKNOWN, Policy, Use, from_text, to_text
from kvkeep.eviction.ranking import Ranking, unshared
from kvkeep.tiers.shared_ram.file import LEARNT_BYTES
from kvkeep.tiers.shared_ram.journal import Journal
from kvkeep.tiers.shared_ram.table import Table, tag

_MOST_RUNS = 1024
"""If more records than this are adopted at once, neighbours in age share a run, which keeps that quick."""
_MARSHAL_VERSION = 4


class Request(NamedTuple):
    """The rows that a request uses, and their blocks' places in its prompt, ascending."""

    rows: list[int]
    places: list[int]
    own: list[int]
    """The positions of those that end on one of its pages."""
    heirs: list[tuple[int, int]]
    """Pairs of a new row and a shorter record that it is to replace."""


class Victims:
    """One process's order of eviction. Only `catch_up` and `keep_learnt` may be called without the lock."""

    def __init__(self, table: Table, journal: Journal, policy: Callable[[int], Policy]) -> None:
        self._table, self._journal, self._header = table, journal, table.header
        self.ranking = Ranking(policy(table.file.cap), table.file.cap)
        self.ranking.policy.restore(from_text(str(table.file.view("learnt")[: table.header.learnt], "latin-1")))
        self._serials, self._uses = np.zeros(0, np.int64), np.zeros(0, np.int64)
        """The two columns, as this process saw them last."""
        self._version = -1, -1, -1
        self._unheard: set[int] = set()
        """The records whose latest use has yet to be ranked."""
        self._untold: tuple[Any, ...] = ()

    def catch_up(self, *, has_lock: bool = False) -> None:
        """Hear of all that other processes have added, used and removed.

        Without the lock, a request may be on its way into the journal. Only a backlog is then ranked by its columns.
        """
        self._hear()
        if self._unheard and (has_lock or len(self._unheard) > _MOST_RUNS):
            rows, self._unheard = np.array(list(self._unheard)), set()
            if len(rows := rows[self._serials[rows] != 0]):
                self._adopt(rows)

    def note(self, use: Use, request: Request) -> None:
        """Rank a request's records, and the free rows that its new chunks may get. `tell` must follow."""
        table, ranking, clock = self._table, self.ranking, max(self.ranking.clock, self._header.clock)
        rows, places, own, heirs = request
        over = self._unshared([rows[at] for at in own], [places[at] for at in own]) if use.is_over else []
        chain = None if use.chain is None else array("q", map(tag, cast("Sequence[bytes]", use.chain)))
        self._apply(use._replace(chain=chain), clock, rows, places, over)
        for heir, shorter in heirs:
            ranking.inherit(heir, shorter)
        self._grow(self._header.rows)
        self._header.clock = self._uses[rows] = ranking.clock
        for row, place in zip(rows, places, strict=True):
            table.until[row], table.level[row] = ranking.hints(row)
            table.used[row], table.place[row] = ranking.clock, place
        fields = tuple(use._replace(chain=None, places=(), parents=()))
        lists = (array("i", numbers).tobytes() for numbers in (rows, places, over))
        self._untold = clock, fields, None if chain is None else chain.tobytes(), *lists

    def tell(self, added: list[int]) -> None:
        """Put the request into the journal, once its new chunks have their serials."""
        header = self._header
        self._journal.append(marshal.dumps((header.serial, *self._untold), _MARSHAL_VERSION))
        self._serials[added] = view(self._table.serial)[added]
        self._version = header.head, header.changes, self._version[2]

    def forget(self, row: int) -> None:
        if row in self.ranking:
            self.ranking.remove([row])
            self._serials[row] = 0

    def keep_learnt(self, now: float | None) -> None:
        """Leave what the policy has learnt for processes that start later, if that is due. None: it is now."""
        learnt = self.ranking.policy.export() if now is None else self.ranking.export_if_due(now)
        if learnt and len(text := to_text(learnt).encode()) <= LEARNT_BYTES:
            with contextlib.suppress(OSError):  # If two write at once, its checksum fails.
                self._table.file.reserve("learnt", 0, len(text))
                self._table.file.view("learnt")[: len(text)] = text
                self._header.learnt = len(text)

    def _hear(self) -> None:
        table, header, ranking = self._table, self._header, self.ranking
        if self._version == (version := (header.head, header.changes, header.hits)):
            return
        self._version, entries, count = version, self._journal.read(), header.rows
        serials, uses = view(table.serial)[:count].copy(), view(table.used)[:count].copy()
        self._grow(count)
        is_other = serials != self._serials
        ranking.remove(filter(ranking.__contains__, np.flatnonzero(is_other).tolist()))
        touched = np.flatnonzero((is_other | (uses != self._uses)) & (serials != 0))
        (unheard := self._unheard).update(touched.tolist())
        self._serials, self._uses = serials, uses
        for entry in entries:
            serial, clock, fields, chain, *lists = marshal.loads(entry)
            rows, places, over = (array("i", packed).tolist() for packed in lists)
            # A row with a later serial has been reused since.
            kept = [at for at, found in enumerate(serials[rows].tolist()) if 0 < found <= serial]
            rows, places = [rows[at] for at in kept], [places[at] for at in kept]
            use = Use(*fields)._replace(chain=None if chain is None else array("q", chain))
            self._apply(use, clock, rows, places, [row for row in over if 0 < serials[row] <= serial])
            unheard.difference_update(rows)
        for row in touched[(view(table.until)[touched] > time.time()) | (view(table.level)[touched] > 0)].tolist():
            if row not in unheard and any(map(gt, (table.until[row], table.level[row]), ranking.hints(row))):
                unheard.add(row)  # It has inherited hints.

    def _apply(self, use: Use, clock: int, rows: list[int], places: list[int], over: list[int]) -> None:
        ranking = self.ranking
        ranking.clock = max(ranking.clock, clock) + 2  # A hit that is only in the `used` column lies in between.
        if dropped := ranking.note(use, rows, places):
            ranking.sink(self._holding(dropped), ranking.clock)
        ranking.sink(over, ranking.clock, OVER)

    def _adopt(self, rows: np.ndarray) -> None:
        table, ranking = self._table, self.ranking
        until, level, used, place = (
            view(column)[rows] for column in (table.until, table.level, table.used, table.place)
        )
        until[until <= time.time()] = 0
        order = np.lexsort((place, -used, level, until))  # Of a run, the last goes first.
        rows, until, level, used = rows[order], until[order], level[order], used[order]
        ranking.clock = max(ranking.clock, int(used.max()))
        is_start = np.append(True, (until[1:] != until[:-1]) | (level[1:] != level[:-1]))
        ages = np.flatnonzero(used[1:] != used[:-1]) + 1
        is_start[ages[:: len(ages) // _MOST_RUNS + 1]] = True
        starts = np.flatnonzero(is_start)
        worths = ranking.policy.worths(np.full(len(starts), UNKNOWN), ranking.clock - used[starts])
        ranks = zip(until[starts].tolist(), level[starts].tolist(), worths.tolist(), used[starts].tolist(), strict=True)
        for members, rank in zip(np.split(rows, starts[1:]), ranks, strict=True):
            ranking.adopt(members.tolist(), Run(*rank, height=0, lapse=rank[3] + ranking.horizon))

    def _unshared(self, rows: list[int], places: list[int]) -> list[int]:
        """Of a conversation's records, those that no other sequence needs, the tail first."""
        table, followers = self._table, defaultdict(list)
        for row in self._with(table.parent, [table.last[row] for row in rows]):
            followers[table.part[row], table.parent[row]].append(row)
        return unshared(rows, places, lambda row: followers[table.part[row], table.last[row]])

    def _holding(self, blocks: Sequence[Hashable]) -> list[int]:
        """The records of these blocks in their order, each after the tails that follow it."""
        table, order = self._table, {block: at for at, block in enumerate(blocks)}
        ranks = {row: (order[table.parent[row]], 0) for row in self._with(table.parent, blocks)}
        ranks |= {row: (order[table.last[row]], 1) for row in self._with(table.last, blocks)}
        return sorted(ranks, key=ranks.__getitem__)

    def _with(self, column: memoryview, tags: Sequence[Hashable]) -> list[int]:
        """The records that have one of these tags in a column."""
        is_found = np.isin(view(column)[: len(self._serials)], np.array(tags, np.int64))
        return list(np.flatnonzero(is_found & (self._serials != 0)).tolist())

    def _grow(self, count: int) -> None:
        if more := count - len(self._serials):
            self._serials, self._uses = np.pad(self._serials, (0, more)), np.pad(self._uses, (0, more))
