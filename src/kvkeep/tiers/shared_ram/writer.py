"""All that one process does under the index's lock: rank a request, evict for it, and clear waste away."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvkeep.eviction.columns import view
from kvkeep.eviction.policy import Policy, Use
from kvkeep.tiers.record import Header
from kvkeep.tiers.shared_ram.file import SPARE_ROWS
from kvkeep.tiers.shared_ram.journal import Journal
from kvkeep.tiers.shared_ram.locks import Locks
from kvkeep.tiers.shared_ram.space import Space
from kvkeep.tiers.shared_ram.table import Record, Table, tag
from kvkeep.tiers.shared_ram.victims import Request, Victims

PINNED = 1 << 62
"""Added to an owner's number if a device writes to its extents."""

_DMA_SECONDS = 1.0
"""A device may outlast its process's locks, so such an owner's unfinished extents wait this long after its death."""
_MOST_VICTIMS = 64
_MOST_REAPED = 256
"""Records in one turn, so that the index is never locked for long."""


class Chunk(NamedTuple):
    """One of a request's chunks. `part` is the table's number for it, and `is_wanted` says that it can be filled."""

    header: Header
    part: int
    is_wanted: bool


class Room(NamedTuple):
    """What a request has found and got, by the positions of its chunks."""

    new: dict[int, Record]
    held: set[int]
    is_short: bool
    evicted: int


