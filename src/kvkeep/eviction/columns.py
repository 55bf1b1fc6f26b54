"""Containers that hold millions of entries without causing long pauses.

Python's garbage collector visits every list, tuple and instance, and all that they hold. It skips arrays, and
dictionaries that hold only numbers and bytes. So entries are numbered rows of arrays, and a dictionary is split into
shards, since a large one stalls whenever it is resized.
"""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt

N = TypeVar("N", bound=Hashable)

MASK = 255
"""A number's shard is `number & MASK`, and a digest's is its first byte."""


def shards() -> list[dict[Any, Any]]:
    return [{} for _ in range(MASK + 1)]


def view(column: "array[Any] | memoryview") -> npt.NDArray[Any]:
    """A column for numpy, without a copy. It cannot grow while the view exists."""
    return np.frombuffer(column, column.format if isinstance(column, memoryview) else column.typecode)


class Rows:
    """Hands out row numbers past the `reserved` ones, those given back first, and keeps its columns long enough."""

    def __init__(self, reserved: int = 0) -> None:
        self.size = self._reserved = reserved
        self.free = array("q")
        self._columns: list[array[Any]] = []

    def __len__(self) -> int:
        return self.size - self._reserved - len(self.free)

    def column(self, typecode: str = "q") -> "array[Any]":
        self._columns.append(array(typecode, [0]) * self.size)
        return self._columns[-1]

    def take(self, count: int) -> list[int]:
        if len(self.free) < count:
            more = max(count, 64)
            for column in self._columns:
                column.frombytes(bytes(more * column.itemsize))
            self.free[:0] = array("q", range(self.size + more - 1, self.size - 1, -1))
            self.size += more
        start = len(self.free) - count
        rows = self.free[start:].tolist()
        del self.free[start:]
        return rows


class Names(Generic[N]):
    """Gives each name a row, for as long as it is not dropped."""

    def __init__(self, reserved: int = 0) -> None:
        self.rows = Rows(reserved)
        self._row_of, self._name_of = shards(), shards()

    def find(self, names: Iterable[N]) -> list[int | None]:
        row_of = self._row_of
        return [row_of[hash(name) & MASK].get(name) for name in names]

    def add(self, names: Sequence[N]) -> list[int]:
        """The rows of these names, of which some may be new."""
        row_of, name_of, rows = self._row_of, self._name_of, []
        spare = self.rows.take(len(names))
        for name in names:
            row = row_of[hash(name) & MASK].setdefault(name, spare[-1])
            if row == spare[-1]:
                name_of[row & MASK][spare.pop()] = name
            rows.append(row)
        self.rows.free.extend(spare)
        return rows

    def name(self, row: int) -> N | None:
        name: N | None = self._name_of[row & MASK].get(row)
        return name

    def drop(self, rows: Sequence[int]) -> None:
        row_of, name_of = self._row_of, self._name_of
        for row in rows:
            name = name_of[row & MASK].pop(row)
            del row_of[hash(name) & MASK][name]
        self.rows.free.extend(rows)


class RowsByDigest:
    """Maps a digest to any number of rows. In `shards`, one row is a number, and several are packed into bytes."""

    def __init__(self) -> None:
        self.shards = shards()

    def get(self, digest: bytes) -> Sequence[int]:
        """The digest's rows, as a view that must be gone before they change."""
        found = self.shards[digest[0]].get(digest, b"")
        return (found,) if isinstance(found, int) else memoryview(found).cast("i")

    def add(self, digest: bytes, row: int, *, in_front: bool = False) -> None:
        shard = self.shards[digest[0]]
        if (found := shard.get(digest)) is None:
            shard[digest] = row
            return
        if isinstance(found, int):
            found = shard[digest] = bytearray(_pack(found))
        at = 0 if in_front else len(found)
        found[at:at] = _pack(row)

    def remove(self, digest: bytes, row: int) -> None:
        shard = self.shards[digest[0]]
        if isinstance(found := shard[digest], int):
            del shard[digest]
            return
        at = found.index(_pack(row))
        while at % 4:
            at = found.index(_pack(row), at + 1)
        del found[at : at + 4]
        if len(found) == 4:
            shard[digest] = array("i", found)[0]


def _pack(row: int) -> bytes:
    return array("i", [row]).tobytes()
