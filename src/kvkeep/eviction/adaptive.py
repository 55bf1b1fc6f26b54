"""The adaptive policy: keep the blocks whose kind and age have earned the most hits for their room.

A prompt falls into up to three parts, which come back at different rates:

    shared          body                tail
    [system prompt] [the earlier turns] [what is new]

A part's kind is its role and what is known of its past. `survival` learns what each kind is worth at each age. Until it
has seen some reuse, all are worth the same, which is LRU.
"""

import struct
from array import array
from collections.abc import Hashable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from kvkeep.eviction.columns import view
from kvkeep.eviction.history import HAS_BODY, HAS_TAIL, SHARED, History, Taken
from kvkeep.eviction.policy import UNKNOWN, Forecast, Part, Policy
from kvkeep.eviction.survival import BINS, DOUBT, Floats, Ints, hazards, worth_table, worths_at

_MEMORIES = np.array([8192, 256])
"""Requests after which an observation counts half: in the lasting memory, and in the recent one."""
_PACE = 2048
"""Each request moves the clock by the new bytes of an average one among this many. People do not return any sooner
because somebody else sent a long prompt."""
_FIT_REQUESTS, _FIT_BLOCKS = 32, 1024
"""The least traffic between two fits, which keeps their cost small. The first few come after fewer blocks."""
_SCALES = 11
_EXPORT = struct.Struct("<8sddd")
"""A format's name, the capacity, the requests and the pace. Then come each kind's traits, and the counts."""
_FORMAT, _EXPORTED_KINDS = b"adapt 1\n", 256


class _Role(IntEnum):
    SHARED = auto()
    FIRST_TAIL = auto()
    BODY = auto()
    TAIL = auto()
    EDITED_BODY = auto()
    """The body of a request that branches off before the end of the previous turn."""
    EDITED_TAIL = auto()


class _Piece(NamedTuple):
    start: int
    traits: tuple[int, int, int, int]
    """The role, and the scales of its uses so far, of the gap since the last, and of the request's new blocks."""
    uses: int = 0


