"""Plan loads, and agree on the pages that every rank has received."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import and_
from typing import TYPE_CHECKING, NamedTuple

from kvkeep.core.deadlines import allowance
from kvkeep.core.hits import Present, absent, longest_hit
from kvkeep.core.keys import Keys
from kvkeep.core.placement import Span, cells
from kvkeep.core.retention import Full
from kvkeep.core.stages import stage_count
from kvkeep.eviction.policy import Use
from kvkeep.store.jobs import JobId, Loaded, LoadJob, Progressed, RamRead, TierRead
from kvkeep.store.metrics.stats import Tally
from kvkeep.store.planning.chunk_order import Stretch
from kvkeep.store.planning.shared_index import SharedIndex
from kvkeep.store.tickets import Load

if TYPE_CHECKING:
    from kvkeep.store.planning.manager import Manager


@dataclass
class _OpenLoad:
    """A load that some rank has yet to report."""

    ticket: Load
    leased: list[int]
    keys: Keys
    spans: Sequence[Span]
    tokens: int | None
    progress: list[int]
    """By stage, the ranks that have it."""


class _Sources(NamedTuple):
    """Where a load's pages are to come from."""

    from_ram: list[RamRead]
    from_tiers: list[TierRead]
    in_ram: list[Span]
    leased: list[int]
    largest: int
    """The size of the largest chunk in RAM."""


class LoadPlanner:
    """Leases a load's chunks in RAM until every rank has reported, and leaves the other pages to the lower tiers."""

    def __init__(self, manager: "Manager") -> None:
        self._manager = manager
        self.open: dict[JobId, _OpenLoad] = {}
        self.in_flight = 0
        """The bytes that the open loads copy."""

    def load(
        self,
        keys: Keys,
        spans: Sequence[Span],
        seconds: float | None = None,
        tokens: int | None = None,
        *,
        layered: bool = False,
    ) -> tuple[Load, LoadJob]:
        """Fill the device pages of `spans`, from RAM where it has them.

        An engine that will use all of it or none says how many `tokens` that is.
        """
        manager = self._manager
        shared, stretches, use = manager.shared, manager.uses.stretches(keys, spans), manager.uses.describe(keys)
        manager.on_use(keys)
        sources = _in_shared_ram(shared, keys, stretches) if shared else self._lease(keys, stretches, use)
        from_ram, from_tiers, in_ram, leased, largest = sources
        size = _size(keys, spans)
        seconds = allowance(manager.timeout if seconds is None else seconds, size)
        ticket = Load(next(manager.job_ids), seconds, present=absent(keys.layout, len(keys)))
        ticket.ram_share = _size(keys, in_ram) / size if from_tiers else 1.0
        ticket.prefetched = manager.prefetches.credit(keys, in_ram)
        if layered and in_ram and ticket.ram_share == 1:  # A record that is yet to be read may yet be damaged.
            ticket.stages = stage_count(keys.layout, largest)
        self.in_flight += size
        self.open[ticket.id] = _OpenLoad(ticket, leased, keys, tuple(spans), tokens, [0] * (ticket.stages + 1))
        told = use if manager.lower_tiers or shared else None
        used = tuple(chunks for stretch in stretches if told for chunks in stretch.chunks(stretch.run))
        grid = tuple(group.cell_pages(manager.uses.chunk_tokens(keys)) for group in keys.layout.groups if shared)
        return ticket, LoadJob(ticket.id, seconds, tuple(from_ram), tuple(from_tiers), used, told, ticket.stages, grid)

    def progressed(self, result: Progressed) -> None:
        state = self.open[result.job]
        state.progress[result.stage] += 1
        while state.progress[state.ticket.arrived] == self._manager.ranks:
            state.ticket.arrived += 1

    def loaded(self, job: JobId, results: list[Loaded]) -> None:
        manager = self._manager
        state = self.open.pop(job)
        self.in_flight -= _size(state.keys, state.spans)
        ticket = state.ticket
        ticket.complete = all(result.complete for result in results)
        ticket.present = _arrived(ticket.present, results[:1] if ticket.complete else results)
        tallies = [_by_origin(result.tally, ticket.prefetched) for result in results]
        manager.counters.add(tallies)
        tiers = {tier for tally in tallies for name, tier in tally if name == "loaded_bytes"}
        ticket.tiers = tuple(tier for tier in ("ram", *manager.lower_tiers) if tier in tiers)
        wanted = state.tokens or _tokens(state.keys, state.spans)
        usable = wanted if ticket.complete else 0 if state.tokens else _usable(state, wanted)
        manager.counters.load(state.keys, wanted, usable, tallies)
        manager.counters.time("load", ticket)
        ticket.done = True
        manager.ram.release(state.leased)

    def _lease(self, keys: Keys, stretches: list[Stretch], use: Use) -> _Sources:
        ram = self._manager.ram
        from_ram, from_tiers, entries = [], [], []
        places: list[int] = []
        largest = 0
        for stretch in stretches:
            _, group, run, span, cell_pages, _ = stretch
            for held in ram.cover(keys, group, run, cell_pages):
                if held.entries:
                    entries += held.entries
                    places += stretch.places_of(held.run)
                    largest = max(largest, held.pages * keys.layout.groups[group].page_bytes)
                    if span is not None:
                        from_ram.append(
                            RamRead(ram.offsets(held.entries), held.first, held.pages, span.within(held.run))
                        )
                elif span is not None:
                    from_tiers += [
                        TierRead(tuple(keys.pages(group, cell)), span.within(cell))
                        for cell in cells(held.run, cell_pages)
                    ]
        ram.lease(entries)
        ram.touch(keys, use, entries, places)
        return _Sources(from_ram, from_tiers, [read.span for read in from_ram], entries, largest)


