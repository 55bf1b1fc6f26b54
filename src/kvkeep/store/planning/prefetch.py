"""Bring the hits of waiting requests from the lower tiers into RAM, and hold them there until their turn.

    add --> in line --> looked up --> prefetched --> held --> end

A prefetch is only a head start. At its turn a request is looked up and loaded like any other, so a prefetch may be
left out, cut short or lost at any step.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from kvkeep.core.deadlines import allowance
from kvkeep.core.extents import aligned
from kvkeep.core.hints import Visit
from kvkeep.core.hits import Present, absent
from kvkeep.core.keys import KEY_BYTES, Key, Keys, page_key
from kvkeep.core.placement import Span, cells
from kvkeep.eviction.policy import Use
from kvkeep.store.jobs import Arrival, Cancel, Chunks, JobId, Prefetched, PrefetchJob, PrefetchOrder
from kvkeep.store.metrics.miss_reasons import first_fault
from kvkeep.store.planning.chunk_order import Stretch
from kvkeep.store.planning.lookup import pages_on_device
from kvkeep.store.planning.ram_index import Held
from kvkeep.store.tickets import Lookup, Prefetch

if TYPE_CHECKING:
    from kvkeep.store.planning.manager import Manager

MAX_WAITING = 64
"""How far into an engine's queue it looks."""
_MAX_LINE = 8
"""Requests that are taken on at a time, so that a burst neither holds up a step nor floods a tier with lookups."""
_RAM_SHARE = 1 / 2
"""The budget: this much of the RAM tier may be held for requests that wait. Saves have the rest."""
_MAX_BYTES_IN_FLIGHT = 512 << 20
"""No job starts behind more than this, since a request whose turn comes has to wait for the jobs before its own."""
_PATIENCE = 5
"""Until a request waits for it, a job gets this many times `timeout`."""
_POLL_SECONDS = 0.05
"""The pause between lookups of a prompt that another instance has promised."""


@dataclass(eq=False)
class _Waiting:
    """A request, from `add` to `end`."""

    keys: Keys
    held: int
    on_device: Sequence[Present]
    awaited: int
    is_held: bool
    since: float = field(default_factory=time.monotonic)
    lookup: Lookup | None = None
    entries: list[int] = field(default_factory=list)
    """What is held for it in RAM."""
    brought: list[int] = field(default_factory=list)
    """Those of them that its own job fills."""
    job: JobId | None = None
    arrivals: Sequence[Arrival] = ()


class _Missing(NamedTuple):
    """A chunk of a hit that neither RAM nor the device has all of."""

    chunk: Chunks
    size: int
    is_late: bool
    overlaps: list[int]

    @property
    def first_key(self) -> Key:
        return Key(self.chunk.keys[:KEY_BYTES])


@dataclass
class _OpenPrefetch:
    """A job that some rank has yet to report."""

    ticket: Prefetch
    request: _Waiting
    missing: list[_Missing]
    is_cancelled: bool = False


