"""What the plans of all jobs are made from, and written into."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvkeep.core.keys import Keys
from kvkeep.core.placement import Span
from kvkeep.eviction.use import Use
from kvkeep.store.jobs import Chunk, JobId
from kvkeep.store.metrics.miss_reasons import Counters
from kvkeep.store.planning.chunk_order import Cell, ranked_cells
from kvkeep.store.planning.ram_index import Entry, RamIndex
from kvkeep.store.planning.uses import Uses


@dataclass
class Books:
    ram: RamIndex
    uses: Uses
    lower_tiers: tuple[str, ...]
    timeout: float
    chunk_tokens: int | None
    ranks: int
    counters: Counters = field(default_factory=Counters)
    ids: Iterator[JobId] = field(default_factory=lambda: map(JobId, itertools.count()))

    def cells(self, keys: Keys, spans: Sequence[Span], prefix: bool = True) -> list[Cell]:
        return ranked_cells(keys, keys.layout.chunk_tokens(self.chunk_tokens), spans, prefix=prefix)

    def touch(self, keys: Keys, use: Use, entries: list[Entry], places: list[int]) -> None:
        self.ram.touch(use, entries, places)
        if use.is_over:
            ours = set(keys.chain)
            own = [at for at, entry in enumerate(entries) if entry.chunk.keys[-1] in ours]
            self.ram.end([entries[at] for at in own], [places[at] for at in own])


def chunk_of(keys: Keys, group: int, run: range) -> Chunk:
    return Chunk(group, tuple(keys.pages(group, run)))
