"""Count what the store does, and work out why a request missed. docs/metrics.md explains the reasons."""

import copy
import time
from collections.abc import Iterable, Sequence

from kvkeep.core.extents import aligned
from kvkeep.core.hits import Present, first_hole
from kvkeep.core.keys import Key, Keys
from kvkeep.core.retention import Full
from kvkeep.store.metrics.stats import Latency, Stats, Tally
from kvkeep.store.tickets import Ticket

_REMEMBERED_CHUNKS = 1 << 15
"""The reasons for between this many and twice as many chunks are remembered. An older one that is gone looks new."""


class Counters:
    """Keeps the store's `Stats`, and remembers what became of recent chunks."""

    def __init__(self) -> None:
        self.stats = Stats()
        self._recent: dict[Key, str] = {}
        self._older: dict[Key, str] = {}

    def snapshot(self) -> Stats:
        fields = {name: copy.copy(value) for name, value in vars(self.stats).items()}
        for job, latency in self.stats.job_seconds.items():
            fields["job_seconds"][job] = Latency(latency.counts.copy(), latency.sums.copy())
        return Stats(**fields)

    def add(self, tallies: Sequence[Tally]) -> None:
        """What all the ranks have counted in one job."""
        keys = dict.fromkeys(key for tally in tallies for key in tally)
        for key in [key for key in keys if key[0] == "dropped_saves"][1:]:
            del keys[key]  # It is one save, though its ranks may have had different reasons.
        for name, label in keys:
            counts = [tally[name, label] for tally in tallies]
            getattr(self.stats, name)[label] += max(counts) if name in ("rested", "dropped_saves") else sum(counts)

    def time(self, job: str, ticket: Ticket) -> None:
        if job not in self.stats.job_seconds:
            self.stats.job_seconds[job] = Latency()
        self.stats.job_seconds[job].observe(time.monotonic() - ticket.started)

    def remember(self, keys: Iterable[Key], reason: str) -> None:
        """Note what to tell a later request that finds these chunks missing. The first key of each is enough."""
        if len(self._recent) >= _REMEMBERED_CHUNKS:
            self._older, self._recent = self._recent, {}
        self._recent.update(dict.fromkeys(keys, reason))

    def lookup(self, keys: Keys, length: int, held: int, tokens: int) -> None:
        self.stats.lookups += 1
        self.stats.hits += tokens > held
        self.stats.lookup_tokens += length
        keys.visit.miss = None

    def load(self, keys: Keys, wanted: int, tokens: int, tallies: Sequence[Tally]) -> None:
        if tokens < wanted:
            self.miss(keys, first_fault(tallies) or "missing", wanted - tokens)
        if not tokens:
            return
        sizes: dict[str, int] = {}
        for tally in tallies:
            sizes |= {tier: sizes.get(tier, 0) + size for (name, tier), size in tally.items() if name == "loaded_bytes"}
        bytes_left = sum(sizes.values())
        for tier, size in sizes.items():
            share = tokens * size // bytes_left
            self.stats.hit_tokens[tier] += share
            tokens, bytes_left = tokens - share, bytes_left - size

    def miss(self, keys: Keys | None, reason: str, tokens: int) -> None:
        self.stats.misses[reason] += 1
        self.stats.missed_tokens[reason] += tokens
        if keys is not None:
            keys.visit.miss = reason

    def explain(self, keys: Keys, tokens: int, present: Sequence[Present], chunk_tokens: int) -> str:
        """Why a lookup that met no fault found only `tokens`."""
        layout, step = keys.layout, keys.layout.key_tokens
        full = [pair for pair in zip(layout.groups, present, strict=True) if isinstance(pair[0].retention, Full)]
        if not full:
            later = keys.chain[tokens // step :]
        elif min([first_hole(pages) * group.page_tokens for group, pages in full]) >= tokens + layout.hit_tokens:
            return "no_resume_point"
        else:  # Further on, it is enough to try the keys at which whole chunks start.
            near = aligned(tokens + layout.hit_tokens, chunk_tokens)
            later = keys.chain[tokens // step : near // step]
            later += keys.chain[(near + full[0][0].page_tokens) // step - 1 :: chunk_tokens // step]
        for reasons in (self._recent, self._older):
            if (reason := next(filter(None, map(reasons.get, later)), None)) is not None:
                return reason
        return "new"


def first_fault(tallies: Iterable[Tally]) -> str | None:
    """What follows a first fault is often only its consequence."""
    return next((kind for tally in tallies for name, kind in tally if name == "faults"), None)