class PrefetchPlanner:
    """Serves requests in the order of `add`, and knows each by its keys. Call `plan` after any other call or result."""

    def __init__(self, manager: "Manager", ram: int) -> None:
        self._manager = manager
        self._budget = int(ram * _RAM_SHARE) if manager.lower_tiers else 0
        self._used = 0
        self._holders: Counter[int] = Counter()
        """By entry: the requests that it is held for. It has one lease, and counts once, for all of them."""
        self._waiting: dict[Visit, _Waiting] = {}
        self._line: list[_Waiting] = []
        self._is_blocked = False
        """Whether the first in line has been found too large for what is left of the budget."""
        self._orders: list[PrefetchOrder] = []
        self.open: dict[JobId, _OpenPrefetch] = {}

    @property
    def is_possible(self) -> bool:
        """Whether there is a tier to fetch from, and RAM to fetch into."""
        return self._budget > 0

    @property
    def room(self) -> int:
        """How many more requests `add` takes just now."""
        return min(MAX_WAITING - len(self._waiting), _MAX_LINE - len(self._line)) if self.is_possible else 0

    @property
    def is_active(self) -> bool:
        """Whether it has any request or job."""
        return bool(self._waiting or self.open)

    def add(
        self, keys: Keys, held: int = 0, on_device: Sequence[Present] = (), awaited: int = 0, *, is_held: bool = True
    ) -> bool:
        """Take on a request, unless there is no `room`. The arguments are a lookup's. If it `is_held`, `end` it."""
        if self.room and keys.visit not in self._waiting:
            self._waiting[keys.visit] = request = _Waiting(keys, held, on_device, awaited, is_held)
            self._line.append(request)
        return keys.visit in self._waiting

    def plan(self) -> list[PrefetchOrder]:
        """What every rank is to do now."""
        if not (self._line or self.open or self._orders):
            return []
        now = time.monotonic()
        for state in self.open.values():
            if now >= state.ticket.due:
                self._cancel(state, "timeout")
        lookups = [self._look_up(request, now) for request in self._line]
        for request, lookup in zip(self._line.copy(), lookups, strict=True):
            if self._is_blocked or not lookup.done or self._in_flight() >= _MAX_BYTES_IN_FLIGHT:
                break
            if not lookup.is_early:
                self._start(request, lookup.tokens)
        orders, self._orders = self._orders, []
        return orders

    def ticket(self, job: JobId) -> Prefetch:
        return self.open[job].ticket

    def hit(self, keys: Keys) -> int | None:
        """The length that was found for a request, once nothing more is going to be fetched for it."""
        request = self._waiting.get(keys.visit)
        if request is None or request.lookup is None or request in self._line:
            return None
        return (
            None if any(_serves(state, keys, request.held) for state in self.open.values()) else request.lookup.tokens
        )

    def withdraw(self, keys: Keys) -> None:
        """Start nothing more for a request. What is held for it stays until `end`."""
        if (request := self._waiting.get(keys.visit)) in self._line:
            self._leave_line(request)

    def wait_for(self, keys: Keys, held: int) -> list[Prefetch]:
        """The jobs that a request whose turn has come should wait for. From now on they have no longer than a load."""
        tickets, ahead = [], 0
        for state in self.open.values():
            ahead += state.ticket.size
            if _serves(state, keys, held):
                due = time.monotonic() + allowance(self._manager.timeout / 2, ahead)
                state.ticket.due = min(state.ticket.due, due)
                tickets.append(state.ticket)
        return tickets

    def credit(self, keys: Keys, spans: Sequence[Span]) -> dict[str, float]:
        """By tier, the fraction of these pages that was fetched for this request. Only its first load is told."""
        if (request := self._waiting.get(keys.visit)) is None or not spans:
            return {}
        arrivals, request.arrivals = request.arrivals, ()
        sizes = [group.page_bytes for group in keys.layout.groups]
        shares, total = {}, sum(len(span.pages) * sizes[span.group] for span in spans)
        for tier in {arrival.tier for arrival in arrivals}:
            present = _arrived(keys, [arrival for arrival in arrivals if arrival.tier == tier])
            counts = [int(present[span.group][span.first : span.run.stop].sum()) * sizes[span.group] for span in spans]
            shares[tier] = sum(counts) / total
        return shares

    def end(self, keys: Keys) -> None:
        """Let go of a request's hit: its load has been planned, or it has left the queue."""
        if (request := self._waiting.pop(keys.visit, None)) is None:
            return
        if request in self._line:
            self._leave_line(request)
        unwanted = self._let_go(request.entries)
        if not keys.hints.stores:
            self._manager.ram.remove(list({*unwanted} & {*request.brought}))
        self._manager.ram.release(unwanted)
        for state in self.open.values():
            is_orphan = self._waiting.get(state.request.keys.visit) is not state.request
            if is_orphan and self._holders.keys().isdisjoint(state.request.brought):
                self._cancel(state, "cancelled")

    def end_all(self) -> None:
        for request in list(self._waiting.values()):
            self.end(request.keys)

    def close(self) -> None:
        self._budget = 0
        self.end_all()

    def prefetched(self, job: JobId, results: list[Prefetched]) -> None:
        """Publish the chunks that every rank has whole."""
        manager, state = self._manager, self.open.pop(job)
        request, fault = state.request, first_fault(result.tally for result in results)
        by_rank = [_arrived(request.keys, result.arrivals) for result in results]
        for missing, entry in zip(state.missing, request.brought, strict=True):
            group, run = missing.chunk.group, missing.chunk.run
            is_whole = all(present[group][run.start : run.stop].all() for present in by_rank)
            (manager.ram.publish if is_whole else manager.ram.remove)([entry])
            if is_whole or fault in ("damaged", "missing"):
                manager.counters.remember([missing.first_key], fault if fault and not is_whole else "evicted")
        manager.ram.release(request.brought)
        request.arrivals, state.ticket.done = results[0].arrivals, True
        manager.counters.time("prefetch", state.ticket)
        if not request.is_held:
            self.end(request.keys)

    def _in_flight(self) -> int:
        return sum(state.ticket.size for state in self.open.values())

    def _cancel(self, state: _OpenPrefetch, reason: str) -> None:
        if not state.is_cancelled:
            state.is_cancelled = True
            self._orders.append(Cancel(state.ticket.id, reason))

    def _leave_line(self, request: _Waiting) -> None:
        self._line.remove(request)
        self._is_blocked = False

    def _look_up(self, request: _Waiting, now: float) -> Lookup:
        """A request's latest lookup, which is repeated while a promise has yet to come true."""
        manager, lookup = self._manager, request.lookup
        if lookup is None or (lookup.is_early and now >= lookup.started + _POLL_SECONDS):
            is_patient = now < request.since + manager.timeout
            lookup, job = manager.lookup(
                request.keys, request.held, None, request.on_device, request.awaited, is_patient, counts=False
            )
            request.lookup = lookup
            self._orders += [job] if job is not None else []
        return lookup

    def _start(self, request: _Waiting, tokens: int) -> None:
        """Hold what RAM has of a hit, and fetch the rest, unless it has to wait for the budget."""
        entries, places, missing = self._survey(request, tokens) if tokens > request.held else ([], [], [])
        room = self._budget - self._used - self._manager.ram.size({*entries} - self._holders.keys())
        if self._used and sum(aligned(each.size) for each in missing) > room:
            self._is_blocked = True
            return
        self._leave_line(request)
        if room >= 0:
            self._hold(request, entries)
            if missing := list(_fitting(missing, room)):
                self._fetch(request, entries, places, missing)
        if not request.is_held and request.job is None:
            self.end(request.keys)

    def _survey(self, request: _Waiting, tokens: int) -> tuple[list[int], list[int], list[_Missing]]:
        """The entries that hold some of a hit, their places, and its missing chunks, the most valuable first."""
        manager, keys = self._manager, request.keys
        groups = enumerate(keys.layout.groups)
        spans = [Span(index, run.start, run) for index, group in groups for run in group.needed(tokens)]
        on_device = pages_on_device(keys.layout, tokens, request.held, request.on_device)
        entries: list[int] = []
        places: list[int] = []
        missing: list[_Missing] = []
        for stretch in manager.uses.stretches(keys, spans, prefix=False):
            found = manager.ram.cover(keys, stretch.group, stretch.run, stretch.cell_pages, pending=True)
            for held in found:
                entries += held.entries
                places += stretch.places_of(held.run) if held.entries else ()
            missing += _missing(stretch, found, on_device[stretch.group])
        return entries, places, sorted(missing, key=lambda chunk: chunk.chunk.places[0])

    def _fetch(self, request: _Waiting, entries: list[int], places: list[int], missing: list[_Missing]) -> None:
        manager, keys = self._manager, request.keys
        ram, use, stamp = manager.ram, manager.uses.describe(keys), manager.stamp(keys)
        if manager.eraser.forbids(keys, stamp):
            return
        new = [ram.add(m.chunk, [m.first_key], m.size, m.is_late, m.overlaps, stamp)[0] for m in missing]
        ram.lease(new)  # Whatever the policy makes of them, they are about to be used.
        ram.touch(keys, use, entries + new, places + [each.chunk.places[0] for each in missing])
        placed = ram.reserve(new, lambda victim: not _is_protected(manager, victim, use))
        ram.release(new)
        if not placed:
            return
        request.brought, missing = new[:placed], missing[:placed]
        self._hold(request, request.brought)
        offsets = ram.offsets(request.brought)
        chunks = tuple(each.chunk._replace(offsets=[at]) for each, at in zip(missing, offsets, strict=True))
        size = sum(each.size for each in missing)
        seconds = allowance(_PATIENCE * manager.timeout, self._in_flight() + size)
        spans = [Span(chunk.group, chunk.first, chunk.run) for chunk in chunks]
        ticket = Prefetch(next(manager.job_ids), seconds, keys=keys, size=size, sources=spans)
        request.job, self.open[ticket.id] = ticket.id, _OpenPrefetch(ticket, request, missing)
        self._orders.append(PrefetchJob(ticket.id, seconds, keys.layout, chunks))

    def _hold(self, request: _Waiting, entries: list[int]) -> None:
        fresh = list({*entries} - self._holders.keys())
        self._manager.ram.lease(fresh)
        self._used += self._manager.ram.size(fresh)
        self._holders.update(entries)
        request.entries += entries

    def _let_go(self, entries: list[int]) -> list[int]:
        """Returns the entries that are no longer held for any request. They still have their lease."""
        unwanted = []
        for entry in entries:
            if left := self._holders.pop(entry) - 1:
                self._holders[entry] = left
            else:
                unwanted.append(entry)
        self._used -= self._manager.ram.size(unwanted)
        self._is_blocked &= not unwanted
        return unwanted


