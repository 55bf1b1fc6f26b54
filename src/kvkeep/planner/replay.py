"""Count the hits of each policy at each size, in one pass over the requests."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from typing import NamedTuple, cast

from kvkeep.eviction import POLICIES
from kvkeep.eviction.columns import Rows
from kvkeep.eviction.policy import Use
from kvkeep.eviction.ranking import Ranking
from kvkeep.planner.recorded import RecordedRequest, StoreCache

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
    """Simulates a tier of one policy and size on block ids, and counts its hits."""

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
            new = list(itertools.filterfalse(row_of.__contains__, chain[hits:]))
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


class _Optimal:
    """The most hits that any policy could get, at any size: it evicts the block whose next use is furthest away."""

    def __init__(self) -> None:
        self._last_use: dict[Hashable, int] = {}
        self._next_uses: list[list[tuple[int, int]]] = []
        """By request: the later requests that are the next to use its blocks, and how many each uses."""

    def add(self, chain: Sequence[Hashable], wanted: Sequence[Hashable]) -> None:
        """Note a request that leaves the blocks of `chain` behind. Those that are `wanted` can be hits."""
        request = len(self._next_uses)
        for earlier, count in Counter(map(self._last_use.get, wanted)).items():
            if earlier is not None:
                self._next_uses[earlier].append((request, count))
        self._last_use.update(dict.fromkeys(chain, request))
        self._next_uses.append([])

    def hits(self, capacity: float) -> int:
        waiting: dict[int, int] = {}
        furthest: list[int] = []
        hits = held = 0
        for request, next_uses in enumerate(self._next_uses):
            found = waiting.pop(request, 0)
            hits, held = hits + found, held - found
            for later, count in next_uses:
                if later not in waiting:
                    heappush(furthest, -later)
                waiting[later] = waiting.get(later, 0) + count
                held += count
            while held > capacity:
                later = -furthest[0]
                evicted = min(waiting[later], held - int(capacity))
                waiting[later] -= evicted
                held -= evicted
                if not waiting[later]:
                    del waiting[-heappop(furthest)]
            if len(furthest) > 2 * len(waiting) + 64:
                furthest = [-later for later in waiting]
                heapify(furthest)
        return hits


def replay(
    requests: Iterable[Sequence[Hashable]], blocks: Iterable[int], policies: Iterable[str] = NAMES
) -> list[Outcome]:
    """Replay requests, each the ids of its whole blocks, such as a `Trace` yields. Its hits are its leading run of
    resident blocks, or in a recorded trace what the store would find. The outcomes are by policy, then by size.
    """
    cases = list(itertools.product(dict.fromkeys(policies), dict.fromkeys(blocks)))
    for policy, size in cases:
        if policy not in NAMES:
            raise ValueError(f"{policy!r} is not one of {', '.join(NAMES)}")
        if size < 1:
            raise ValueError(f"a cache needs at least one block, not {size}")
    stream = iter(requests)
    first = list(itertools.islice(stream, 1))
    if first and isinstance(first[0], RecordedRequest):
        return _replay_recorded(cast("Iterator[RecordedRequest]", itertools.chain(first, stream)), cases)
    return _replay_blocks(map(_chained, itertools.chain(first, stream)), cases)


def _chained(ids: Sequence[Hashable]) -> list[int]:
    """Ids that stand for the whole prefix, whether or not these do. KV is reusable only after the same prefix."""
    return list(itertools.accumulate(ids, lambda prefix, block: hash((prefix, block)), initial=0))[1:]


def _replay_blocks(chains: Iterator[list[int]], cases: list[tuple[str, int]]) -> list[Outcome]:
    caches = {case: _Cache(*case) for case in cases if case[0] != OPTIMAL}
    optimal, requested = _Optimal(), 0
    while batch := list(itertools.islice(chains, _BATCH)):
        requested += sum(map(len, batch))
        for cache in caches.values():
            cache.serve(batch)
        for chain in batch if len(caches) < len(cases) else ():
            optimal.add(chain, chain)
    return [
        Outcome(policy, size, optimal.hits(size) if policy == OPTIMAL else caches[policy, size].hits, requested)
        for policy, size in cases
    ]


def _replay_recorded(requests: Iterator[RecordedRequest], cases: list[tuple[str, int]]) -> list[Outcome]:
    """Sizes are in blocks of the first request's model. All tokens count as requested, as they do in `stats()`."""
    batch = list(itertools.islice(requests, _BATCH))
    block_tokens, block_bytes, chunk_tokens = batch[0].block_tokens, batch[0].block_bytes, batch[0].details.chunk_tokens
    caches = {
        (policy, size): StoreCache(policy, size * block_bytes, chunk_tokens)
        for policy, size in cases
        if policy != OPTIMAL
    }
    optimal, tokens, held, least = _Optimal(), 0, 0, math.inf
    while batch:
        for cache in caches.values():
            cache.serve(batch)
        for request in batch:
            tokens, held, least = tokens + request.tokens, held + request.held, min(least, request.least_block_bytes)
            if len(caches) < len(cases):
                chain = _chained([*request, *request.details.reply_ids])
                optimal.add(chain, chain[request.held // block_tokens : request.limit // block_tokens])
        batch = list(itertools.islice(requests, _BATCH))

    def hits(policy: str, size: int) -> int:
        if policy == OPTIMAL:
            return round(held / block_tokens) + optimal.hits(size * block_bytes // least if least else math.inf)
        return round(caches[policy, size].hit_tokens / block_tokens)

    requested = round(tokens / block_tokens)
    return [Outcome(policy, size, min(hits(policy, size), requested), requested) for policy, size in cases]
