"""Continuous batching with chunked prefill, first come, first served.

The oldest request has the first claim on every budget and is never preempted, and each admitted request fits alone.
So every step advances the oldest, and nothing starves.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from kvkeep.core.hints import DEFAULT_PRIORITY, HintsLike, Visit, read_hints
from kvkeep.core.hits import hit_limit
from kvkeep.core.keys import Tokens
from kvkeep.core.retention import MARK_TOKENS, State
from kvkeep.errors import OutOfPagesError, PagesLostError, RequestTooLargeError, SettingsError
from kvkeep.host.sizes import enough, format_size
from kvkeep.paged import reuse
from kvkeep.paged.cache import PagedCache, check_count, check_priority
from kvkeep.paged.claims import attended_tokens, peak_pages
from kvkeep.paged.prompt import Prompt, token_array
from kvkeep.paged.reuse import Loading
from kvkeep.paged.sequence import Sequence

Schedule = Literal["max_utilization", "no_evict"]


@dataclass(eq=False)
class Request:
    """One request, made by `Scheduler.add`. Internal: `prompt`, `max_step`, `sequence`, `work` and `events`."""

    prompt_tokens: int
    max_new_tokens: int
    priority: int
    prompt: Prompt
    """The prompt and its keys, extended by each new token."""
    max_step: int
    """The longest chunk with which it still fits alone."""
    output: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    miss: str | None = None
    """Why fewer tokens were cached than could have been. Without tiers, it stays None."""
    finished: bool = False
    sequence: Sequence | None = None
    work: "Work | None" = None
    events: set[str] = field(default_factory=set)
    """The one-off events so far: fetching (to RAM), prefetched (to pages), opened, suspended, recomputed or lost."""

    @property
    def tokens(self) -> "array[int]":
        """The prompt and the output so far. Do not change it."""
        return self.prompt.tokens

    @property
    def stores(self) -> bool:
        """Whether its hints let its KV be kept. If not, no page is shared, and it is recomputed, never suspended."""
        return self.prompt.keys.hints.stores


class Work(NamedTuple):
    """Compute tokens `start` to `stop` of a request, into the pages of `sequence`."""

    request: Request
    sequence: Sequence
    start: int
    stop: int
    samples: bool
    """Whether the last of them yields a new token."""

    @property
    def tokens(self) -> list[int]:
        return self.request.tokens[self.start : self.stop].tolist()


@dataclass
class _Budget:
    """What is left of a step's limits."""

    requests: int
    tokens: int
    attended: int


