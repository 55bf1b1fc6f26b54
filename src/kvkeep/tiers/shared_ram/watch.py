"""Notice when pages leave the tier, whichever process has evicted them."""

from collections.abc import Callable, Sequence

import numpy as np

from kvkeep.core.keys import Key, split_keys
from kvkeep.eviction.columns import view
from kvkeep.tiers.base import Pages
from kvkeep.tiers.shared_ram.table import Table


class PageWatch:
    """Implements `Watch`. `table` gives the present table, and `part` its number for a part."""

    def __init__(self, table: Callable[[], Table | None], part: Callable[[str], int]) -> None:
        self._current, self._part = table, part
        self._table = table()
        self._changes = -1
        self._serials = np.zeros(0, np.int64)
        """By row: the record that holds some of the pages, or 0."""
        self._parts: dict[int, str] = {}
        self._keys: dict[int, bytes] = {}
        self._homeless: list[Pages] = []
        """Pages whose record has gone. A longer one may have them."""

    def add(self, part: str, keys: Sequence[Key]) -> list[Key]:
        self._follow_folder()
        found: list[Key] = []
        number = self._part(part)
        for key in keys:
            if self._table is not None and (record := self._table.find(number, key)):
                if (row := record.row) >= len(self._serials):
                    self._serials = np.pad(self._serials, (0, row + 1024 - len(self._serials)))
                if self._serials[row] not in (0, record.serial):
                    self._drop([row])
                found.append(key)
                self._serials[row], self._parts[row] = record.serial, part
                self._keys[row] = self._keys.get(row, b"") + key
        return found

    def lost(self) -> list[Pages]:
        self._follow_folder()
        if (table := self._table) is not None and self._changes != (changes := table.header.changes):
            self._changes, serials = changes, self._serials[: table.header.rows]
            is_gone = (serials != view(table.serial)[: len(serials)]) | (view(table.ready)[: len(serials)] == 0)
            self._drop(np.flatnonzero((serials != 0) & is_gone).tolist())
        lost = []
        while self._homeless:
            run = self._homeless.pop()
            kept = set(self.add(run.part, run.keys))
            if keys := [key for key in run.keys if key not in kept]:
                lost.append(Pages(run.part, keys))
        return lost

    def _follow_folder(self) -> None:
        if (table := self._current()) is not self._table:
            self._table, self._changes = table, -1
            self._drop(list(self._keys))

    def _drop(self, rows: list[int]) -> None:
        self._serials[rows] = 0
        self._homeless += [Pages(self._parts.pop(row), split_keys(self._keys.pop(row))) for row in rows]
