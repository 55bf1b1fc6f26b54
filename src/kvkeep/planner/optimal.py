"""The most hits that any policy could get: evict the block whose next use is furthest away."""

from collections import Counter
from collections.abc import Hashable, Sequence
from heapq import heapify, heappop, heappush


class Future:
    """Which request next uses each request's blocks. Blocks with the same next use are alike, so counts suffice."""

    def __init__(self) -> None:
        self._last_use: dict[Hashable, int] = {}
        self._heirs: list[list[tuple[int, int]]] = []

    def add(self, chain: Sequence[Hashable]) -> None:
        request = len(self._heirs)
        for earlier, count in Counter(map(self._last_use.get, chain)).items():
            if earlier is not None:
                self._heirs[earlier].append((request, count))
        self._last_use.update(dict.fromkeys(chain, request))
        self._heirs.append([])

    def hits(self, capacity: int) -> int:
        waiting: dict[int, int] = {}
        furthest: list[int] = []
        hits = held = 0
        for request, heirs in enumerate(self._heirs):
            found = waiting.pop(request, 0)
            hits, held = hits + found, held - found
            for heir, count in heirs:
                if heir not in waiting:
                    heappush(furthest, -heir)
                waiting[heir] = waiting.get(heir, 0) + count
                held += count
            while held > capacity:
                heir = -furthest[0]
                evicted = min(waiting[heir], held - capacity)
                waiting[heir] -= evicted
                held -= evicted
                if not waiting[heir]:
                    del waiting[-heappop(furthest)]
            if len(furthest) > 2 * len(waiting) + 64:
                furthest = [-heir for heir in waiting]
                heapify(furthest)
        return hits
