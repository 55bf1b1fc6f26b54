"""Least recently used first; within one request, the tail before its prefix."""

from collections.abc import Hashable, Sequence

from kvkeep.eviction.policy import Forecast


class Lru:
    learns = False

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def forecast(self, chain: Sequence[Hashable], size: int, clock: int) -> Forecast:
        return Forecast((len(chain) + 1) * size)

    def worths(self, kinds: Sequence[int], ages: Sequence[int]) -> list[float]:
        return [0.0] * len(kinds)
