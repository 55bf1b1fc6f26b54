"""Least recently used first; within one request, the tail before its prefix."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence


class Lru:
    def __init__(self) -> None:
        self._order: OrderedDict[Hashable, None] = OrderedDict()

    def touch(self, records: Sequence[Hashable]) -> None:
        for record in reversed(records):
            self._order[record] = None
            self._order.move_to_end(record)

    def remove(self, record: Hashable) -> None:
        self._order.pop(record, None)

    def victims(self) -> Iterator[Hashable]:
        return iter(self._order)

    def scores(self, records: Sequence[Hashable], clock: int) -> Sequence[float]:
        return range(clock + len(records), clock, -1)