class Scheduler:
    """Chooses the work of each step, within four separate limits (guarantee 6).

    They are the requests, new tokens and attended tokens of a step, and the requests that have pages at a time. That
    last one may exceed `max_batch_size` for an engine with several steps in flight.

    Under pressure, `max_utilization` suspends the youngest request, or recomputes it if no tier has room.
    `no_evict` admits a request only when there is room for it to reach its full length.
    """

    def __init__(
        self,
        cache: PagedCache,
        *,
        max_batch_size: int = 8,
        max_resident: int | None = None,
        max_step_tokens: int = 512,
        max_attended_tokens: int | None = None,
        schedule: Schedule = "max_utilization",
    ) -> None:
        if schedule not in ("max_utilization", "no_evict"):
            raise SettingsError(f"schedule: {schedule!r} is not one of max_utilization, no_evict. Example: no_evict")
        self._cache = cache
        self._layout = cache.layout
        self._no_evict = schedule == "no_evict"
        self._max_batch = check_count("max_batch_size", max_batch_size)
        self._max_resident = check_count("max_resident", max_batch_size if max_resident is None else max_resident)
        self._max_tokens = check_count("max_step_tokens", max_step_tokens)
        unlimited = max_attended_tokens is None
        self._max_attended = check_count("max_attended_tokens", 1 << 62 if unlimited else max_attended_tokens)
        self._has_states = any(isinstance(group.retention, State) for group in cache.layout.groups)
        self._mark_tokens = max(MARK_TOKENS // self._layout.hit_tokens, 1) * self._layout.hit_tokens
        self._running: list[Request] = []
        self._waiting: OrderedDict[Request, None] = OrderedDict()
        """Both are oldest first, and all that run are older than all that wait."""
        self._prefetcher = cache.store.prefetcher
        self._unfetched: OrderedDict[Request, None] = OrderedDict()
        """Those that have never run, and that the prefetcher has yet to take on."""
        self.suspended = 0
        self.recomputed = 0
        """How many requests have been suspended, and how many recomputed."""

    def __len__(self) -> int:
        """The requests that have not finished."""
        return len(self._running) + len(self._waiting)

    def add(
        self, tokens: Tokens | Prompt, max_new_tokens: int, *, priority: int = DEFAULT_PRIORITY, hints: HintsLike = None
    ) -> Request:
        """Queue a request. Raises RequestTooLargeError if it would not fit even alone."""
        prompt = self._cache.as_prompt(tokens)
        prompt = prompt.with_hints(prompt.keys.hints if hints is None else read_hints(hints))
        prompt.keys.visit = Visit()
        if not len(prompt):
            raise ValueError("a request needs at least one token")
        check_priority(priority)
        prompt = prompt.with_priority(priority)
        length = len(prompt) + check_count("max_new_tokens", max_new_tokens) - 1
        request = Request(len(prompt), max_new_tokens, prompt.keys.hints.priority, prompt, self._longest_step(length))
        self._waiting[request] = None
        if self._prefetcher.is_possible:
            self._unfetched[request] = None
        return request

    def step(self) -> list[Work]:
        """The next step's work, with its pages in place. It skips requests whose last work is not complete."""
        step: list[Work] = []
        try:
            following = self._fill(step, _Budget(self._max_batch, self._max_tokens, self._max_attended))
            if self._unfetched:
                self._prefetch_to_ram()
            if following is not None and "prefetched" not in following.events:
                self._prefetch_to_pages(following)
        except BaseException:
            for work in step:
                work.request.work = None
            raise
        if not step and len(self) and not any(request.work for request in self._running):
            raise OutOfPagesError("sequences that this scheduler does not manage leave no room for its oldest request")
        return step

    def complete(self, work: Work, token: int | None = None) -> None:
        """Report that some work has been issued, with the new token if it `samples`."""
        request = work.request
        if request.finished:
            return
        if request.work is not work:
            raise ValueError("this work has been completed already")
        if (token is not None) != work.samples:
            raise ValueError("give a token for work that samples, and for no other")
        new = token_array([] if token is None else [token])
        request.work = None
        work.sequence.advance(work.stop)
        mark = work.stop == self._next_mark(request, work.start)
        if request.stores:
            work.sequence.commit(request.tokens[work.start : work.stop], mark=mark)
        request.prompt.extend(new)
        request.output += new
        if len(request.output) == request.max_new_tokens:
            self.finish(request)

    def finish(self, request: Request) -> None:
        """End a request early, at a stop token or to cancel it. First issue any of its work that you hold."""
        request.finished, request.work = True, None
        self._stop_waiting(request)
        if request in self._running:
            self._running.remove(request)
        self._drop_pages(request)

    def _fill(self, step: list[Work], budget: _Budget) -> Request | None:
        """Returns the next in line, if all before it have got their work."""
        if not all(self._plan(request, budget, step) for request in self._running if request.work is None):
            return None
        while (request := next(iter(self._waiting), None)) is not None and self._admit(request, budget, step):
            if not self._plan(request, budget, step):
                return None
        return request

    def _prefetch_to_ram(self) -> None:
        for request in list(islice(self._unfetched, self._prefetcher.room)):
            if reuse.prefetch_to_ram(self._cache.allocator, request.prompt, is_held=True):
                request.events.add("fetching")
                del self._unfetched[request]

    def _prefetch_to_pages(self, request: Request) -> None:
        """Take the next request's hit on to idle pages. One that is on its way to RAM has to arrive there first."""
        hit = None
        if "fetching" in request.events and (hit := self._prefetcher.hit(request.prompt.keys)) is None:
            return
        if self._has_room(request):
            request.events.add("prefetched")
            if self._cache.allocator.offloader.has_tiers:
                reuse.prefetch(self._cache.allocator, request.prompt, request.priority, hit)

    def _stop_waiting(self, request: Request) -> None:
        self._waiting.pop(request, None)
        self._unfetched.pop(request, None)
        if "fetching" in request.events:
            request.events.remove("fetching")
            self._prefetcher.end(request.prompt.keys)

    def _longest_step(self, length: int) -> int:
        geometry = self._cache.allocator.geometry
        needed = geometry.slabs_for(peak_pages(self._layout, length, 1)) * geometry.slab_bytes
        if needed > geometry.size:
            raise RequestTooLargeError(
                f"a request that may reach {length + 1:,} tokens needs {format_size(needed)} of pages, and there are "
                f"{format_size(geometry.size)}. Shorten it, or raise device_size to {enough(needed)}",
                needed,
            )
        if (attended := attended_tokens(self._layout, length - 1, length)) > self._max_attended:
            raise RequestTooLargeError(
                f"a request that may reach {length + 1:,} tokens attends to {attended:,} at once. Shorten it, or raise "
                f"max_attended_tokens from {self._max_attended:,} to {attended}",
                attended,
            )
        step = self._max_tokens
        while geometry.slabs_for(peak_pages(self._layout, length, step)) > geometry.slabs:
            step //= 2
        return step

    def _plan(self, request: Request, budget: _Budget, step: list[Work]) -> bool:
        """Add a running request's next chunk. False if younger requests must not be served before it."""
        sequence = request.sequence
        assert sequence is not None
        start = sequence.history
        room = min(budget.tokens, request.max_step, budget.attended - attended_tokens(self._layout, start, start))
        stop = min(start + room, len(request.prompt))
        if self._has_states:
            stop = min(stop, self._next_mark(request, start))
        if not budget.requests or stop <= start:
            return False
        while True:
            try:
                sequence.resize(stop)
                break
            except OutOfPagesError:
                victim = self._running[-1]
                if self._no_evict or victim.work is not None or victim is self._running[0]:
                    return False
                self._preempt(victim)
                if victim is request:
                    return False
        request.work = Work(request, sequence, start, stop, stop == len(request.prompt))
        step.append(request.work)
        budget.requests -= 1
        budget.tokens -= stop - start
        budget.attended -= attended_tokens(self._layout, start, stop)
        return True

    def _next_mark(self, request: Request, start: int) -> int:
        """The next length after `start` at which recurrent states are kept, and an eager cache saves."""
        last = hit_limit(self._layout, request.prompt_tokens)
        regular = start - start % self._mark_tokens + self._mark_tokens
        return min(last, regular) if start < last else regular

    def _requeue(self, request: Request) -> None:
        self._running.remove(request)
        self._waiting[request] = None
        self._waiting.move_to_end(request, last=False)

    def _preempt(self, request: Request) -> None:
        self._requeue(request)
        assert request.sequence is not None
        if request.sequence.history and request.stores and self._can_suspend(request.sequence):
            request.sequence.suspend()
            self.suspended += _first_time(request, "suspended")
        else:
            self._recompute(request)

    def _can_suspend(self, sequence: Sequence) -> bool:
        """Whether the tiers that exist could hold all of it (guarantee 5)."""
        pages = peak_pages(self._layout, sequence.history, 1)
        size = sum(count * group.page_bytes for count, group in zip(pages, self._layout.groups, strict=True))
        return size <= self._cache.store.room

    def _recompute(self, request: Request) -> None:
        if request.sequence is not None and request.sequence.history:
            self.recomputed += _first_time(request, "recomputed")
        self._drop_pages(request)

    def _admit(self, request: Request, budget: _Budget, step: list[Work]) -> bool:
        length = len(request.prompt)
        if (
            min(budget.requests, budget.tokens, self._max_resident - len(self._running)) < 1
            or attended_tokens(self._layout, length - 1, length) > budget.attended
            or any(self._would_repeat(request, work) for work in step)
            or not self._has_room(request)
        ):
            return False
        try:
            self._open_or_resume(request)
        except OutOfPagesError:
            return False
        self._stop_waiting(request)
        self._running.append(request)
        return True

    def _open_or_resume(self, request: Request) -> None:
        if request.sequence is not None:
            try:
                return request.sequence.resume()
            except PagesLostError:
                self._recompute(request)
        request.sequence = self._cache.open_prompt(request.prompt, request.priority, self._loading(request))
        if not request.stores:
            request.sequence.stop_committing()
        if _first_time(request, "opened"):
            request.cached_tokens, request.miss = request.sequence.history, request.prompt.keys.miss

    def _loading(self, request: Request) -> Loading:
        return "whole"

    def _would_repeat(self, request: Request, work: Work) -> bool:
        """Whether this step computes a page of the request's own prompt, which it can reuse by waiting a step."""
        end = (work.start // self._layout.hit_tokens + 1) * self._layout.hit_tokens
        if self._has_states:
            end = self._next_mark(work.request, work.start)
        if request.sequence is not None or not work.request.stores or end > min(work.stop, len(request.prompt) - 1):
            return False
        at = end // self._layout.key_tokens - 1
        return request.prompt.keys.chain[at] == work.request.prompt.keys.chain[at]

    def _has_room(self, request: Request) -> bool:
        allocator = self._cache.allocator
        if self._no_evict:
            peaks = [
                peak_pages(self._layout, other.prompt_tokens + other.max_new_tokens - 1, other.max_step)
                for other in (*self._running, request)
            ]
            totals = [sum(pages) for pages in zip(*peaks, strict=True)]
            return allocator.geometry.slabs_for(totals) <= allocator.geometry.slabs
        known = request.prompt
        wanted = peak_pages(self._layout, len(known), request.max_step)
        for index, group in enumerate(self._layout.groups):  # Pages that others use already cost nothing.
            for run in group.needed(hit_limit(self._layout, len(known))):
                wanted[index] -= sum(1 for page in allocator.index.find(known, index, run) if page and page.users)
        return allocator.has_room(wanted)

    def _drop_pages(self, request: Request) -> None:
        sequence, request.sequence = request.sequence, None
        if sequence is not None:
            sequence.close()


class LayeredScheduler(Scheduler):
    """Starts requests while their hits from RAM are still arriving, for an engine with one step in flight.

    The engine calls `wait_for_layer` before it touches a layer's pages, and `wait_for_all` before it completes any
    work. If either raises PagesLostError, it abandons the step with `recover`.
    """

    def wait_for_layer(self, group: int, segment: int) -> None:
        """Return when this segment, and all before it, have arrived in every page of the group."""
        self._cache.allocator.offloader.wait_for_layer(group, segment)
        self._raise_if_lost()

    def wait_for_all(self) -> None:
        self._cache.allocator.offloader.wait_for_layered()
        self._raise_if_lost()

    def recover(self) -> None:
        """Abandon the step. A request whose load failed starts again without the tiers, ahead of the younger ones."""
        offloader = self._cache.allocator.offloader
        offloader.wait_for_layered()
        for request in self._running:
            request.work = None
        while any(map(self._has_lost_pages, self._running)):
            self._preempt(self._running[-1])
        offloader.lost.clear()

    def _loading(self, request: Request) -> Loading:
        return "none" if "lost" in request.events else "layered"

    def _preempt(self, request: Request) -> None:
        self._cache.allocator.offloader.wait_for_layered()  # Suspending would publish a lost page.
        if self._has_lost_pages(request):
            self._requeue(request)
            request.events.add("lost")
            if not request.output:  # Its hit will be counted anew.
                request.events.discard("opened")
            self._drop_pages(request)
        else:
            super()._preempt(request)

    def _has_lost_pages(self, request: Request) -> bool:
        lost, sequence = self._cache.allocator.offloader.lost, request.sequence
        return sequence is not None and any(not lost.isdisjoint(table.pages) for table in sequence.tables)

    def _raise_if_lost(self) -> None:
        if self._cache.allocator.offloader.lost:
            raise PagesLostError("a load ended before all its layers had arrived")


def _first_time(request: Request, event: str) -> bool:
    """Note an event, and return whether it is new for this request."""
    is_new = event not in request.events
    request.events.add(event)
    return is_new