class Adaptive(Policy):
    """The default policy: it learns from the traffic which kinds of block come back, and when."""

    learns = True

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._history = History(self._capacity)
        self._kinds = {(0, 0, 0, 0): UNKNOWN}
        self._counts = np.zeros((len(_MEMORIES), 2, 0, BINS))
        """For each memory, the reuses and the waits, by kind and age."""
        self._table = np.zeros((1, BINS + 1))
        self._fresh = [0.0]
        """Each row's worth at age 0."""
        self._rows = array("q", [UNKNOWN])
        """Each kind's row. Until the next fit, a new kind borrows that of one with the same first traits."""
        self._similar: dict[tuple[int, ...], int] = {}
        self._requests = self._unfitted_requests = self._unfitted_blocks = 0
        self._pace = 0.0
        self._has_evidence = self._has_news = False

    def forecast(self, chain: Sequence[Hashable], size: int, clock: int) -> Forecast:
        hashes = array("q", list(map(hash, chain)))
        found = self._history.take(hashes, clock)
        known = sum([stretch.taken for stretch in found])
        self._requests += 1
        self._pace += ((len(chain) - known + 0.5) * size - self._pace) / min(self._requests, _PACE)
        ticks = int(self._pace) + 1
        pieces, parts, stop = self._pieces(found, known, len(chain), clock), [], len(chain)
        has_both = len(pieces) > 1 and pieces[-2].traits[0] != _Role.SHARED and known < stop
        for start, traits, uses in reversed(pieces):
            kind = self._kinds.get(traits) or self._new_kind(traits)
            parts.append(Part(start, kind, self._fresh[self._rows[kind]]))
            if stop > start:
                flags = SHARED if traits[0] == _Role.SHARED else has_both * (HAS_BODY if start == known else HAS_TAIL)
                self._history.add(hashes[start:stop], size, clock + ticks, kind, uses, flags)
            stop = start
        self._history.forget(clock, size)
        self._fit_if_due(len(chain) + 1, clock + ticks)
        return Forecast(ticks, parts[::-1])

    def worths(self, kinds: Ints, ages: Ints) -> Floats:
        return worths_at(self._table, view(self._rows)[kinds], np.maximum(ages, 0) / self._capacity)

    def export(self) -> bytes | None:
        """The counts of the kinds that it has seen most of. It says nothing about any prompt."""
        if not (self._has_news and self._has_evidence):
            return None
        self._has_news = False
        seen = self._counts[0, :, 1:].sum((0, 2))
        kinds = np.append(UNKNOWN, 1 + np.sort(np.argsort(-seen)[: _EXPORTED_KINDS - 1]))
        traits, counts = np.array(list(self._kinds), np.uint8)[kinds], self._counts[:, :, kinds].astype("<f4")
        head = _EXPORT.pack(_FORMAT, self._capacity, self._requests, self._pace)
        return b"".join([head, traits.tobytes(), counts.tobytes()])

    def restore(self, learnt: bytes) -> None:
        """Take over an export, unless it is from a tier of quite another size: ages are in units of the capacity."""
        kinds, rest = divmod(len(learnt) - _EXPORT.size, 4 + 4 * len(_MEMORIES) * 2 * BINS)
        if self._requests or rest or not 0 < kinds <= _EXPORTED_KINDS:
            return
        name, capacity, requests, pace = _EXPORT.unpack_from(learnt)
        traits = list(struct.iter_unpack("4B", learnt[_EXPORT.size :][: 4 * kinds]))
        counts = np.frombuffer(learnt, "<f4", offset=_EXPORT.size + 4 * kinds).reshape(len(_MEMORIES), 2, kinds, BINS)
        is_sound = 0 <= requests < 1e15 and 0 <= pace < 1e13 and ((counts >= 0) & (counts < 1e9)).all()
        has_kinds = traits[0] in self._kinds and len(set(traits)) == kinds
        if name == _FORMAT and is_sound and has_kinds and 2 / 3 <= capacity / self._capacity <= 3 / 2:
            for each in traits[1:]:
                self._new_kind(each)
            self._requests, self._pace = int(requests), pace
            self._fit(counts.astype(np.float64))

    def _pieces(self, found: list[Taken], known: int, length: int, clock: int) -> list[_Piece]:
        """Split a request into its shared, body and tail pieces.

        It is a conversation's next turn if it reuses at least half of an earlier request's own blocks.
        """
        new = _scale(length - known)
        own = [_Piece(known, (_Role.FIRST_TAIL, 0, 0, new))]
        if found and not (last := found[-1]).flags & SHARED:
            taken = 2 if last.flags & HAS_BODY and len(found) > 1 and found[-2].serial == last.serial + 1 else 1
            body = sum([stretch.taken for stretch in found[-taken:]])
            if body >= last.left:
                is_edited = last.left or last.flags & HAS_TAIL
                roles = (_Role.EDITED_BODY, _Role.EDITED_TAIL) if is_edited else (_Role.BODY, _Role.TAIL)
                turn, gap = last.uses + 1, self._gap(last, clock)
                own = [
                    _Piece(known - body, (roles[0], _scale(turn), gap, new), turn),
                    _Piece(known, (roles[1], _scale(turn), gap, new), turn),
                ]
                found = found[:-taken]
        shared: list[_Piece] = []
        start = 0
        for stretch in found:
            uses = stretch.uses + 1 if stretch.flags & SHARED else 1
            # These scales lie apart from a conversation's, as they say something else.
            traits = (_Role.SHARED, _SCALES + _scale(uses), _SCALES + self._gap(stretch, clock), _SCALES)
            if not shared or shared[-1].traits != traits:
                shared.append(_Piece(start, traits, uses))
            start += stretch.taken
        return shared + own

    def _new_kind(self, traits: tuple[int, int, int, int]) -> int:
        kind = self._kinds[traits] = len(self._kinds)
        similar = [self._similar.setdefault(traits[:count], kind) for count in (3, 2, 1)]
        self._rows.append(next((self._rows[other] for other in similar if other != kind), UNKNOWN))
        return kind

    def _gap(self, stretch: Taken, clock: int) -> int:
        return 1 + _scale(max(clock - stretch.clock, 0) * 16 // self._capacity)

    def _fit_if_due(self, blocks: int, clock: int) -> None:
        self._unfitted_requests += 1
        self._unfitted_blocks += blocks
        cost = min(8 * self._requests, max(_FIT_BLOCKS, 4 * len(self._kinds))) + len(self._history) // 16
        if self._unfitted_requests < _FIT_REQUESTS or self._unfitted_blocks < cost:
            return
        if (news := self._history.news(clock, len(self._kinds))) is None:
            return
        counts = np.array([news] * len(_MEMORIES))
        fading = 0.5 ** (self._unfitted_requests / _MEMORIES)
        counts[:, :, : self._counts.shape[2]] += self._counts * fading[:, None, None, None]
        self._fit(counts)
        self._unfitted_requests = self._unfitted_blocks = 0
        self._has_news = True

    def _fit(self, counts: Floats) -> None:
        self._counts, self._has_evidence = counts, counts[0, 0].sum() >= DOUBT
        self._table = worth_table(hazards(np.array(list(self._kinds)), *counts)) * self._has_evidence
        self._fresh, self._rows = self._table[:, 0].tolist(), array("q", range(len(self._table)))


def _scale(count: int) -> int:
    return min(count.bit_length(), _SCALES - 1)
