"""The free rows, slots and extents. Each process derives them from the table, so a kill cannot leave them wrong."""

import contextlib
from collections.abc import Sequence

import numpy as np

from kvkeep.core.extents import ALIGN, Extents, aligned
from kvkeep.eviction.columns import view
from kvkeep.tiers.shared_ram.table import Record, Table

_SERIAL, _OFFSET, _SIZE, _SLOT, _PAGES = range(5)


class Space:
    """All calls need the lock, and each turn at it starts with `catch_up`."""

    def __init__(self, table: Table) -> None:
        self._table, self._file = table, table.file
        self._columns = [view(column) for column in (table.serial, table.offset, table.size, table.slot, table.pages)]
        self._known = np.zeros((len(self._columns), 0), np.int64)
        """The table as this process saw it last."""
        self._turn = -1
        self._arena = Extents(self._file.cap)
        self._slots = Extents(self._file.geometry.slots * ALIGN)
        """It counts in units of `ALIGN`, which here stand for slots."""
        self._slots.take(ALIGN)
        self.refusal: OSError | None = None
        """Why the file system last gave no more memory."""

    def catch_up(self) -> None:
        header, last_turn = self._table.header, self._turn
        self._turn = header.turn
        if header.turn == last_turn + 1:
            return
        self._grow()
        rows = np.flatnonzero(self._known[_SERIAL] != self._columns[_SERIAL][: header.rows])
        old, new = self._known[:, rows], np.array([column[rows] for column in self._columns])
        self._known[:, rows] = new
        for fields, change in (old, Extents.give_back), (new, Extents.take_at):
            _, offsets, sizes, slots, pages = fields[:, fields[_SERIAL] != 0]
            for start, size in _joined(offsets, sizes + -sizes % ALIGN):
                change(self._arena, start, size)
            for start, size in _joined(slots * ALIGN, pages * ALIGN):
                change(self._slots, start, size)
        header.used = self._arena.used

    def free_rows(self, count: int) -> list[int]:
        """Up to `count` rows that hold no record."""
        rows = np.flatnonzero(self._known[_SERIAL] == 0)[1 : count + 1]
        if len(rows) < count:
            with contextlib.suppress(OSError):
                self._file.reserve_rows(self._table.header.rows + count - len(rows))
            self._grow()
            rows = np.flatnonzero(self._known[_SERIAL] == 0)[1 : count + 1]
        return list(rows.tolist())

    def add(self, row: int, part: int, keys: Sequence[bytes], size: int, owner: int) -> Record | None:
        """List a new record, if there is room for it as things are."""
        if (offset := self._arena.take(size)) is None:
            return None
        if (start := self._slots.take(len(keys) * ALIGN)) is not None:
            slot, header = start // ALIGN, self._table.header
            try:
                self._file.reserve_arena(offset + size)
                self._file.reserve_slots(slot + len(keys))
            except OSError as error:
                self.refusal = error
                self._slots.give_back(start, len(keys) * ALIGN)
            else:
                record = self._table.add(row, part, keys, slot, offset, size, owner)
                self._known[:, row] = record.serial, offset, size, slot, len(keys)
                header.used, header.top = self._arena.used, max(header.top, aligned(offset + size))
                return record
        self._arena.give_back(offset, size)
        return None

    def free(self, row: int) -> None:
        table = self._table
        table.free(row)
        self._known[_SERIAL, row] = 0
        self._arena.give_back(table.offset[row], table.size[row])
        self._slots.give_back(table.slot[row] * ALIGN, table.pages[row] * ALIGN)
        table.header.used = self._arena.used

    def _grow(self) -> None:
        if more := self._table.header.rows - self._known.shape[1]:
            self._known = np.pad(self._known, [(0, 0), (0, more)])


def _joined(starts: np.ndarray, sizes: np.ndarray) -> list[tuple[int, int]]:
    """The start and size of these ranges, ascending, with those that touch as one."""
    if not len(starts):
        return []
    starts, ends = np.sort(starts), np.sort(starts + sizes)
    is_gap = starts[1:] != ends[:-1]
    starts, ends = starts[np.append(True, is_gap)], ends[np.append(is_gap, True)]
    return list(zip(starts.tolist(), (ends - starts).tolist(), strict=True))
