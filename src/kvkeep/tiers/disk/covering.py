"""Find the records that hold a run of pages, reading about one pointer for each record and not one for each page."""

from collections.abc import Sequence

from kvkeep.core.index import Piece, cover
from kvkeep.core.keys import Key
from kvkeep.tiers.base import Ref
from kvkeep.tiers.disk.index import Index

_FIRST_BATCH = 32


def covering(index: Index, part: str, keys: Sequence[Key]) -> list[Piece[Ref]]:
    """Split a run of pages into pieces, each with the record that holds it, or with None for a hole."""
    return cover(range(len(keys)), _Pointers(index, part, keys).find)


class _Pointers:
    """Prefetches pointers for `cover`, which walks backwards. It assumes that records are equally long, and doubles
    its batch while that holds.
    """

    def __init__(self, index: Index, part: str, keys: Sequence[Key]) -> None:
        self._index, self._part, self._keys = index, part, keys
        self._read: dict[int, tuple[Ref, int] | None] = {}
        self._step, self._batch = 1, _FIRST_BATCH

    def find(self, page: int) -> tuple[Ref, int] | None:
        if page not in self._read:
            pages = range(page, -1, -self._step)[: self._batch]
            keys = [self._keys[at] for at in pages]
            self._read = dict(zip(pages, map(self._index.find(self._part, keys).get, keys), strict=True))
            self._batch *= 2
        found = self._read[page]
        if (step := found[1] + 1 if found else 1) != self._step:
            self._step, self._batch = step, _FIRST_BATCH
        return found
