"""Answer lookups from the RAM index, and from what all ranks find in their tiers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kvkeep.core.hits import Present, absent, hit_limit, holes, longest_hit
from kvkeep.core.keys import Keys
from kvkeep.core.layout import Layout
from kvkeep.core.position import Position
from kvkeep.store.jobs import Chunk, Found, JobId, LookupJob
from kvkeep.store.metrics.miss_reasons import first_fault
from kvkeep.store.tickets import Lookup

if TYPE_CHECKING:
    from kvkeep.store.planning.manager import Manager


@dataclass
class _OpenLookup:
    """What `lookup` was given, and the pages found so far."""

    ticket: Lookup
    keys: Keys
    length: int
    limit: int
    present: list[Present]
    holes: list[tuple[int, range]]
    held: int
    awaited: int
    is_patient: bool
    counts: bool


class LookupPlanner:
    """Answers at once if RAM has the longest possible hit, or is the only tier. Otherwise a job asks for the holes."""

    def __init__(self, manager: "Manager") -> None:
        self._manager = manager
        self.open: dict[JobId, _OpenLookup] = {}

    def lookup(
        self,
        keys: Keys,
        held: int = 0,
        seconds: float | None = None,
        on_device: Sequence[Present] = (),
        awaited: int = 0,
        is_patient: bool = False,
        counts: bool = True,
    ) -> tuple[Lookup, LookupJob | None]:
        """Find the longest reusable length. The engine can already continue at `held`, so those pages count too.

        Another instance has promised the length `awaited`. With `is_patient`, the caller asks again until it is there.
        """
        manager, shared = self._manager, self._manager.shared
        manager.eraser.catch_up()
        manager.uses.begin(keys, is_lookup=True)
        ticket = Lookup(next(manager.job_ids), manager.timeout if seconds is None else seconds)
        length, tokens = len(keys), manager.uses.chunk_tokens(keys)
        limit = hit_limit(keys.layout, length)
        found = pages_on_device(keys.layout, limit, held, on_device)
        if counts and manager.witness is not None:
            manager.witness.looked_up(keys, longest_hit(keys.layout, found, limit))
        state = _OpenLookup(ticket, keys, length, limit, found, [], held, awaited, is_patient, counts)
        for index, (group, present) in enumerate(zip(keys.layout.groups, state.present, strict=True)):
            for run, entries, _, _ in manager.ram.cover(keys, index, range(len(present)), group.cell_pages(tokens)):
                if entries:
                    present[run.start : run.stop] = True
            for run in [run for hole in holes(present) for run in shared.look_up(keys, index, hole)] if shared else ():
                present[run.start : run.stop] = True
        may_have_more = manager.lower_tiers or (shared and not shared.sees_all)
        if may_have_more and longest_hit(keys.layout, state.present, limit) < limit:
            state.holes = [(group, run) for group, present in enumerate(state.present) for run in holes(present)]
            self.open[ticket.id] = state
            chunks = tuple(
                Chunk(group, tuple(keys.pages(group, run)), Position.of(keys, group, run, tokens))
                for group, run in state.holes
            )
            return ticket, LookupJob(ticket.id, ticket.seconds, chunks)
        self._answer(state)
        return ticket, None

    def found(self, job: JobId, results: list[Found]) -> None:
        state = self.open.pop(job)
        for at, (group, run) in enumerate(state.holes):
            state.present[group][run.start : run.stop] |= np.logical_and.reduce([r.present[at] for r in results])
        state.ticket.remote_share = results[0].remote_share
        self._answer(state, first_fault(result.tally for result in results))

    def _answer(self, state: _OpenLookup, fault: str | None = None) -> None:
        ticket, layout, limit = state.ticket, state.keys.layout, state.limit
        ticket.tokens, ticket.done = longest_hit(layout, state.present, limit), True
        is_short = ticket.tokens < state.awaited
        ticket.is_early = is_short and state.is_patient and bool(state.holes) and not fault
        if state.counts and not ticket.is_early:
            cause = fault or ("not_handed_over" if is_short else None)
            counters, keys = self._manager.counters, state.keys
            counters.lookup(keys, state.length, state.held, ticket.tokens)
            if ticket.tokens < limit:
                cause = cause or counters.explain(
                    keys, ticket.tokens, state.present, self._manager.uses.chunk_tokens(keys)
                )
                counters.miss(keys, cause, limit - ticket.tokens)
            counters.time("lookup", ticket)


def pages_on_device(layout: Layout, tokens: int, held: int, flags: Sequence[Present]) -> list[Present]:
    """Of the first `tokens`, the pages that are flagged, and those that the engine needs to continue at `held`."""
    found = absent(layout, tokens)
    for present, flagged in zip(found, flags, strict=False):
        present |= flagged[: len(present)]
    for group, present in zip(layout.groups, found, strict=True) if held else ():
        for run in group.needed(held - held % group.page_tokens):
            present[run.start : run.stop] = True
    return found
