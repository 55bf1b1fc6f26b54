"""Cut a copy into pieces of a few fixed sizes, each of which one compiled program moves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt
from jax.sharding import NamedSharding

from kvkeep.core.layout import Group
from kvkeep.core.placement import Placement, stripe
from kvkeep.devices.jax.dispatch import queue_of
from kvkeep.devices.jax.programs import ArraySpec, Numbers, Programs, check_exact, programs
from kvkeep.errors import UnsupportedError
from kvkeep.host.memory import Bytes

_FRACTIONS = (16, 4, 1)
"""Pieces are padded to one of these fractions of the largest, so that a bank needs few programs."""
_SMALL_BYTES = 64 << 10
"""Padding up to this costs less than a dispatch, so no piece is smaller."""


class Part(NamedTuple):
    """The rows of a piece that belong to some slots of one placement's chunk."""

    placement: int
    slots: slice
    rows: slice


class Bank:
    """Adjacent arrays of a group that have the same spec, so that one program moves pages of all of them."""

    def __init__(self, index: int, group: Group, members: slice, spec: ArraySpec, piece_bytes: int) -> None:
        self.group, self.members, self.spec = index, members, spec
        self.count: int = members.stop - members.start
        self._page_bytes, self._before = group.page_bytes, sum(group.segments[: members.start])
        self.size: int = self.count * spec.page_bytes
        """Bytes of a page that lie in this bank."""
        most = max(min(piece_bytes // self.size, spec.shape[spec.axis]), 1)
        least = min(max(_SMALL_BYTES // self.size, 1), most)
        sizes = sorted({max(most // fraction, least) for fraction in _FRACTIONS})
        self.programs = [programs(spec, self.count, rows) for rows in sizes]
        self.queue = queue_of(spec.first_device)

    def view(self, chunk: Bytes) -> npt.NDArray[Any]:
        """This bank's share of a chunk, as [array, slot, *page] of unsigned words."""
        slots = len(chunk) // self._page_bytes
        return self.words(chunk[stripe(slots, self._before, self.size)]).reshape(-1, slots, *self.spec.page_shape)

    def words(self, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
        return array.view(f"V{self.spec.dtype.itemsize}")

    def pieces(self, placements: Sequence[Placement]) -> Iterator["Piece"]:
        """Split the pages of this bank's group into pieces, in order."""
        piece, most = Piece(self), self.programs[-1].rows
        for index, (group, slots, pages) in enumerate(placements):
            while group == self.group and slots:
                row = len(piece.pages)
                count = min(len(slots), most - row)
                piece.parts.append(Part(index, slice(slots.start, slots.start + count), slice(row, row + count)))
                piece.pages += pages[:count]
                slots, pages = slots[count:], pages[count:]
                if row + count == most:
                    yield piece
                    piece = Piece(self)
        if piece.pages:
            yield piece


@dataclass(eq=False)
class Piece:
    """The pages that one call of a program moves."""

    bank: Bank
    pages: list[int] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)

    @property
    def programs(self) -> Programs:
        return next(each for each in self.bank.programs if each.rows >= len(self.pages))

    @property
    def size(self) -> int:
        return self.programs.rows * self.bank.size

    def staging(self, memory: Bytes) -> npt.NDArray[Any]:
        """Host memory as [array, row, *page]."""
        spec = self.bank.spec
        return memory[: self.size].view(spec.dtype).reshape(-1, self.programs.rows, *spec.page_shape)

    def numbers(self) -> Numbers:
        spec = self.bank.spec
        numbers = np.full(self.programs.rows, spec.shape[spec.axis], np.int32)
        numbers[: len(self.pages)] = self.pages
        return numbers


def find_banks(index: int, group: Group, arrays: Sequence[jax.Array], axis: int, piece_bytes: int) -> list[Bank]:
    """Check a group's arrays, and compile all the programs that they will ever need."""
    specs = [_read_spec(array, axis, f"array {at} of group {index}") for at, array in enumerate(arrays)]
    if (sizes := tuple(spec.page_bytes for spec in specs)) != group.segments:
        raise ValueError(f"group {index} has segments of {group.segments} bytes, but its arrays have {sizes}")
    if len(set(map(id, arrays))) < len(arrays):
        raise ValueError(f"group {index} lists one array twice, which cannot be donated")
    banks, start = [], 0
    for spec, members in groupby(specs):
        check_exact(spec.dtype, spec.first_device)
        stop = start + len(list(members))
        banks.append(Bank(index, group, slice(start, stop), spec, piece_bytes))
        start = stop
    return banks


def _read_spec(array: jax.Array, axis: int, name: str) -> ArraySpec:
    if not isinstance(array, jax.Array):
        raise TypeError(f"{name} is a {type(array).__name__}, not a jax.Array")
    if array.is_deleted():
        raise ValueError(f"{name} has been donated or deleted")
    if not 0 <= axis < array.ndim or not array.shape[axis]:
        raise ValueError(f"{name} is shaped {array.shape}, so it has no pages along page_axis={axis}")
    if jax.dtypes.itemsize_bits(array.dtype) % 8:
        raise UnsupportedError(f"{name} is {array.dtype}, whose elements are not whole bytes; pack them into uint8")
    if not array.is_fully_addressable:
        raise UnsupportedError(f"{name} has shards in other processes")
    if len(array.sharding.device_set) > 1 and not isinstance(array.sharding, NamedSharding):
        raise UnsupportedError(f"{name} has a {type(array.sharding).__name__}; give it a NamedSharding")
    return ArraySpec(array.shape, np.dtype(array.dtype), array.format, axis)
