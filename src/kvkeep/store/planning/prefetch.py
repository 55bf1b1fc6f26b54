"""Bring the hits of waiting requests from the lower tiers into RAM, and hold them there until their turn.

    add --> in line --> looked up --> prefetched --> held --> end

A prefetch is only a head start. At its turn a request is looked up and loaded like any other, so a prefetch may be
left out, cut short or lost at any step.
"""

import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from kvkeep.core.deadlines import allowance
from kvkeep.core.extents import aligned
from kvkeep.core.hints import Visit
from kvkeep.core.hits import Present, absent
from kvkeep.core.keys import Keys, page_key
from kvkeep.core.placement import Span, cells
from kvkeep.store.jobs import Arrival, Cancel, Chunks, JobId, Prefetched, PrefetchJob, PrefetchOrder
from kvkeep.store.metrics.miss_reasons import first_fault
from kvkeep.store.planning.chunk_order import Stretch
from kvkeep.store.planning.lookup import pages_on_device
from kvkeep.store.planning.prefetch_destinations import Destination, Missing, PrivateDestination, SharedDestination
from kvkeep.store.tickets import Lookup, Prefetch

if TYPE_CHECKING:
    from kvkeep.store.planning.manager import Manager

MAX_WAITING = 64
"""How far into an engine's queue it looks."""
_MAX_LINE = 8
"""Requests that are taken on at a time, so that a burst neither holds up a step nor floods a tier with lookups."""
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
    entries: list[Hashable] = field(default_factory=list)
    """What is held for it in RAM."""
    brought: list[Hashable] = field(default_factory=list)
    """Those of them that its own job fills."""
    job: JobId | None = None
    arrivals: Sequence[Arrival] = ()
    has_loaded: bool = False


class _Survey(NamedTuple):
    """A hit, the entries that have some of it, their places, and its missing chunks, the most valuable first."""

    stretches: list[Stretch]
    entries: list[Hashable]
    places: list[int]
    missing: list[Missing]


@dataclass
class _OpenPrefetch:
    """A job that some rank has yet to report."""

    ticket: Prefetch
    request: _Waiting
    missing: list[Missing]
    is_cancelled: bool = False


class PrefetchPlanner:
    """Serves requests in the order of `add`, and knows each by its keys. Call `plan` after any other call or result."""

    def __init__(self, manager: "Manager", ram: int) -> None:
        self._manager = manager
        shared = manager.shared
        self._ram: Destination[Any] = SharedDestination(shared) if shared else PrivateDestination(manager, ram)
        self._budget = self._ram.budget if manager.lower_tiers else 0
        self._used = 0
        self._holders: Counter[Hashable] = Counter()
        """By entry: the requests that it is held for. It has one hold, and counts once, for all of them."""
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
            if self._is_blocked or not lookup.done or self.in_flight >= _MAX_BYTES_IN_FLIGHT:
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
        arrivals, request.arrivals, request.has_loaded = request.arrivals, (), True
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
            self._ram.remove(list({*unwanted} & {*request.brought}))
        self._ram.let_go(unwanted, were_loaded=request.has_loaded)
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
        are_whole = []
        for missing in state.missing:
            group, run = missing.chunk.group, missing.chunk.run
            are_whole.append(is_whole := all(present[group][run.start : run.stop].all() for present in by_rank))
            if is_whole or fault in ("damaged", "missing"):
                manager.counters.remember([missing.first_key], fault if fault and not is_whole else "evicted")
        self._ram.filled(request.brought, are_whole)
        # In shared RAM, one rank fetches for all that have the same bytes.
        request.arrivals, state.ticket.done = max((result.arrivals for result in results), key=len), True
        manager.counters.time("prefetch", state.ticket)
        if not request.is_held:
            self.end(request.keys)

    @property
    def in_flight(self) -> int:
        """The bytes that the open prefetches copy."""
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
        survey = self._survey(request, tokens if tokens > request.held else 0)
        room = self._budget - self._used - self._ram.size({*survey.entries} - self._holders.keys())
        if self._used and sum(aligned(each.size) for each in survey.missing) > room:
            self._is_blocked = True
            return
        self._leave_line(request)
        if room >= 0:
            self._hold(request, survey.entries)
            if missing := list(_fitting(survey.missing, room)):
                self._fetch(request, survey._replace(missing=missing))
        if not request.is_held and request.job is None:
            self.end(request.keys)

    def _survey(self, request: _Waiting, tokens: int) -> _Survey:
        keys, groups = request.keys, enumerate(request.keys.layout.groups)
        spans = [Span(index, run.start, run) for index, group in groups for run in group.needed(tokens)]
        survey = _Survey(self._manager.uses.stretches(keys, spans, prefix=False) if tokens else [], [], [], [])
        on_device = pages_on_device(keys.layout, tokens, request.held, request.on_device) if tokens else []
        for stretch in survey.stretches:
            entries, places, missing = self._ram.survey(stretch, on_device[stretch.group])
            survey.entries.extend(entries)
            survey.places.extend(places)
            survey.missing.extend(missing)
        survey.missing.sort(key=lambda each: each.chunk.places[0])
        return survey

    def _fetch(self, request: _Waiting, survey: _Survey) -> None:
        manager, keys = self._manager, request.keys
        use, stamp = manager.uses.describe(keys), manager.stamp(keys)
        if manager.eraser.forbids(keys, stamp):
            return
        if not (reserved := self._ram.reserve(keys, use, survey.entries, survey.places, survey.missing)):
            return
        request.brought, chunks = [entry for entry, _ in reserved], tuple(chunk for _, chunk in reserved)
        self._hold(request, request.brought)
        missing = survey.missing[: len(chunks)]
        size = sum(each.size for each in missing)
        seconds = allowance(_PATIENCE * manager.timeout, self.in_flight + size)
        spans = [Span(chunk.group, chunk.first, chunk.run) for chunk in chunks]
        ticket = Prefetch(next(manager.job_ids), seconds, keys=keys, size=size, sources=spans)
        request.job, self.open[ticket.id] = ticket.id, _OpenPrefetch(ticket, request, missing)
        used = tuple(_others(survey.stretches, chunks)) if manager.shared else ()
        self._orders.append(PrefetchJob(ticket.id, seconds, keys.layout, chunks, used, use, stamp))

    def _hold(self, request: _Waiting, entries: list[Hashable]) -> None:
        fresh = list({*entries} - self._holders.keys())
        self._ram.hold(fresh)
        self._used += self._ram.size(fresh)
        self._holders.update(entries)
        request.entries += entries

    def _let_go(self, entries: list[Hashable]) -> list[Hashable]:
        """Returns the entries that are no longer held for any request. `let_go` must follow."""
        unwanted = []
        for entry in entries:
            if left := self._holders.pop(entry) - 1:
                self._holders[entry] = left
            else:
                unwanted.append(entry)
        self._used -= self._ram.size(unwanted)
        self._is_blocked &= not unwanted
        return unwanted


def _fitting(missing: list[Missing], room: int) -> Iterator[Missing]:
    for each in missing:
        if (room := room - aligned(each.size)) < 0:
            return
        yield each


def _others(stretches: list[Stretch], chunks: Sequence[Chunks]) -> Iterator[Chunks]:
    """The chunks of a hit besides these."""
    fetched = {(chunk.group, chunk.first) for chunk in chunks}
    for stretch in stretches:
        for cell in cells(stretch.run, stretch.cell_pages):
            if (stretch.group, cell.start) not in fetched:
                yield from stretch.chunks(cell)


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
