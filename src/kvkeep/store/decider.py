"""The deciding half: it owns the RAM index and the leases, plans jobs, and agrees on the ranks' results.

It is single-threaded, does no I/O and never waits. Its owner hands each job in `outbox` to every rank's mover, in
order, and each of their results to `receive`.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvkeep.core.deadlines import allowance
from kvkeep.core.hits import Present, absent, hit_limit, holes, longest_hit
from kvkeep.core.index import Piece
from kvkeep.core.keys import Key, Keys
from kvkeep.core.lease import Lease
from kvkeep.core.placement import Placement, Span, place
from kvkeep.core.retention import Full
from kvkeep.core.stages import stage_count
from kvkeep.eviction.policy import Policy
from kvkeep.eviction.use import Use
from kvkeep.store.jobs import (
    Chunk,
    Ended,
    Filled,
    Found,
    Job,
    JobId,
    Keep,
    Loaded,
    LoadJob,
    LookupJob,
    Progressed,
    RamRead,
    Released,
    Result,
    SaveJob,
    TierRead,
)
from kvkeep.store.ledger import Fate, Ledger, first_fault
from kvkeep.store.ram_index import Entry, RamEvent, RamIndex
from kvkeep.store.stats import Stats
from kvkeep.store.tickets import TIERS, Load, Lookup, Save
from kvkeep.store.uses import Uses, Witness
from kvkeep.store.worth import Cell, ranked_cells

MAX_SAVES = 1024
"""Saves in flight. More are dropped, so that a stalled tier cannot hold up the model."""
SAVE_PATIENCE = 5
"""No request waits for a save, so it gets this many times `timeout`."""
_PENDING = Keep(Chunk(0, ()))


@dataclass
class _Looking:
    ticket: Lookup
    keys: Keys
    length: int
    present: list[Present]
    holes: list[tuple[int, range]]
    held: int
    awaited: int
    is_patient: bool


@dataclass
class _Loading:
    ticket: Load
    lease: Lease
    entries: list[Entry]
    keys: Keys
    tokens: int
    progress: Counter[int] = field(default_factory=Counter)
    """By stage, the ranks that have it."""


@dataclass
class _Saving:
    ticket: Save
    lease: Lease
    entries: list[Entry] = field(default_factory=list)
    fresh: list[Entry] = field(default_factory=list)
    new_keys: list[Key] = field(default_factory=list)
    skips_ram: bool = False
    fate: Fate = field(default_factory=lambda: Fate("still_saving"))


class Decider:
    """`ram` is each rank's share in bytes. `lower_tiers` says whether the movers have any tier below it."""

    def __init__(
        self,
        *,
        ram: int,
        policy: Callable[[int], Policy],
        lower_tiers: bool,
        timeout: float,
        chunk_tokens: int | None,
        ranks: int = 1,
        witness: Witness | None = None,
    ) -> None:
        self.outbox: deque[Job] = deque()
        self._ram = RamIndex(ram, policy)
        self.uses = Uses(chunk_tokens, witness)
        self._lower_tiers = lower_tiers
        self._timeout = timeout
        self._chunk_tokens = chunk_tokens
        self._ranks = ranks
        self._ids = map(JobId, itertools.count())
        self._lookups: dict[JobId, _Looking] = {}
        self._loads: dict[JobId, _Loading] = {}
        self._saves: dict[JobId, _Saving] = {}
        self._answers: defaultdict[tuple[JobId, type], list[Any]] = defaultdict(list)
        self._queued = 0
        self.ledger = Ledger()

    def lookup(
        self,
        keys: Keys,
        held: int = 0,
        seconds: float | None = None,
        on_device: Sequence[Present] = (),
        awaited: int = 0,
        is_patient: bool = False,
    ) -> Lookup:
        """Find the longest reusable length. The engine can already continue at `held`, so those pages count too.

        Another instance has promised the length `awaited`. With `is_patient`, the caller asks again until it is there.
        """
        self.uses.begin(keys, is_lookup=True)
        ticket = Lookup(next(self._ids), self._timeout if seconds is None else seconds)
        limit = hit_limit(keys.layout, len(keys))
        state = _Looking(ticket, keys, len(keys), absent(keys.layout, limit), [], held, awaited, is_patient)
        for present, flags in zip(state.present, on_device, strict=False):
            present |= flags
        for index, (group, present) in enumerate(zip(keys.layout.groups, state.present, strict=True)):
            for run in group.needed(held - held % group.page_tokens):
                present[run.start : run.stop] = True
            present |= np.array(self._ram.has_pages(index, keys.pages(index, range(len(present)))), np.bool_)
        if self._lower_tiers and longest_hit(keys.layout, state.present, limit) < limit:
            state.holes = [(group, run) for group, present in enumerate(state.present) for run in holes(present)]
            self._lookups[ticket.id] = state
            self.outbox.append(LookupJob(ticket.id, ticket.seconds, tuple(_chunk(keys, *hole) for hole in state.holes)))
        else:
            self._answer(state)
        return ticket

    def load(
        self,
        keys: Keys,
        spans: Sequence[Span],
        lease: Lease,
        seconds: float | None = None,
        tokens: int | None = None,
        *,
        layered: bool = False,
    ) -> Load:
        """Fill the device pages of `spans`, from RAM where it has them. That spares computing `tokens`."""
        cells = self._cells(keys, spans)
        use = self.uses.describe(keys, cells)
        from_ram, from_tiers, entries, places = [], [], [], []
        for chunk, run, span, at in cells:
            for part, entry, first in self._ram.cover(chunk, run):
                if entry is not None:
                    entries.append(entry)
                    places.append(at)
                    if span is not None:
                        wanted = span if first == part.start else span.within(part)
                        from_ram.append(RamRead(entry.extent, part, place(range(first, part.stop), wanted)))
                elif span is not None:
                    from_tiers.append(TierRead(_chunk(keys, chunk.group, part).keys, span.within(part)))
        self._ram.lease(entries)
        self._touch(keys, use, entries, places)
        size = _size(keys, spans)
        seconds = allowance(self._timeout if seconds is None else seconds, size)
        ticket = Load(next(self._ids), seconds, present=absent(keys.layout, len(keys)))
        ticket.ram_share = 1 - _size(keys, [read.span for read in from_tiers]) / max(size, 1)
        if layered and from_ram and not from_tiers:  # A record that is yet to be read may yet be damaged.
            ticket.stages = stage_count(keys.layout, max(entry.size for entry in entries))
        self._loads[ticket.id] = _Loading(ticket, lease, entries, keys, tokens or _tokens(keys, spans))
        used = tuple(cell[0] for cell in cells) if self._lower_tiers else ()
        told = use if self._lower_tiers else None
        self.outbox.append(LoadJob(ticket.id, seconds, tuple(from_ram), tuple(from_tiers), used, told, ticket.stages))
        return ticket

    def save(self, keys: Keys, spans: Sequence[Span], lease: Lease, *, prefix: bool = True) -> Save:
        """Keep the pages of `spans` in every tier that lacks them. Offering more than is new costs no copy.

        The pages before them count as used too, so that they outlast their tail. That takes time in proportion to
        the sequence, so an engine that saves in many small steps can leave it to the last, with `prefix=False`.
        """
        cells = self._cells(keys, spans, prefix)
        if len(self._saves) >= MAX_SAVES:
            return self.drop_save(lease, keys)
        state, use = _Saving(Save(next(self._ids)), lease), self.uses.describe(keys, cells, prefix=prefix)
        keys.visit.has_saved = True
        # Lease what is here before making room, so that a sequence's tail never evicts its own prefix.
        covers = [self._ram.cover(chunk, run, pending=True) for chunk, run, _, _ in cells]
        found = [entry for pieces in covers for _, entry, _ in pieces if entry]
        self._ram.lease(found)
        keeps: list[Keep] = []
        ranked, places, new = [], [], []
        for (chunk, run, span, at), parent, pieces in zip(cells, use.parents, covers, strict=True):
            held = [entry for _, entry, _ in pieces if entry] if found else []
            if held:
                ranked += held
                places += [at] * len(held)
            if len(held) == len(pieces) and use.stores:
                # An entry that another save is still filling may never become complete: it is no source.
                keeps += [Keep(entry.chunk, entry.extent if entry.complete else None) for entry in held]
            elif span is None or not use.stores:
                keeps.append(Keep(chunk))
            else:
                ranked.append(Entry(chunk, len(run) * keys.layout.groups[chunk.group].page_bytes, parent))
                places.append(at)
                new.append((len(keeps), ranked[-1], place(run, span)))
                keeps.append(_PENDING)
        state.entries += found
        self._touch(keys, use, ranked, places)
        for at, entry, source in new:
            keeps[at] = self._keep_new(state, entry, source)
        if use.stores:
            self.ledger.remember([entry.chunk.keys[0] for _, entry, _ in new], state.fate)
        else:
            self.ledger.remember([chunk.keys[0] for chunk, _, _, _ in cells], Fate("not_saved"))
        if state.skips_ram and not self._lower_tiers:
            self.ledger.stats.dropped_saves["no_room"] += 1
        self._saves[state.ticket.id] = state
        self._queued += state.ticket.size
        waiting = self._queued + sum(entry.size for entry in found)
        state.ticket.seconds = allowance(SAVE_PATIENCE * self._timeout, waiting)
        told = _for_each_keep(use, covers, len(keeps)) if self._lower_tiers else None
        self.outbox.append(SaveJob(state.ticket.id, state.ticket.seconds, tuple(keeps), keys.model, told))
        return state.ticket

    def drop_save(self, lease: Lease, keys: Keys) -> Save:
        """Give up a save under backpressure."""
        self.ledger.stats.dropped_saves["backpressure"] += 1
        self.ledger.remember(keys.chain[-1:], Fate("save_dropped"))
        lease.release()
        return Save(next(self._ids), done=True, visible=True, ended=True)

    @property
    def open_lookups(self) -> int:
        return len(self._lookups)

    def saves(self) -> list[Save]:
        return [state.ticket for state in self._saves.values()]

    def saves_of(self, keys: Keys, held: int = 0) -> list[Save]:
        """The saves that are about to make pages of a sequence visible, past its first `held` tokens."""
        hidden = [state for state in self._saves.values() if not state.ticket.visible and state.new_keys]
        ours = set(keys.chain[held // keys.layout.key_tokens :]) if hidden else set()
        return [state.ticket for state in hidden if not ours.isdisjoint(state.new_keys)]

    def clear_ram(self) -> None:
        """Forget all that RAM holds, and all that saves in flight were going to add to it."""
        self._ram.clear()

    def watch_ram(self) -> list[RamEvent]:
        """A list to which the RAM tier's events are added from now on. The caller empties it."""
        self._ram.events = []
        return self._ram.events

    def receive(self, result: Result) -> None:
        """Take one rank's result. Nothing is published or released until every rank has sent the same kind."""
        if isinstance(result, Progressed):
            state = self._loads[result.job]
            state.progress[result.stage] += 1
            while state.progress[state.ticket.arrived] == self._ranks:
                state.ticket.arrived += 1
            return
        results = self._answers[result.job, type(result)]
        results.append(result)
        if isinstance(result, Found | Loaded | Ended):
            self.ledger.add(result.tally)
        if len(results) < self._ranks:
            return
        del self._answers[result.job, type(result)]
        match result:
            case Found():
                self._found(self._lookups.pop(result.job), results)
            case Loaded():
                self._loaded(self._loads.pop(result.job), results)
            case Filled():
                self._filled(self._saves[result.job], results)
            case Released():
                self._saves[result.job].ticket.done = True
                self._saves[result.job].lease.release()
            case Ended():
                self._ended(self._saves.pop(result.job), results)

    def stats(self) -> Stats:
        stats = self.ledger.snapshot()
        stats.jobs = len(self._lookups) + len(self._loads) + len(self._saves)
        stats.leases = self._ram.leases + len(self._loads) + sum(not s.ticket.done for s in self._saves.values())
        stats.ram_bytes, stats.evictions["ram"] = self._ram.used, self._ram.evictions
        return stats

    def _cells(self, keys: Keys, spans: Sequence[Span], prefix: bool = True) -> list[Cell]:
        return ranked_cells(keys, keys.layout.chunk_tokens(self._chunk_tokens), spans, prefix=prefix)

    def _touch(self, keys: Keys, use: Use, entries: list[Entry], places: list[int]) -> None:
        self._ram.touch(use, entries, places)
        if use.is_over:
            ours = set(keys.chain)
            own = [at for at, entry in enumerate(entries) if entry.chunk.keys[-1] in ours]
            self._ram.end([entries[at] for at in own], [places[at] for at in own])

    def _keep_new(self, state: _Saving, entry: Entry, source: Placement) -> Keep:
        state.ticket.size += entry.size
        state.ticket.sources.append(source)
        state.new_keys += entry.chunk.keys
        # Once one chunk has found no room, those behind it are worth less, and must not evict anything.
        if state.skips_ram or not self._ram.reserve(entry):
            self._ram.remove(entry)
            state.skips_ram = True
            return Keep(entry.chunk, None, source)
        state.entries.append(entry)
        state.fresh.append(entry)
        return Keep(entry.chunk, entry.extent, source)

    def _answer(self, state: _Looking, fault: str | None = None) -> None:
        ticket, layout = state.ticket, state.keys.layout
        ticket.tokens, ticket.done = longest_hit(layout, state.present, hit_limit(layout, state.length)), True
        is_short = ticket.tokens < state.awaited
        ticket.is_early = is_short and state.is_patient and bool(state.holes) and not fault
        if not ticket.is_early:
            cause = fault or ("not_handed_over" if is_short else None)
            self.ledger.lookup(state.keys, state.length, state.held, ticket.tokens, state.present, cause)
            self.ledger.time("lookup", ticket)

    def _found(self, state: _Looking, results: list[Found]) -> None:
        for at, (group, run) in enumerate(state.holes):
            state.present[group][run.start : run.stop] |= np.logical_and.reduce([r.present[at] for r in results])
        state.ticket.pool_share = results[0].pages["pool"] / max(results[0].pages.total(), 1)
        self._answer(state, first_fault(result.tally for result in results))

    def _loaded(self, state: _Loading, results: list[Loaded]) -> None:
        ticket = state.ticket
        arrivals = [np.zeros(len(present), np.intp) for present in ticket.present]
        for group, run in itertools.chain(*(result.runs for result in results)):
            arrivals[group][run.start : run.stop] += 1
        ticket.present = [count >= self._ranks for count in arrivals]
        ticket.complete = all(result.complete for result in results)
        tiers = {tier for result in results for name, tier in result.tally if name == "loaded_bytes"}
        ticket.tiers = tuple(tier for tier in TIERS if tier in tiers)
        self.ledger.load(state.keys, state.tokens, ticket.complete, [result.tally for result in results])
        self.ledger.time("load", ticket)
        ticket.done = True
        self._ram.release(state.entries)
        state.lease.release()

    def _filled(self, state: _Saving, results: list[Filled]) -> None:
        complete = all(result.complete for result in results)
        for entry in state.fresh:
            if complete:
                self._ram.publish(entry)
            else:
                self._ram.remove(entry)
        state.ticket.visible = not (state.skips_ram and self._lower_tiers)

    def _ended(self, state: _Saving, results: list[Ended]) -> None:
        state.ticket.visible = state.ticket.ended = True
        self._queued -= state.ticket.size
        self._ram.release(state.entries)
        is_dropped = any(name == "dropped_saves" for result in results for name, _ in result.tally)
        state.fate.reason = "save_dropped" if is_dropped or (state.skips_ram and not self._lower_tiers) else "evicted"
        self.ledger.time("save", state.ticket)


def _for_each_keep(use: Use, covers: list[list[Piece[Entry]]], keeps: int) -> Use:
    """A cell that RAM holds in several entries makes a keep of each."""
    if keeps == len(covers):
        return use
    cells = [at for at, pieces in enumerate(covers) for _ in (pieces if all(p.record for p in pieces) else [at])]
    return use._replace(places=[use.places[at] for at in cells], parents=[use.parents[at] for at in cells])


def _chunk(keys: Keys, group: int, run: range) -> Chunk:
    return Chunk(group, tuple(keys.pages(group, run)))


def _size(keys: Keys, spans: Sequence[Span]) -> int:
    return sum(len(span.pages) * keys.layout.groups[span.group].page_bytes for span in spans)


def _tokens(keys: Keys, spans: Sequence[Span]) -> int:
    """The tokens that loading these spans spares. A window or a state stands for all that came before it."""
    groups, full = keys.layout.groups, Counter[int]()
    for span in spans:
        if isinstance(groups[span.group].retention, Full):
            full[span.group] += len(span.pages) * groups[span.group].page_tokens
    return max(full.values() or [span.run.stop * groups[span.group].page_tokens for span in spans], default=0)
