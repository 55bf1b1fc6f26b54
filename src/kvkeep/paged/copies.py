"""Saves and loads between the pages and the store. Each is fenced, and leases its pages until it ends."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from kvkeep.core.deadlines import allowance
from kvkeep.core.keys import Key
from kvkeep.core.lease import Lease
from kvkeep.core.placement import Span
from kvkeep.paged.arena import Arena
from kvkeep.paged.index import Page, PageIndex
from kvkeep.paged.prompt import Prompt
from kvkeep.store.store import Store
from kvkeep.store.tickets import Load, Save, Ticket

_PATIENCE = 1 / 4
"""The share of `timeout` for which a page that is needed waits for its save, beyond the time for its bytes."""
_POLL_SECONDS = 0.001
_BURST = 256
"""Saves to start before waiting for them, well below the number at which the store drops them."""

Run = tuple[int, int, list[Page]]
"""A group, a position in a prompt, and the pages from there on."""


class Copy(NamedTuple):
    ticket: Ticket
    prompt: Prompt
    runs: list[Run]

    def pages(self) -> Iterator[Page]:
        return (page for _, _, pages in self.runs for page in pages)


class Copies:
    """Leases end in `collect`, on the owner's thread, so no worker ever touches the bookkeeping."""

    def __init__(self, store: Store, arena: Arena, index: PageIndex) -> None:
        self.store = store
        self.has_tiers = store.room > 0
        self.chunk_tokens = arena.layout.chunk_tokens(store.settings.chunk_tokens)
        self.in_flight: list[Copy] = []
        self.arriving: list[Copy] = []
        """The layered loads among those. Their pages are listed, and may be in use, before they are filled."""
        self.lost: set[Page] = set()
        """The pages of layered loads that failed. They are no longer listed, and no sequence may go on with them."""
        self._travelling: list[tuple[Save, set[Key]]] = []
        """Saves that have let go of their pages before any tier has them, as a device that takes snapshots allows."""
        self._arena = arena
        self._groups = arena.layout.groups
        self._index = index

    def save(self, prompt: Prompt, runs: Sequence[tuple[int, range]], *, again: bool = False) -> None:
        """Offer the chunks around these runs, as far as they are on the device and, unless `again`, still unsaved."""
        if not self.has_tiers:
            return
        offered: list[Run] = []
        for group, cells in self._cells(runs).items():
            size = self._groups[group].cell_pages(self.chunk_tokens)
            end = len(prompt.keys) // self._groups[group].page_tokens
            for cell in sorted(cells):
                run = range(cell * size, min(cell * size + size, end))
                for first, pages in present_runs(run.start, self._index.find(prompt, group, run)):
                    if again or not all(page.saved for page in pages):
                        offered.append((group, first, pages))
        if self.are_arriving(page for _, _, pages in offered for page in pages):
            self.await_arrivals()
            self.save(prompt, runs, again=again)
        elif offered:
            ticket = self.store.save(prompt.keys, _spans(offered), fence=self._arena.fence(), lease=Lease())
            for page in self._lease(Copy(ticket, prompt, offered)).pages():
                page.saved = True

    def save_pages(self, pages: Iterable[Page]) -> None:
        """Offer those of these pages that are whole and unsaved."""
        runs: defaultdict[Prompt, list[tuple[int, range]]] = defaultdict(list)
        for page in pages if self.has_tiers else ():
            if not page.saved and page.key is not None and page.prompt is not None:
                runs[page.prompt].append((page.group, range(page.index, page.index + 1)))
        for prompt, places in runs.items():
            if len(self.in_flight) >= _BURST:
                self._end(self.in_flight[: _BURST // 2])
            self.save(prompt, places)

    def load(self, prompt: Prompt, runs: list[Run], seconds: float | None = None, *, layered: bool = False) -> Copy:
        """Start filling unlisted pages. `collect` lists those that arrive, unless they are `arriving`."""
        if self._travelling:
            self._await_saves(_keys(prompt, runs))
        fence = self._arena.fence()
        ticket = self.store.load(
            prompt.keys, _spans(runs), fence=fence, lease=Lease(), timeout=seconds, layered=layered
        )
        copy = self._lease(Copy(ticket, prompt, runs))
        if ticket.stages > 1:
            self.arriving.append(copy)
            for run in runs:
                self._index.publish(prompt, *run)
        return copy

    def are_arriving(self, pages: Iterable[Page]) -> bool:
        return bool(self.arriving) and not {page for copy in self.arriving for page in copy.pages()}.isdisjoint(pages)

    def await_layer(self, group: int, segment: int) -> None:
        for copy in self.arriving:
            assert isinstance(copy.ticket, Load)
            if not self.store.wait_for_layer(copy.ticket, self._groups[group], segment):
                return self.await_arrivals()

    def await_arrivals(self) -> None:
        if self.arriving:
            self.await_loads(self.arriving)
            self._end(self.arriving)

    def await_loads(self, loads: Iterable[Copy]) -> None:
        for copy in loads:
            self.store.wait(copy.ticket)
        self.collect()

    def await_prefetch(self, prompt: Prompt) -> None:
        """Let the loads end that bring pages of this prompt."""
        if loads := [copy for copy in self.in_flight if isinstance(copy.ticket, Load)]:
            ours = set(prompt.keys.chain)
            self.await_loads(
                copy
                for copy in loads
                if any(copy.prompt.keys.pages(group, range(at, at + 1))[0] in ours for group, at, _ in copy.runs)
            )

    def free_up(self, pages: Sequence[Page]) -> None:
        """Return when no copy can touch these pages. One that is too slow is cancelled, and counted by the store."""
        if self.in_flight and (busy := {page for page in pages if page.copies}):
            self._end([copy for copy in self.in_flight if not busy.isdisjoint(copy.pages())])

    def collect(self) -> None:
        running = []
        for copy in self.in_flight:
            if not copy.ticket.done:
                running.append(copy)
                continue
            for page in copy.pages():
                page.copies -= 1
            if isinstance(copy.ticket, Save) and not copy.ticket.visible:
                self._travelling = [entry for entry in self._travelling if not entry[0].visible]
                self._travelling.append((copy.ticket, _keys(copy.prompt, copy.runs)))
            if isinstance(copy.ticket, Load) and copy.ticket.stages > 1:
                self.arriving = [other for other in self.arriving if other is not copy]
                if not copy.ticket.complete:
                    self.lost.update(copy.pages())
                    self._index.withdraw(copy.pages())
            elif isinstance(copy.ticket, Load):
                for group, first, pages in copy.runs:
                    arrived = copy.ticket.present[group][first : first + len(pages)]
                    for at, run in present_runs(
                        first, [p if ok else None for p, ok in zip(pages, arrived, strict=True)]
                    ):
                        self._index.publish(copy.prompt, group, at, run)
        self.in_flight = running

    def _await_saves(self, keys: set[Key]) -> None:
        """A sequence may resume right after its eviction. A save that is waited for in vain gets no second wait."""
        saves = [save for save, theirs in self._travelling if not keys.isdisjoint(theirs)]
        deadline = time.monotonic() + allowance(self.store.settings.timeout / 2, sum(save.size for save in saves))
        while not all(save.visible for save in saves) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self._travelling = [entry for entry in self._travelling if not entry[0].visible and entry[0] not in saves]

    def _end(self, copies: list[Copy]) -> None:
        size = sum(self._groups[group].page_bytes * len(pages) for copy in copies for group, _, pages in copy.runs)
        deadline = time.monotonic() + allowance(self.store.settings.timeout * _PATIENCE, size)
        for copy in copies:
            if not self.store.wait(copy.ticket, max(deadline - time.monotonic(), 0)):
                self.store.cancel(copy.ticket)
        if not all(self.store.wait(copy.ticket) for copy in copies):
            raise TimeoutError("the device has hung in a copy, so the pages of that copy cannot be reused")
        self.collect()

    def _lease(self, copy: Copy) -> Copy:
        self.collect()
        for page in copy.pages():
            page.copies += 1
        self.in_flight.append(copy)
        return copy

    def _cells(self, runs: Iterable[tuple[int, range]]) -> dict[int, set[int]]:
        cells: defaultdict[int, set[int]] = defaultdict(set)
        for group, run in runs:
            size = self._groups[group].cell_pages(self.chunk_tokens)
            if run:
                cells[group].update(range(run.start // size, run[-1] // size + 1))
        return cells


def present_runs(first: int, pages: Sequence[Page | None]) -> Iterator[tuple[int, list[Page]]]:
    """The stretches with no None in them, each with its position."""
    for _, members in groupby(pages, bool):
        stretch = list(members)
        if stretch[0] is not None:
            yield first, list(filter(None, stretch))
        first += len(stretch)


def _keys(prompt: Prompt, runs: list[Run]) -> set[Key]:
    return {key for group, at, pages in runs for key in prompt.keys.pages(group, range(at, at + len(pages)))}


def _spans(runs: list[Run]) -> list[Span]:
    return [Span(group, first, tuple(page.number for page in pages)) for group, first, pages in runs]
