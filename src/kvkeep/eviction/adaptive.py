"""Keep the blocks whose kind has proved to repay its room best, at their age.

A prompt falls into up to three parts, which come back at different rates:

    shared          body                tail
    [system prompt] [the earlier turns] [what is new]

A part's kind is its role and what is known of its past. `survival` learns what each kind is worth at each age. Until it
has seen some reuse, all are worth the same, which is LRU.
"""

from collections.abc import Hashable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from kvkeep.eviction.history import History, Stretch
from kvkeep.eviction.policy import UNKNOWN, Forecast, Part
from kvkeep.eviction.survival import BINS, DOUBT, hazards, worth_table, worths_at

_MEMORIES = np.array([8192, 256])
"""Requests after which an observation counts half: in the lasting memory, and in the recent one."""
_PACE = 2048
"""Each request moves the clock by the new bytes of an average one among this many. People do not return any sooner
because somebody else sent a long prompt."""
_FIT_REQUESTS, _FIT_BLOCKS = 32, 1024
"""The least traffic between two fits, which pays for them. The first few come after fewer blocks."""
_SCALES = 11


class _Role(IntEnum):
    SHARED = auto()
    FIRST_TAIL = auto()
    BODY = auto()
    TAIL = auto()
    EDITED_BODY = auto()
    """Of a request that left the previous turn before its end."""
    EDITED_TAIL = auto()


class _Piece(NamedTuple):
    start: int
    traits: tuple[int, int, int, int]
    """The role, and the scales of its uses so far, of the gap since the last, and of the request's new blocks."""
    uses: int = 0


class Adaptive:
    learns = True

    def __init__(self, capacity: int) -> None:
        self._capacity = max(capacity, 1)
        self._history = History(self._capacity)
        self._kinds = {(0, 0, 0, 0): UNKNOWN}
        self._counts = np.zeros((len(_MEMORIES), 2, 0, BINS))
        """For each memory, the reuses and the waits, by kind and age."""
        self._table = np.zeros((1, BINS + 1))
        self._fresh = [0.0]
        """The table at age 0."""
        self._rows = [UNKNOWN]
        """Each kind's row. Until the next fit, a new kind borrows that of one with the same first traits."""
        self._similar: dict[tuple[int, ...], int] = {}
        self._requests = self._unfitted_requests = self._unfitted_blocks = 0
        self._pace = 0.0

    def forecast(self, chain: Sequence[Hashable], size: int, clock: int) -> Forecast:
        found = self._history.take(chain, clock)
        known = sum([count for _, count in found])
        self._requests += 1
        self._pace += ((len(chain) - known + 0.5) * size - self._pace) / min(self._requests, _PACE)
        ticks = int(self._pace) + 1
        parts, stop, tail = [], len(chain), None
        for start, traits, uses in reversed(self._pieces(found, known, len(chain), clock)):
            kind = self._kinds.get(traits) or self._new_kind(traits)
            parts.append(Part(start, kind, self._fresh[self._rows[kind]]))
            if stop > start:
                stretch = Stretch(list(chain[start:stop]), size, clock + ticks, uses, traits[0] == _Role.SHARED)
                self._history.add(stretch, kind)
                if tail is not None and not stretch.is_shared:
                    stretch.has_tail = tail.has_body = True
                tail = stretch
            stop = start
        self._history.forget(clock, size)
        self._fit_if_due(len(chain) + 1, clock + ticks)
        return Forecast(ticks, parts[::-1])

    def worths(self, kinds: Sequence[int], ages: Sequence[int]) -> list[float]:
        rows = np.array([self._rows[kind] for kind in kinds], np.int64)
        worths: list[float] = worths_at(self._table, rows, np.maximum(ages, 0) / self._capacity).tolist()
        return worths

    def _pieces(self, found: list[tuple[Stretch, int]], known: int, length: int, clock: int) -> list[_Piece]:
        """A request is a next turn if it takes over at least as much of an earlier one's own blocks as it leaves."""
        new = _scale(length - known)
        own = [_Piece(known, (_Role.FIRST_TAIL, 0, 0, new))]
        if found and not (last := found[-1][0]).is_shared:
            taken = 2 if last.has_body and len(found) > 1 and found[-2][0].serial == last.serial + 1 else 1
            body = sum([count for _, count in found[-taken:]])
            if body >= len(last.names):
                roles = (
                    (_Role.EDITED_BODY, _Role.EDITED_TAIL) if last.names or last.has_tail else (_Role.BODY, _Role.TAIL)
                )
                turn, gap = last.uses + 1, self._gap(last, clock)
                own = [
                    _Piece(known - body, (roles[0], _scale(turn), gap, new), turn),
                    _Piece(known, (roles[1], _scale(turn), gap, new), turn),
                ]
                found = found[:-taken]
        shared: list[_Piece] = []
        start = 0
        for stretch, count in found:
            uses = stretch.uses + 1 if stretch.is_shared else 1
            # These scales lie apart from a conversation's, as they say something else.
            traits = (_Role.SHARED, _SCALES + _scale(uses), _SCALES + self._gap(stretch, clock), _SCALES)
            if not shared or shared[-1].traits != traits:
                shared.append(_Piece(start, traits, uses))
            start += count
        return shared + own

    def _new_kind(self, traits: tuple[int, int, int, int]) -> int:
        kind = self._kinds[traits] = len(self._kinds)
        similar = [self._similar.setdefault(traits[:count], kind) for count in (3, 2, 1)]
        self._rows.append(next((self._rows[other] for other in similar if other != kind), UNKNOWN))
        return kind

    def _gap(self, stretch: Stretch, clock: int) -> int:
        return 1 + _scale(max(clock - stretch.clock, 0) * 16 // self._capacity)

    def _fit_if_due(self, blocks: int, clock: int) -> None:
        self._unfitted_requests += 1
        self._unfitted_blocks += blocks
        cost = min(8 * self._requests, max(_FIT_BLOCKS, 4 * len(self._kinds))) + len(self._history) // 16
        if self._unfitted_requests < _FIT_REQUESTS or self._unfitted_blocks < cost:
            return
        counts = np.array([self._history.news(clock, len(self._kinds))] * len(_MEMORIES))
        fading = 0.5 ** (self._unfitted_requests / _MEMORIES)
        counts[:, :, : self._counts.shape[2]] += self._counts * fading[:, None, None, None]
        self._counts = counts
        has_evidence = counts[0, 0].sum() >= DOUBT
        self._table = worth_table(hazards(np.array(list(self._kinds)), *counts)) * has_evidence
        self._fresh, self._rows = self._table[:, 0].tolist(), list(range(len(self._table)))
        self._unfitted_requests = self._unfitted_blocks = 0


def _scale(count: int) -> int:
    return min(count.bit_length(), _SCALES - 1)
