"""Saves from device pages to the store, and loads back. Each is fenced, and leases its pages until it ends."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar
from weakref import WeakSet

from kvkeep.core.deadlines import allowance
from kvkeep.core.keys import Key, Keys
from kvkeep.core.lease import Lease
from kvkeep.core.placement import Span
from kvkeep.paged.geometry import Arena
from kvkeep.paged.page_index import Page, PageIndex
from kvkeep.paged.prompt import Prompt
from kvkeep.store.store import Store
from kvkeep.store.tickets import Load, Save

_SAVE_WAIT_SHARE = 1 / 4
"""The share of `timeout` for which a page that is needed waits for its save, beyond the time for its bytes."""
_POLL_SECONDS = 0.001
_BURST = 256
"""Saves to start before waiting for them, well below the number at which the store drops them."""

T = TypeVar("T")
K = TypeVar("K")
Run = tuple[int, int, list[Page]]
"""A group, a position in a prompt, and the pages from there on."""


class Transfer(NamedTuple):
    """One save or load in flight, and the pages that it leases."""

    ticket: Load | Save
    prompt: Prompt
    runs: list[Run]
    is_layered: bool = False
    """Whether it is a layered load, whose pages are published, and may be in use, before they are filled."""

    def pages(self) -> Iterator[Page]:
        return (page for _, _, pages in self.runs for page in pages)


class Offloader:
    """Starts and tracks transfers. Leases end in `collect`, on the owner's thread, so no worker touches a `Page`."""

    def __init__(self, store: Store, arena: Arena, index: PageIndex, eager: bool) -> None:
        self.store = store
        self.has_tiers = store.room > 0
        self.is_eager = eager and self.has_tiers
        self.chunk_tokens = arena.layout.chunk_tokens(store.settings.chunk_tokens)
        self.in_flight: list[Transfer] = []
        self.lost: set[Page] = set()
        """The pages of layered loads that failed. They are no longer published, and no sequence may go on with them."""
        self.waiting: WeakSet[Keys] = WeakSet()
        """The requests whose hits the store may be holding in RAM."""
        self._invisible_saves: list[tuple[Save, set[Key]]] = []
        """Saves that freed their pages before any tier had the bytes, as on JAX, with the keys of those pages."""
        self._arena = arena
        self._groups = arena.layout.groups
        self._index = index

    @property
    def arriving(self) -> list[Transfer]:
        """The layered loads in flight."""
        return [copy for copy in self.in_flight if copy.is_layered]

    def save(self, prompt: Prompt, runs: Sequence[tuple[int, range]], *, again: bool = False) -> None:
        """Save the chunks around these runs, as far as they are on the device and, unless `again`, still unsaved."""
        offered: list[Run] = []
        sizes = [group.cell_pages(self.chunk_tokens) for group in self._groups]
        cells = {(at, n) for at, run in runs if run for n in range(run.start // sizes[at], run[-1] // sizes[at] + 1)}
        for group, cell in sorted(cells):
            start, end = cell * sizes[group], len(prompt.keys) // self._groups[group].page_tokens
            found = self._index.find(prompt, group, range(start, min(start + sizes[group], end)))
            for is_present, run in stretches(0, found, bool):
                pages = list(filter(None, found[run.start : run.stop]))
                if is_present and (again or not all(page.saved for page in pages)):
                    offered.append((group, start + run.start, pages))
        if self.are_arriving(page for _, _, pages in offered for page in pages):
            self.wait_for_layered()
            self.save(prompt, runs, again=again)
        elif offered:
            ticket = self.store.save(prompt.keys, _spans(offered), fence=self._arena.fence(), lease=Lease())
            for page in self._lease(Transfer(ticket, prompt, offered)).pages():
                page.saved = True

    def save_pages(self, pages: Iterable[Page]) -> None:
        """Save those of these pages that are whole and unsaved."""
        runs: defaultdict[Prompt, list[tuple[int, range]]] = defaultdict(list)
        for page in pages:
            if not page.saved and page.key is not None and page.prompt is not None:
                runs[page.prompt].append((page.group, range(page.index, page.index + 1)))
        for prompt, places in runs.items():
            if len(self.in_flight) >= _BURST:
                self._finish_or_cancel(self.in_flight[: _BURST // 2])
            self.save(prompt, places)

    def load(self, prompt: Prompt, runs: list[Run], seconds: float | None = None, *, layered: bool = False) -> Transfer:
        """Start filling new pages. They are published when they have arrived, or at once if the load is layered."""
        if self._invisible_saves:
            self._wait_for_saves(_keys(prompt, runs))
        fence = self._arena.fence()
        ticket = self.store.load(
            prompt.keys, _spans(runs), fence=fence, lease=Lease(), timeout=seconds, layered=layered
        )
        copy = self._lease(Transfer(ticket, prompt, runs, ticket.stages > 1))
        if copy.is_layered:
            for run in runs:
                self._index.publish(prompt, *run)
        return copy

    def are_arriving(self, pages: Iterable[Page]) -> bool:
        """Whether a layered load is still filling any of these pages."""
        unfilled = {page for copy in self.arriving for page in copy.pages()}
        return bool(unfilled) and not unfilled.isdisjoint(pages)

    def wait_for_layer(self, group: int, segment: int) -> None:
        for copy in self.arriving:
            assert isinstance(copy.ticket, Load)
            if not self.store.wait_for_layer(copy.ticket, self._groups[group], segment):
                return self.wait_for_layered()

    def wait_for_layered(self) -> None:
        if self.arriving:
            self.wait_for_loads(self.arriving)
            self._finish_or_cancel(self.arriving)

    def wait_for_loads(self, loads: Iterable[Transfer]) -> None:
        for copy in loads:
            self.store.wait(copy.ticket)
        self.collect()

    def wait_for_prefetch(self, prompt: Prompt) -> None:
        """Wait for the loads that bring pages of this prompt."""
        if loads := [copy for copy in self.in_flight if isinstance(copy.ticket, Load)]:
            ours = set(prompt.keys.chain)
            self.wait_for_loads(
                copy
                for copy in loads
                if any(copy.prompt.keys.pages(group, range(at, at + 1))[0] in ours for group, at, _ in copy.runs)
            )

    def wait_until_idle(self, pages: Sequence[Page]) -> None:
        """Return when no copy can touch these pages. One that is too slow is cancelled, and counted by the store."""
        if self.in_flight and (busy := {page for page in pages if page.copies}):
            self._finish_or_cancel([copy for copy in self.in_flight if not busy.isdisjoint(copy.pages())])

    def collect(self) -> None:
        """End the leases of the transfers that are done, and publish the pages that were loaded."""
        running = []
        for copy in self.in_flight:
            ticket = copy.ticket
            if not ticket.done:
                running.append(copy)
                continue
            for page in copy.pages():
                page.copies -= 1
            if isinstance(ticket, Save):
                if not ticket.visible:
                    self._invisible_saves = [entry for entry in self._invisible_saves if not entry[0].visible]
                    self._invisible_saves.append((ticket, _keys(copy.prompt, copy.runs)))
            elif not copy.is_layered:
                for group, first, pages in copy.runs:
                    for has_arrived, run in stretches(0, ticket.present[group][first : first + len(pages)], bool):
                        if has_arrived:
                            self._index.publish(copy.prompt, group, first + run.start, pages[run.start : run.stop])
            elif not ticket.complete:
                self.lost.update(copy.pages())
                self._index.unpublish(copy.pages())
        self.in_flight = running

    def _wait_for_saves(self, keys: set[Key]) -> None:
        """Wait for the saves of these keys to reach a tier, once each: a sequence may resume right after eviction."""
        saves = [save for save, theirs in self._invisible_saves if not keys.isdisjoint(theirs)]
        deadline = time.monotonic() + allowance(self.store.settings.timeout / 2, sum(save.size for save in saves))
        while not all(save.visible for save in saves) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self._invisible_saves = [e for e in self._invisible_saves if not e[0].visible and e[0] not in saves]

    def _finish_or_cancel(self, copies: list[Transfer]) -> None:
        size = sum(self._groups[group].page_bytes * len(pages) for copy in copies for group, _, pages in copy.runs)
        deadline = time.monotonic() + allowance(self.store.settings.timeout * _SAVE_WAIT_SHARE, size)
        for copy in copies:
            if not self.store.wait(copy.ticket, max(deadline - time.monotonic(), 0)):
                self.store.cancel(copy.ticket)
        if not all(self.store.wait(copy.ticket) for copy in copies):
            raise TimeoutError("the device has hung in a copy, so the pages of that copy cannot be reused")
        self.collect()

    def _lease(self, copy: Transfer) -> Transfer:
        self.collect()
        for page in copy.pages():
            page.copies += 1
        self.in_flight.append(copy)
        return copy


def stretches(first: int, items: Iterable[T], key: Callable[[T], K]) -> Iterator[tuple[K, range]]:
    """Split items, which are numbered from `first`, wherever their key changes."""
    for value, members in groupby(items, key):
        run = range(first, first + len(list(members)))
        yield value, run
        first = run.stop


def _keys(prompt: Prompt, runs: list[Run]) -> set[Key]:
    return {key for group, at, pages in runs for key in prompt.keys.pages(group, range(at, at + len(pages)))}


def _spans(runs: list[Run]) -> list[Span]:
    return [Span(group, first, tuple(page.number for page in pages)) for group, first, pages in runs]