def _missing(stretch: Stretch, found: list[Held], on_device: Present) -> Iterator[_Missing]:
    """A cell with any hole is fetched whole, as a save copies it, so that it replaces the shorter entries in it."""
    size, run = stretch.cell_pages, stretch.run
    holes = (hole for held in found if not held.entries for hole in cells(held.run, size))
    overlaps: dict[int, list[int]] = {
        hole.start // size: [] for hole in holes if not on_device[hole.start : hole.stop].all()
    }
    for held in found:
        overlaps.get(held.run.start // size, []).extend(held.entries)
    for cell, entries in overlaps.items():
        (chunk,) = stretch.chunks(range(max(cell * size, run.start), min((cell + 1) * size, run.stop)))
        page_bytes = stretch.keys.layout.groups[stretch.group].page_bytes
        yield _Missing(chunk, chunk.pages * page_bytes, chunk.first % size > 0, entries)


def _fitting(missing: list[_Missing], room: int) -> Iterator[_Missing]:
    for each in missing:
        if (room := room - aligned(each.size)) < 0:
            return
        yield each


def _is_protected(manager: "Manager", entry: int, use: Use) -> bool:
    """Whether hints put an entry above a request's own chunks."""
    run = manager.ram.ranking.run(entry)
    return (run.until > use.now, run.level) > (use.until > 0, use.level)


def _serves(state: _OpenPrefetch, keys: Keys, held: int) -> bool:
    """Whether a job brings pages that a request lacks. Another request's job must do so up to its middle at least."""
    ticket, layout = state.ticket, keys.layout
    is_own = ticket.keys.visit is keys.visit
    if ticket.keys.layout != layout:
        return False
    span = ticket.sources[-1 if is_own else (len(ticket.sources) - 1) // 2]
    page, end = span.run[-1], span.run.stop * layout.groups[span.group].page_tokens
    return held < end <= len(keys) and page_key(keys, span.group, page) == page_key(ticket.keys, span.group, page)


def _arrived(keys: Keys, arrivals: Sequence[Arrival]) -> list[Present]:
    present = absent(keys.layout, len(keys))
    for _, group, run in arrivals:
        present[group][run.start : run.stop] = True
    return present
