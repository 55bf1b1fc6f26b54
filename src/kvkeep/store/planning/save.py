"""Plan saves, make room for them in RAM, and publish what every rank has filled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from kvkeep.core.deadlines import allowance
from kvkeep.core.extents import aligned
from kvkeep.core.keys import Key, Keys, split_keys
from kvkeep.core.placement import Span
from kvkeep.core.stamps import Stamp
from kvkeep.store.jobs import Chunks, Ended, Filled, JobId, SaveJob, by_place
from kvkeep.store.planning.chunk_order import Stretch
from kvkeep.store.planning.ram_index import Held
from kvkeep.store.planning.shared_index import SharedIndex
from kvkeep.store.tickets import Save

if TYPE_CHECKING:
    from kvkeep.store.planning.manager import Manager

MAX_SAVES = 1024
"""Saves in flight. More are dropped, so that a stalled tier cannot hold up the model."""
SAVE_PATIENCE = 5
"""No request waits for a save, so it gets this many times `timeout`."""


@dataclass
class _OpenSave:
    """A save that some rank has yet to end."""

    ticket: Save
    stamp: Stamp
    leased: list[int] = field(default_factory=list)
    new: list[int] = field(default_factory=list)
    """The entries that it is filling."""
    first_keys: list[Key] = field(default_factory=list)
    """The first key of each chunk that it copies, by which a later miss is explained."""
    copied: list[Chunks] = field(default_factory=list)
    skips_ram: bool = False

    @cached_property
    def new_keys(self) -> list[Key]:
        return [key for chunks in self.copied for key in split_keys(chunks.keys)]


class SavePlanner:
    """Gives a save's new chunks room in RAM, shows them once they are `filled`, and lets go when it has `ended`."""

    def __init__(self, manager: "Manager") -> None:
        self._manager = manager
        self.open: dict[JobId, _OpenSave] = {}
        self.are_shared = True
        """False if the save that ended last did not reach the pool."""
        self.in_flight = 0
        """The bytes that the open saves copy."""

    def save(self, keys: Keys, spans: Sequence[Span], *, prefix: bool = True) -> tuple[Save, SaveJob | None]:
        """Keep the pages of `spans` in every tier that lacks them. Offering more than is new costs no copy.

        The pages before them count as used too, so that they outlast their tail. That takes time in proportion to
        the sequence, so an engine that saves in many small steps can leave it to the last, with `prefix=False`.
        """
        manager = self._manager
        ram, stretches = manager.ram, manager.uses.stretches(keys, spans, prefix=prefix)
        manager.eraser.catch_up()
        if manager.eraser.forbids(keys, stamp := manager.stamp(keys)):
            return self.drop_save(keys, "erased"), None
        if manager.witness is not None:
            manager.witness.saved(keys, spans)
        if len(self.open) >= MAX_SAVES:
            return self.drop_save(keys), None
        state, use = _OpenSave(Save(next(manager.job_ids)), stamp), manager.uses.describe(keys, prefix=prefix)
        keys.visit.has_saved = True
        manager.on_use(keys)
        entries: list[int] = []
        places: list[int] = []
        kept, new, waiting = [], [], 0
        for stretch in stretches:
            if manager.shared is not None and use.stores:
                kept += _plan_shared(manager.shared, stretch, state)
                continue
            # Lease what is here before making room, so that a sequence's tail never evicts its own prefix.
            found = ram.cover(keys, stretch.group, stretch.run, stretch.cell_pages, pending=True)
            for held in found:
                if held.entries:
                    ram.lease(held.entries)
                    state.leased += held.entries
                    entries += held.entries
                    places += stretch.places_of(held.run)
                    waiting += len(held.entries) * held.pages * keys.layout.groups[stretch.group].page_bytes
            for chunks, added in self._plan(stretch, found, state) if use.stores else ():
                if added:
                    new.append((chunks, added))
                    entries += added
                    places += chunks.places
                else:
                    kept.append(chunks)
            if not use.stores:
                kept += stretch.chunks(stretch.run)
        if manager.shared is None:
            ram.touch(keys, use, entries, places)
        if use.stores:
            manager.counters.remember(state.first_keys, "still_saving")
        else:
            manager.counters.remember([key for row in kept for key in split_keys(row.keys)[:: row.pages]], "not_saved")
        kept += self._make_room(state, new)
        self.open[state.ticket.id] = state
        self.in_flight += state.ticket.size
        state.ticket.seconds = allowance(SAVE_PATIENCE * manager.timeout, self.in_flight + waiting)
        told, learnt = (
            (use, ram.ranking.export_if_due(use.now)) if manager.lower_tiers or manager.shared else (None, None)
        )
        return state.ticket, SaveJob(state.ticket.id, state.ticket.seconds, tuple(kept), stamp, told, learnt)

    def drop_save(self, keys: Keys, reason: str = "backpressure") -> Save:
        manager = self._manager
        manager.counters.stats.dropped_saves[reason] += 1
        last_cell = keys.chain[-manager.uses.chunk_tokens(keys) // keys.layout.key_tokens :]
        manager.counters.remember(last_cell, "save_dropped")
        return Save(next(manager.job_ids), done=True, visible=True, ended=True)

    def saves(self) -> list[Save]:
        return [state.ticket for state in self.open.values()]

    def saves_of(self, keys: Keys, held: int = 0) -> list[Save]:
        """The saves that are about to make pages of a sequence visible, past its first `held` tokens."""
        hidden = [state for state in self.open.values() if not state.ticket.visible and state.copied]
        ours = set(keys.chain[held // keys.layout.key_tokens :]) if hidden else set()
        return [state.ticket for state in hidden if not ours.isdisjoint(state.new_keys)]

    def filled(self, job: JobId, results: list[Filled]) -> None:
        manager = self._manager
        state = self.open[job]
        if all(result.complete for result in results):
            manager.ram.publish(state.new)
        else:
            manager.ram.remove(state.new)
        state.skips_ram |= any(result.skips_ram for result in results)
        state.ticket.visible = not (state.skips_ram and manager.lower_tiers)

    def released(self, job: JobId) -> None:
        self.open[job].ticket.done = True

    def ended(self, job: JobId, results: list[Ended]) -> None:
        manager = self._manager
        state = self.open.pop(job)
        state.ticket.visible = state.ticket.ended = True
        self.in_flight -= state.ticket.size
        manager.ram.release(state.leased)
        self.are_shared = all(result.is_shared for result in results)
        is_dropped = any(name == "dropped_saves" for result in results for name, _ in result.tally)
        is_dropped |= state.skips_ram and not manager.lower_tiers
        manager.counters.remember(state.first_keys, "save_dropped" if is_dropped else "evicted")
        manager.counters.time("save", state.ticket)

    def _plan(self, stretch: Stretch, found: list[Held], state: _OpenSave) -> Iterator[tuple[Chunks, list[int]]]:
        """A stretch's chunks, with a new entry for each that must be copied: a cell with any hole is copied whole."""
        ram, (keys, group, run, span, size, _) = self._manager.ram, stretch
        holes = {held.run.start // size: held.run for held in found if not held.entries}
        overlaps: dict[int, list[int]] = {cell: [] for cell in holes}
        for part, entries, _, pages in found:
            if part.start // size in holes:
                overlaps[part.start // size] += entries
            elif self._manager.lower_tiers:
                # An entry that another save is still filling may never become complete: it is no source.
                sources = zip(ram.offsets(entries), map(ram.is_complete, entries), strict=True)
                offsets = [offset if is_complete else None for offset, is_complete in sources]
                yield stretch.describe(part, pages, b"".join(map(ram.keys, entries)))._replace(offsets=offsets), []
        for cell, hole in holes.items():
            whole = range(max(cell * size, run.start), min(hole.stop + -hole.stop % size, run.stop))
            for chunks in stretch.chunks(whole):
                if span is None:
                    yield chunks, []
                    continue
                part, chunk_size = chunks.run, chunks.pages * keys.layout.groups[group].page_bytes
                state.ticket.size += len(chunks.places) * chunk_size
                state.ticket.sources.append(source := span.within(part))
                firsts = keys.pages(group, part)[:: chunks.pages]
                state.first_keys += firsts
                yield (
                    chunks._replace(span=source),
                    ram.add(chunks, firsts, chunk_size, part.start % size > 0, overlaps[cell], state.stamp),
                )

    def _make_room(self, state: _OpenSave, new: list[tuple[Chunks, list[int]]]) -> list[Chunks]:
        """Place the new chunks in RAM, the most valuable first. Those that find no room go to the lower tiers alone."""
        manager = self._manager
        wanted: list[int] = []
        places: list[int] = []
        for chunks, entries in new:
            wanted += entries
            places += chunks.places
        wanted = by_place(wanted, places)
        state.new = wanted[: manager.ram.reserve(wanted)]
        state.leased += state.new
        refused = set(wanted[len(state.new) :])
        state.skips_ram = bool(refused)
        if refused and not manager.lower_tiers:
            manager.counters.stats.dropped_saves["no_room"] += 1
        for chunks, entries in new:
            offsets: Sequence[int | None] = manager.ram.offsets(entries)
            if refused:
                offsets = [None if entry in refused else at for entry, at in zip(entries, offsets, strict=True)]
            state.copied.append(chunks._replace(offsets=offsets))
        return state.copied


def _plan_shared(shared: SharedIndex, stretch: Stretch, state: _OpenSave) -> list[Chunks]:
    """Each rank finds room for itself. List the cells with any hole as copied, and return the other chunks."""
    keys, group, run, span, size, _ = stretch
    if span is None:
        return stretch.chunks(run)
    kept, start = [], run.start
    for held in [*(shared.held(keys, group, run) if shared.sees_all else ()), range(run.stop, run.stop)]:
        first = held.start if held.start == run.start else min(aligned(held.start, size), run.stop)
        stop = held.stop if held.stop == run.stop else held.stop - held.stop % size
        if first < stop or not held:
            for chunks in stretch.chunks(range(start, first)):
                state.ticket.size += len(chunks.run) * keys.layout.groups[group].page_bytes
                state.ticket.sources.append(source := span.within(chunks.run))
                state.first_keys += keys.pages(group, chunks.run)[:: chunks.pages]
                state.copied.append(chunks._replace(span=source))
            kept += stretch.chunks(range(first, start := stop))
    return kept
