"""The tables that tell the kernel what to copy, as one array of 64-bit integers: rows, pieces, then page numbers."""

import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from kvkeep.core.placement import Placement, stripe
from kvkeep.devices.banks import Bank

WIDE = 16
"""Bytes in a GPU's widest access. Layouts that are not aligned to it move byte by byte."""

CAPACITY = 1 << 17
"""Integers in the tables of one launch. Rows take up to a quarter, which leaves room for the longest chunk's pages."""


class Row(NamedTuple):
    """A segment, as evenly spaced runs of bytes. One that is strided in several dimensions takes several rows."""

    address: int
    page_stride: int
    before: int
    """Where the segment's stripe starts in a chunk, for each page that the chunk holds."""
    size: int
    """The segment's bytes in one page. This row has `length` of them, from `offset` on."""
    offset: int
    length: int
    run: int
    run_stride: int


class Piece(NamedTuple):
    """The bytes from `low` to `high` of a chunk. `address` is where the kernel would find the chunk's first byte."""

    address: int
    chunk_pages: int
    low: int
    high: int
    placement: Placement

    @property
    def table_size(self) -> int:
        return _PIECE_FIELDS + len(self.placement.pages)

    def cut(self, size: int) -> list["Piece"]:
        """This piece, in parts of at most `size` bytes."""
        if self.high - self.low <= size:
            return [self]
        return [self._replace(low=low, high=min(low + size, self.high)) for low in range(self.low, self.high, size)]


_PIECE_FIELDS = 7
_MOST_ROWS = CAPACITY // 4 // len(Row._fields)
ROOM_FOR_PIECES = CAPACITY * 3 // 4


class Tables(NamedTuple):
    """One launch's tables, and the counts that go with them."""

    numbers: "array[int]"
    word: int
    """Bytes in one access."""
    rows: int
    pieces: int
    words: int
    """The most words that one row has in one piece."""


class Rows:
    """The rows of some banks."""

    def __init__(self, banks: Sequence[Bank]) -> None:
        rows = [row for bank in banks for row in _rows(bank)]
        numbers, step = array("q", [field for row in rows for field in row]), _MOST_ROWS * len(Row._fields)
        self.word = WIDE if math.gcd(*numbers) % WIDE == 0 else 1
        self._shares = [numbers[start : start + step] for start in range(0, len(numbers), step)]
        self._longest = max(row.length for row in rows)
        self._page_count = min(bank.data.shape[1] for bank in banks)

    def tables(self, pieces: Sequence[Piece]) -> list[Tables]:
        """The tables that copy these pieces: one launch's, unless there are thousands of rows."""
        heads: list[int] = []
        pages: list[int] = []
        for address, chunk_pages, low, high, (_, slots, numbers) in pieces:
            heads += address, chunk_pages, low, high, slots.start, len(slots), len(pages)
            pages += numbers
        if min(pages) < 0 or max(pages) >= self._page_count:  # The kernel would write to whatever lies there.
            raise IndexError(f"there are {self._page_count} pages, and a copy names {min(pages)} to {max(pages)}")
        rest = array("q", heads + pages)
        words = max(len(piece.placement.slots) for piece in pieces) * self._longest // self.word
        return [
            Tables(rows + rest, self.word, len(rows) // len(Row._fields), len(pieces), words) for rows in self._shares
        ]


def _rows(bank: Bank) -> Iterator[Row]:
    segments, _, *shape, run = bank.data.shape
    segment_stride, page_stride, *strides, _ = bank.data.stride()
    runs, run_stride = (shape.pop(), strides.pop()) if shape else (1, 0)
    starts = [
        sum(steps) for steps in product(*([at * s for at in range(n)] for n, s in zip(shape, strides, strict=True)))
    ]
    first, size, length = bank.data.data_ptr(), bank.size // segments, runs * run
    for segment in range(segments):
        address, before = first + segment * segment_stride, stripe(1, bank.before + segment * size, size).start
        for at, start in enumerate(starts):
            yield Row(address + start, page_stride, before, size, at * length, length, run, run_stride)
