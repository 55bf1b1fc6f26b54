"""Plan saves, make room for them in RAM, and publish what every rank has filled."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvkeep.core.deadlines import allowance
from kvkeep.core.index import Piece
from kvkeep.core.keys import Key, Keys
from kvkeep.core.placement import Placement, Span, place
from kvkeep.eviction.use import Use
from kvkeep.store.jobs import Chunk, Ended, Filled, JobId, Keep, SaveJob
from kvkeep.store.metrics.miss_reasons import Fate
from kvkeep.store.planning.ram_index import Entry
from kvkeep.store.planning.state import Books
from kvkeep.store.tickets import Save

MAX_SAVES = 1024
"""Saves in flight. More are dropped, so that a stalled tier cannot hold up the model."""
SAVE_PATIENCE = 5
"""No request waits for a save, so it gets this many times `timeout`."""
_PENDING = Keep(Chunk(0, ()))


@dataclass
class _Saving:
    ticket: Save
    entries: list[Entry] = field(default_factory=list)
    fresh: list[Entry] = field(default_factory=list)
    new_keys: list[Key] = field(default_factory=list)
    skips_ram: bool = False
    fate: Fate = field(default_factory=lambda: Fate("still_saving"))


class SavePlanner:
    def __init__(self, books: Books) -> None:
        self._books = books
        self.open: dict[JobId, _Saving] = {}
        self.are_shared = True
        """False if the save that ended last did not reach the pool."""
        self._queued = 0

    def save(self, keys: Keys, spans: Sequence[Span], *, prefix: bool = True) -> tuple[Save, SaveJob | None]:
        """Keep the pages of `spans` in every tier that lacks them. Offering more than is new costs no copy.

        The pages before them count as used too, so that they outlast their tail. That takes time in proportion to
        the sequence, so an engine that saves in many small steps can leave it to the last, with `prefix=False`.
        """
        books = self._books
        cells = books.cells(keys, spans, prefix)
        if len(self.open) >= MAX_SAVES:
            return self.drop_save(keys), None
        state, use = _Saving(Save(next(books.ids))), books.uses.describe(keys, cells, prefix=prefix)
        keys.visit.has_saved = True
        # Lease what is here before making room, so that a sequence's tail never evicts its own prefix.
        covers = [books.ram.cover(chunk, run, pending=True) for chunk, run, _, _ in cells]
        found = [entry for pieces in covers for _, entry, _ in pieces if entry]
        books.ram.lease(found)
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
        books.touch(keys, use, ranked, places)
        for at, entry, source in new:
            keeps[at] = self._keep_new(state, entry, source)
        if use.stores:
            books.counters.remember([entry.chunk.keys[0] for _, entry, _ in new], state.fate)
        else:
            books.counters.remember([chunk.keys[0] for chunk, _, _, _ in cells], Fate("not_saved"))
        if state.skips_ram and not books.lower_tiers:
            books.counters.stats.dropped_saves["no_room"] += 1
        self.open[state.ticket.id] = state
        self._queued += state.ticket.size
        waiting = self._queued + sum(entry.size for entry in found)
        state.ticket.seconds = allowance(SAVE_PATIENCE * books.timeout, waiting)
        told = _for_each_keep(use, covers, len(keeps)) if books.lower_tiers else None
        return state.ticket, SaveJob(state.ticket.id, state.ticket.seconds, tuple(keeps), keys.model, told)

    def drop_save(self, keys: Keys) -> Save:
        """Give up a save under backpressure."""
        books = self._books
        books.counters.stats.dropped_saves["backpressure"] += 1
        books.counters.remember(keys.chain[-1:], Fate("save_dropped"))
        return Save(next(books.ids), done=True, visible=True, ended=True)

    def saves(self) -> list[Save]:
        return [state.ticket for state in self.open.values()]

    def saves_of(self, keys: Keys, held: int = 0) -> list[Save]:
        """The saves that are about to make pages of a sequence visible, past its first `held` tokens."""
        hidden = [state for state in self.open.values() if not state.ticket.visible and state.new_keys]
        ours = set(keys.chain[held // keys.layout.key_tokens :]) if hidden else set()
        return [state.ticket for state in hidden if not ours.isdisjoint(state.new_keys)]

    def filled(self, job: JobId, results: list[Filled]) -> None:
        books = self._books
        state = self.open[job]
        complete = all(result.complete for result in results)
        for entry in state.fresh:
            if complete:
                books.ram.publish(entry)
            else:
                books.ram.remove(entry)
        state.ticket.visible = not (state.skips_ram and books.lower_tiers)

    def released(self, job: JobId) -> None:
        self.open[job].ticket.done = True

    def ended(self, job: JobId, results: list[Ended]) -> None:
        books = self._books
        state = self.open.pop(job)
        state.ticket.visible = state.ticket.ended = True
        self._queued -= state.ticket.size
        books.ram.release(state.entries)
        self.are_shared = all(result.is_shared for result in results)
        is_dropped = any(name == "dropped_saves" for result in results for name, _ in result.tally)
        state.fate.reason = "save_dropped" if is_dropped or (state.skips_ram and not books.lower_tiers) else "evicted"
        books.counters.time("save", state.ticket)

    def _keep_new(self, state: _Saving, entry: Entry, source: Placement) -> Keep:
        state.ticket.size += entry.size
        state.ticket.sources.append(source)
        state.new_keys += entry.chunk.keys
        # Once one chunk has found no room, those behind it are worth less, and must not evict anything.
        if state.skips_ram or not self._books.ram.reserve(entry):
            self._books.ram.remove(entry)
            state.skips_ram = True
            return Keep(entry.chunk, None, source)
        state.entries.append(entry)
        state.fresh.append(entry)
        return Keep(entry.chunk, entry.extent, source)


def _for_each_keep(use: Use, covers: list[list[Piece[Entry]]], keeps: int) -> Use:
    """A cell that RAM holds in several entries makes a keep of each."""
    if keeps == len(covers):
        return use
    cells = [at for at, pieces in enumerate(covers) for _ in (pieces if all(p.record for p in pieces) else [at])]
    return use._replace(places=[use.places[at] for at in cells], parents=[use.parents[at] for at in cells])