class Writer:
    """`owner` is the byte that this process has locked, and `patience` how long it waits for the index."""

    def __init__(
        self, table: Table, locks: Locks, owner: int, policy: Callable[[int], Policy], patience: float
    ) -> None:
        self._table, self._locks, self._owner, self._policy, self._patience = table, locks, owner, policy, patience
        self._journal = Journal(table.file)
        self._lock = threading.Lock()
        self._victims: Victims | None = None
        """Made with the first request, since it takes memory and time in proportion to the tier."""
        self.space = Space(table)
        self._deaths: dict[int, float] = {}

    def follow(self) -> None:
        """Keep up with the journal between requests."""
        with self._lock:
            if self._victims is not None:
                self._victims.catch_up()

    def keep_learnt(self) -> None:
        if self._victims is not None and self._lock.acquire(timeout=self._patience):
            try:
                self._victims.keep_learnt(None)
            finally:
                self._lock.release()

    def make_room(self, chunks: Sequence[Chunk], use: Use, is_pinned: bool, is_awaited: bool) -> Room:
        """Note a request, and list the chunks that the tier lacks."""
        table = self._table
        with self._turn() as victims:
            self._reap(victims)
            covers = [table.locate(part, header.keys, use.request) for header, part, _ in chunks]
            holders = [[record for _, record, _ in pieces if record] for pieces in covers]
            held = {at for at, pieces in enumerate(covers) if len(pieces) == len(holders[at])}
            lacking = [at for at, chunk in enumerate(chunks) if at not in held and chunk.is_wanted and use.stores]
            spared = {record.row for records in holders for record in records}
            rows = dict(zip(lacking, self._free_rows(victims, len(lacking), spared), strict=False))
            victims.note(use, self._describe(chunks, holders, rows, use))
            if is_awaited and rows:
                spared |= {*rows.values(), *self._above(use)}
            new, evicted = self._place(victims, chunks, rows, self._owner + PINNED * is_pinned, spared)
            for at, (row, *_) in new.items():
                table.request[row], table.parent[row] = use.request, tag(use.parents[at] or b"")
                table.set_stamp(row, chunks[at].header.stamp, use.now)
            victims.tell([record.row for record in new.values()])
        with self._lock:
            victims.keep_learnt(use.now)
        ready = {at for at in held if all(table.ready[record.row] for record in holders[at])}
        return Room(new, ready, len(new) < len(lacking), evicted)

    def supersede(self, published: Iterable[tuple[Chunk, Record]]) -> None:
        """Remove the records whose pages all lie in one of these. Of two that are the same, the later goes."""
        table = self._table
        with self._turn() as victims:
            for (header, part, _), record in published:
                for place, key in enumerate(header.keys if table.ready[record.row] else ()):
                    for row, slot in table.holders(part, key):
                        if row == record.row or not table.ready[row]:
                            continue
                        pages = table.pages[row]
                        if slot - table.slot[row] == pages - 1 <= place:
                            is_earlier_twin = pages == record.pages and table.serial[row] < record.serial
                            self._discard(victims, record.row if is_earlier_twin else row)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Victims]:
        with self._lock:
            victims, self._victims = self._victims or Victims(self._table, self._journal, self._policy), None
            try:
                victims.catch_up()  # Most of it, before others have to wait.
                with self._locks.index(self._patience):
                    victims.catch_up(has_lock=True)
                    self.space.catch_up()
                    yield victims
            except OSError:
                self._victims = victims
                raise
            except BaseException:  # What it has derived from the table may be wrong now.
                self.space = Space(self._table)
                raise
            self._victims = victims

    def _describe(self, chunks: Sequence[Chunk], holders: list[list[Record]], new: dict[int, int], use: Use) -> Request:
        request, last = Request([], [], [], []), self._table.last
        for at, (chunk, records, place) in enumerate(zip(chunks, holders, use.places, strict=True)):
            ours = set(map(tag, chunk.header.keys)) if records and (use.is_over or at in new) else ()
            for record in records:
                if last[record.row] in ours:
                    request.own.append(len(request.rows))
                    request.heirs.extend([(new[at], record.row)] if at in new else [])
                request.rows.append(record.row)
            request.rows.extend([new[at]] if at in new else [])
            request.places.extend([place] * (len(records) + (at in new)))
        return request

    def _above(self, use: Use) -> list[int]:
        """The records that hints put above a request's own."""
        table = self._table
        until, level = (view(column)[: table.header.rows] for column in (table.until, table.level))
        suspects = np.flatnonzero((until > use.now) | (level > use.level)).tolist()
        return [row for row in suspects if use.yields_to(table.until[row], table.level[row])]

    def _free_rows(self, victims: Victims, count: int, spared: set[int]) -> list[int]:
        """Rows are scarce only if chunks are tiny or the file system is full. The lowest records then go."""
        while len(rows := self.space.free_rows(count) if count else []) < min(count, SPARE_ROWS // 8):
            if not (lowest := self._lowest(victims, count - len(rows), spared)):
                break
            for row in lowest:
                self._free(victims, row)
        return rows

    def _place(
        self, victims: Victims, chunks: Sequence[Chunk], rows: dict[int, int], owner: int, spared: set[int]
    ) -> tuple[dict[int, Record], int]:
        """Give new chunks room in their order, until one is worth the least of all that could go."""
        table, evicted = self._table, 0
        placed: dict[int, Record] = {}
        lowest: list[int] = []
        for at, row in rows.items():
            header, part, _ = chunks[at]
            record = None
            while row in victims.ranking and header.size <= table.file.cap:
                if record := self.space.add(row, part, header.keys, header.size, owner):
                    break
                if self.space.refusal and header.size > table.header.arena:  # No eviction could make room.
                    break
                lowest = lowest or self._lowest(victims, len(rows) - len(placed), spared)[::-1] or [row]
                if not table.serial[victim := lowest.pop()]:  # It is one of the new ones.
                    victims.forget(victim)
                else:
                    self._free(victims, victim)
                    evicted += 1
            if record is None:
                break
            placed[at] = record
        for at in rows.keys() - placed.keys():
            victims.forget(rows[at])
        return placed, evicted

    def _lowest(self, victims: Victims, count: int, spared: set[int]) -> list[int]:
        serials, is_busy = self._table.serial, self._is_busy
        victims.ranking.revisit()
        return victims.ranking.lowest(
            min(count, _MOST_VICTIMS), lambda row: row in spared or (serials[row] and is_busy(row))
        )

    def _is_busy(self, row: int) -> bool:
        return bool(self._table.owner[row] or self._table.lent[row] > time.time())

    def _reap(self, victims: Victims) -> None:
        """Free what has been given up, and what the dead were filling."""
        table, count, now = self._table, self._table.header.rows, time.monotonic()
        serials, owners, ready = (view(column)[:count] for column in (table.serial, table.owner, table.ready))
        rows = np.flatnonzero((serials != 0) & ((owners != 0) | (ready == 0))).tolist()
        others = {table.owner[row] % PINNED for row in rows} - {0, self._owner}
        self._deaths = {owner: self._deaths.get(owner, now) for owner in others if not self._locks.is_taken(owner)}
        waste = []
        for row in rows:
            is_pinned, owner = divmod(table.owner[row], PINNED)
            if owner in self._deaths and (table.ready[row] or now >= self._deaths[owner] + is_pinned * _DMA_SECONDS):
                table.owner[row] = 0
            if not self._is_busy(row) and not table.ready[row]:  # In this order: an owner publishes, then lets go.
                waste.append(row)
        for row in waste[:_MOST_REAPED]:
            self._free(victims, row)

    def _discard(self, victims: Victims, row: int) -> None:
        """Hide a record. If it is busy, it is freed later."""
        self._table.hide(row)
        if not self._is_busy(row):
            self._free(victims, row)

    def _free(self, victims: Victims, row: int) -> None:
        victims.forget(row)
        self.space.free(row)
