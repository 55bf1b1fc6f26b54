"""Count the hits of each policy at each size, in one pass over the requests."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from kvkeep.eviction import POLICIES
from kvkeep.eviction.columns import Rows
from kvkeep.eviction.policy import Use
from kvkeep.eviction.ranking import Ranking
from kvkeep.planner.optimal import Future

OPTIMAL = "optimal"
NAMES = (*POLICIES, OPTIMAL)

_BLOCK_BYTES = 1 << 20
"""Policies count bytes, and behave alike for any size of block."""
_BATCH = 64


class Outcome(NamedTuple):
    """The result of replaying a trace with one policy and one size."""

    policy: str
    blocks: int
    """The size of the cache."""
    hits: int
    requested: int
    """Both in blocks."""

    @property
    def hit_rate(self) -> float:
        return self.hits / self.requested if self.requested else 0.0


class _Cache:
    """A tier with no bytes in it."""

    def __init__(self, policy: str, blocks: int) -> None:
        capacity = blocks * _BLOCK_BYTES
        self._ranking = Ranking(POLICIES[policy](capacity), capacity)
        self._rows = Rows(reserved=1)
        self._row_of: dict[Hashable, int] = {}
        self._block_of: dict[int, Hashable] = {}
        """Plain dictionaries are faster than `Names`, and a replay may pause."""
        self._blocks = blocks
        self._ids = itertools.count()
        self.hits = 0

    def serve(self, chains: Iterable[Sequence[Hashable]]) -> None:
        ranking, row_of, block_of = self._ranking, self._row_of, self._block_of
        for chain in chains:
            hits = len(list(itertools.takewhile(row_of.__contains__, chain)))
            self.hits += hits
            new = list(dict.fromkeys(itertools.filterfalse(row_of.__contains__, chain[hits:])))
            block_of.update(zip(rows := self._rows.take(len(new)), new, strict=True))
            row_of.update(zip(new, rows, strict=True))
            use = Use(next(self._ids), _BLOCK_BYTES, chain)
            if dropped := ranking.note(use, list(map(row_of.__getitem__, chain)), range(len(chain))):
                ranking.sink(filter(None, map(row_of.get, dropped)), ranking.clock)
            while victims := ranking.lowest(max(ranking.count - self._blocks, 0)):
                ranking.remove(victims)
                self._rows.free.extend(victims)
                for row in victims:
                    del row_of[block_of[row]]


def replay(
    requests: Iterable[Sequence[Hashable]], blocks: Iterable[int], policies: Iterable[str] = NAMES
) -> list[Outcome]:
    """Replay requests, each the ids of its whole blocks, such as a `Trace` yields. Its hits are its leading run of
    resident blocks. The outcomes are by policy, then by size.
    """
    cases = list(itertools.product(dict.fromkeys(policies), dict.fromkeys(blocks)))
    for policy, size in cases:
        if policy not in NAMES:
            raise ValueError(f"{policy!r} is not one of {', '.join(NAMES)}")
        if size < 1:
            raise ValueError(f"a cache needs at least one block, not {size}")
    caches = {case: _Cache(*case) for case in cases if case[0] != OPTIMAL}
    future, requested, stream = Future(), 0, iter(requests)
    while batch := list(itertools.islice(stream, _BATCH)):
        requested += sum(map(len, batch))
        for cache in caches.values():
            cache.serve(batch)
        for chain in batch if len(caches) < len(cases) else ():
            future.add(chain)
    return [
        Outcome(policy, size, future.hits(size) if policy == OPTIMAL else caches[policy, size].hits, requested)
        for policy, size in cases
    ]
