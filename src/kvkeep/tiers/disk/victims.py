"""Choose what leaves the disk tier.

Each process ranks the records that it has used last, as the RAM tier does. For all processes, it also writes a score
to the index: the time of that use on their common clock, moved by the priority. The lowest score, if it is another
process's, competes with this one's own lowest as a block of unknown kind.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from kvkeep.core.extents import ALIGN, aligned
from kvkeep.core.hints import MAX_PRIORITY
from kvkeep.core.keys import Key
from kvkeep.eviction.columns import Names
from kvkeep.eviction.order import OVER
from kvkeep.eviction.policy import UNKNOWN, Policy, Use, from_text, to_text
from kvkeep.eviction.ranking import Ranking, unshared, with_followers
from kvkeep.tiers.base import Ref
from kvkeep.tiers.disk.index import INDEX_BYTES_A_PAGE, Index, Standing
from kvkeep.tiers.record import Header

_OVER_SCORE = -1 << 62
_OVERTAKEN = 32
"""How far back a writer looks for chunks that it has overtaken. None gets this far ahead of the others."""
_FEW_RECORDS = 4096
LEARNT = "learnt on disk"


class Victims:
    """One process's order of eviction for a folder. All calls but `learnt` need a transaction that writes."""

    def __init__(self, policy: Callable[[int], Policy], cap: int) -> None:
        self._cap = cap
        self._ranking = Ranking(policy(cap), cap)
        self._names: Names[bytes] = Names(reserved=1)
        """Gives each record's name the row number by which the ranking knows it."""
        self._has_recalled = False
        self._owner = secrets.randbits(63)
        self._unnamed = 0
        self._swept = 0
        self._wanted: list[Header] = []
        self._unstarted: dict[bytes, int] = {}
        """The latest request's records that no writer has begun, with their positions in `_wanted`."""

    def __len__(self) -> int:
        return self._ranking.count

    def suits(self, cap: int) -> bool:
        """Whether it will do for another cap. A policy sizes its history by the cap, but need not be exact."""
        return cap == self._cap or (self._has_recalled and self._cap // 4 <= cap <= self._cap * 4)

    def note(
        self,
        index: Index,
        chunks: Sequence[Header],
        holders: Sequence[list[bytes | None]],
        use: Use | None,
        branch: int,
    ) -> list[Standing | None]:
        """Rank a request's records, and those that it may add. `holders` has None for each hole in a chunk.

        Up to the place `branch`, another sequence is known to need the request's records.
        """
        use = use or self._unnamed_use(chunks)
        if chunks:  # Headers and pointers take room too.
            use = use._replace(size=use.size * room_for(chunks[0]) // chunks[0].size)
        self._wanted = [chunk for chunk, held in zip(chunks, holders, strict=True) if None in held]
        self._unstarted = {chunk.name: at for at, chunk in enumerate(self._wanted)}
        ranking = self._ranking
        ranking.revisit()
        ranking.clock = max(ranking.clock, index.clock())
        index.expire(use.now)
        self._forget_strays(index, 2 * len(chunks) + 2)
        if not self._has_recalled:
            self._has_recalled = True
            ranking.policy.restore(from_text(index.note(LEARNT)))
        names, places = [], []
        for chunk, held, place in zip(chunks, holders, use.places, strict=True):
            listed = [name for name in held if name] + [chunk.name] * (None in held and use.stores)
            names += listed
            places += [place] * len(listed)
        dropped = cast("Sequence[Key]", ranking.note(use, rows := self._names.add(names), places))
        index.set_clock(ranking.clock)
        standings = {names[at]: self._standing(rows[at], places[at]) for at in reversed(range(len(names)))}
        index.raise_standings(standings)
        if dropped:
            found = [index.find(part, dropped) for part in {chunk.part for chunk in chunks}]
            records = [refs[key][0].name for key in dropped for refs in found if key in refs]
            ranking.sink(self._rows(with_followers(records, index.followers)), ranking.clock)
        if use.is_over:
            own = [
                (name, place)
                for chunk, held, place in zip(chunks, holders, use.places, strict=True)
                for name in held
                if name and place > branch and index.ends_in(name, chunk)
            ]
            self._end(index, unshared([name for name, _ in own], [place for _, place in own], index.followers))
        return [
            _as_heir(index, chunk, held, standings[chunk.name]._replace(parent=parent))
            if None in held and use.stores
            else None
            for chunk, held, parent in zip(chunks, holders, use.parents, strict=True)
        ]

    def begin(self, name: bytes) -> int:
        """Note the start of a write. Returns the room that it must leave for chunks before it that it has overtaken."""
        at = self._unstarted.pop(name, 0)
        return sum(
            room_for(chunk) for chunk in self._wanted[max(at - _OVERTAKEN, 0) : at] if chunk.name in self._unstarted
        )

    def choose(self, index: Index, newcomer: bytes) -> Ref | None:
        """The next record to evict for a new one, or None if the new one is worth the least."""
        ranking, claims = self._ranking, index.claims()
        while self._rows([newcomer]) and (lowest := ranking.lowest(1, lambda row: self._names.name(row) in claims)):
            row = lowest[0]
            for ref, standing in index.lowest(1):
                is_foreign = standing.owner != self._owner or not self._rows([ref.name])
                if is_foreign and self._foreign_rank(standing) <= ranking.run(row)[:5]:
                    self.forget(ref.name)
                    return ref
            self.forget(own := cast("bytes", self._names.name(row)))
            # One that another process has used or built on since is left to its score.
            if (size := index.size_if_owned(own, self._owner)) is not None and not index.followers(own):
                return Ref(own, size)
        return None

    def forget(self, name: bytes) -> None:
        self._ranking.remove(rows := self._rows([name]))
        self._names.drop(rows)

    def learnt(self, now: float | None) -> str | None:
        """What the policy has learnt, as text for the index, if an export is due. `now` is None as the tier closes."""
        learnt = self._ranking.policy.export() if now is None else self._ranking.export_if_due(now)
        return to_text(learnt) if learnt else None

    def _rows(self, names: Sequence[bytes]) -> list[int]:
        return [row for row in self._names.find(names) if row]

    def _standing(self, row: int, place: int) -> Standing:
        run = self._ranking.run(row)
        level = max(run.level, -MAX_PRIORITY)
        shift = (level + MAX_PRIORITY // 2 * ((level > 0) - (level < 0))) * self._ranking.horizon // MAX_PRIORITY
        return Standing(run.until, run.clock + shift - place, self._owner)

    def _foreign_rank(self, standing: Standing) -> tuple[float, ...]:
        age = self._ranking.clock - standing.score
        level = OVER if standing.score < _OVER_SCORE // 2 else int(age < 0)
        (worth,) = self._ranking.policy.worths(np.array([UNKNOWN]), np.array([max(age, 0)]))
        return standing.until, level, worth, standing.score, 0

    def _end(self, index: Index, names: list[bytes]) -> None:
        self._ranking.sink(self._rows(names), self._ranking.clock, OVER)
        index.set_scores(enumerate(names, _OVER_SCORE + self._ranking.clock))

    def _forget_strays(self, index: Index, count: int) -> None:
        """Check the next `count` ranked records, and forget any that was never written or another process evicted."""
        for _ in range(count if self._ranking.count > _FEW_RECORDS else 0):
            self._swept = (self._swept + 1) % self._names.rows.size
            if (name := self._names.name(self._swept)) is not None and not index.has(name):
                self.forget(name)

    def _unnamed_use(self, chunks: Sequence[Header]) -> Use:
        self._unnamed -= 1
        size, count = max((chunk.size for chunk in chunks), default=1), len(chunks)
        return Use(self._unnamed, size, [chunk.keys[-1] for chunk in chunks], range(count), [None] * count)


def _as_heir(index: Index, chunk: Header, held: list[bytes | None], standing: Standing) -> Standing:
    """Raise a new record's standing to that of the shorter ones that it replaces. It then has no owner."""
    for name in held:
        if name and index.ends_in(name, chunk):
            old = index.standing(name)
            if old.until > standing.until or old.score > standing.score:
                standing = Standing(
                    max(old.until, standing.until), max(old.score, standing.score), None, standing.parent
                )
    return standing


def room_for(chunk: Header) -> int:
    """An estimate of the bytes that a chunk's record takes, with its header and its pointers."""
    return ALIGN + aligned(chunk.size) + len(chunk.keys) * INDEX_BYTES_A_PAGE