def _in_shared_ram(shared: SharedIndex, keys: Keys, stretches: list[Stretch]) -> _Sources:
    """Each rank finds the chunks for itself."""
    reads, in_ram, largest = [], [], 0
    for _, group, run, span, cell_pages, _ in stretches:
        if span is not None:
            reads.append(TierRead(tuple(keys.pages(group, run)), span))
            in_ram += [span if held == run else span.within(held) for held in shared.expected(keys, group, run)]
            largest = max(largest, min(cell_pages, run.stop) * keys.layout.groups[group].page_bytes)
    return _Sources([], reads, in_ram, [], largest)


def _arrived(nothing: list[Present], results: list[Loaded]) -> list[Present]:
    """The pages that are in all of these results."""
    present = [flags.copy() for flags in nothing]
    for group, run in results[0].runs:
        present[group][run.start : run.stop] = True
    return list(map(and_, present, _arrived(nothing, results[1:]))) if results[1:] else present


def _by_origin(tally: Tally, prefetched: dict[str, float]) -> Tally:
    """A rank's counts, with the bytes that were prefetched under the tiers that had them."""
    if not prefetched:
        return tally
    moved, in_ram, share = tally.copy(), tally["loaded_bytes", "ram"], 0.0
    for tier, part in prefetched.items():
        size, share = round((share + part) * in_ram) - round(share * in_ram), share + part
        moved["loaded_bytes", tier] += size
        moved["loaded_bytes", "ram"] -= size
    return +moved


def _size(keys: Keys, spans: Sequence[Span]) -> int:
    return sum([len(span.pages) * keys.layout.groups[span.group].page_bytes for span in spans])


def _tokens(keys: Keys, spans: Sequence[Span]) -> int:
    """The tokens that loading these spans spares. A window or a state stands for all that came before it."""
    groups, full = keys.layout.groups, [0] * len(keys.layout.groups)
    for span in spans:
        if isinstance(groups[span.group].retention, Full):
            full[span.group] += len(span.pages) * groups[span.group].page_tokens
    return max(full) or max([span.run.stop * groups[span.group].page_tokens for span in spans], default=0)


def _usable(state: _OpenLoad, wanted: int) -> int:
    """How many of the wanted tokens an incomplete load spares. The device has the pages that were not asked for."""
    layout, present = state.keys.layout, [pages.copy() for pages in state.ticket.present]
    end = max(span.run.stop * layout.groups[span.group].page_tokens for span in state.spans)
    for index, (group, pages) in enumerate(zip(layout.groups, present, strict=True)):
        for run in group.needed(end - end % group.page_tokens):
            pages[run.start : run.stop] = True
        for span in state.spans:
            if span.group == index:
                pages[span.first : span.run.stop] = state.ticket.present[index][span.first : span.run.stop]
    return min(max(wanted - (end - longest_hit(layout, present, end)), 0), wanted - 1)
