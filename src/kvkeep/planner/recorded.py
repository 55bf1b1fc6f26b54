"""Replay a trace that a store recorded through the store's own manager, so that it hits as a live store would."""

import itertools
from collections.abc import Iterable
from functools import cached_property
from heapq import heappop, heappush

import numpy as np

from kvkeep.core.hints import Hints, Visit
from kvkeep.core.hits import hit_limit
from kvkeep.core.keys import Keys
from kvkeep.core.placement import Span
from kvkeep.core.retention import MARK_TOKENS, Full, State
from kvkeep.eviction import POLICIES
from kvkeep.planner.kv_size import KvSize
from kvkeep.store.jobs import Ended, Filled, Released
from kvkeep.store.metrics.stats import Tally
from kvkeep.store.metrics.trace_details import Details, layout_of
from kvkeep.store.planning.manager import Manager


class RecordedRequest(list[int]):
    """The ids of a prompt's whole blocks, as in any trace, with all else that the store noted."""

    def __init__(self, ids: Iterable[int], tokens: int, details: Details) -> None:
        super().__init__(ids)
        self.tokens, self.details, self.layout = tokens, details, layout_of(details.groups)
        self.block_tokens = self.layout.key_tokens
        self.limit = hit_limit(self.layout, tokens)
        self.held = min(details.held, tokens)
        self.length = (len(self) + len(details.reply_ids)) * self.block_tokens
        """The tokens in its whole blocks, with the reply's."""

    @property
    def size(self) -> KvSize:
        states = [group for group in self.layout.groups if isinstance(group.retention, State)]
        paged = [group for group in self.layout.groups if not isinstance(group.retention, State)]
        growth = sum(-(-group.page_bytes // group.page_tokens) for group in paged)
        return KvSize(growth, sum(group.page_bytes for group in states))

    @property
    def block_bytes(self) -> int:
        """The room for a block, in which a replay's sizes are given."""
        return max(self.size.room(self.block_tokens), 1)

    @property
    def least_block_bytes(self) -> float:
        """What a block takes in the groups of full attention, which no policy can do without."""
        full = [group for group in self.layout.groups if isinstance(group.retention, Full)]
        return sum(group.page_bytes * self.block_tokens / group.page_tokens for group in full)

    @cached_property
    def keys(self) -> tuple[Keys, Keys]:
        """Of the prompt, and of the prompt with its reply. Each block's id stands in for its tokens."""
        ids = np.array([number % (1 << 32) for number in (*self, *self.details.reply_ids)], np.uint32)
        tokens, whole = np.repeat(ids, self.block_tokens), len(self) * self.block_tokens
        hints = Hints(save=self.details.save, last_turn=self.details.last_turn, priority=self.details.priority)
        prompt = Keys(self.layout, "replay", tokens[:whole], hints=hints)
        longer = prompt.fork()
        prompt.extend(np.zeros(self.tokens - whole, np.uint32))
        longer.extend(tokens[whole:])
        return prompt, longer

    def spans(self, hit: int, length: int) -> list[Span]:
        """What an engine offers to save after it has resumed at `hit` and computed up to `length`."""
        spans = []
        for index, group in enumerate(self.layout.groups):
            end = length // group.page_tokens
            if isinstance(group.retention, State):
                pages = {at // group.page_tokens - 1 for at in self._states(group.page_tokens) if hit < at <= length}
                spans += [Span(index, page, (0,)) for page in sorted(pages) if page >= 0]
            else:
                *sinks, recent = group.needed(hit - hit % group.page_tokens) or [range(0)]
                spans += [Span(index, run.start, run) for run in (*sinks, range(recent.start, end))]
        return spans

    def _states(self, page_tokens: int) -> list[int]:
        """The snapshots that were saved, and those that the engine would have saved, had it not had a hit."""
        first, step = min([*self.details.states, self.limit]), max(MARK_TOKENS // page_tokens, 1) * page_tokens
        return [*range(step, first, step), first, *self.details.states]


class StoreCache:
    """A store's manager with a RAM tier of `size` bytes. Its jobs copy nothing, and end at once."""

    def __init__(self, policy: str, size: int, chunk_tokens: int) -> None:
        self._manager = Manager(ram=size, policy=POLICIES[policy], tiers=(), timeout=1, chunk_tokens=chunk_tokens)
        self._line = 0
        self._saves: list[tuple[int, int, Keys, list[Span]]] = []
        """A heap of the saves that follow later lookups, by the line after which they come, and then in order."""
        self._order = itertools.count()
        self.hit_tokens = 0

    def serve(self, requests: Iterable[RecordedRequest]) -> None:
        for request in requests:
            self._line += 1
            (prompt, longer), (first, last) = (keys.fork() for keys in request.keys), request.details.delays
            prompt.visit = longer.visit = Visit()
            hit = self._manager.lookup(prompt, request.held, counts=False)[0].tokens if request.tokens else 0
            self.hit_tokens += max(hit, request.held)
            if hit:  # In place of the load, which marks the hit as used.
                self._save(prompt, [Span(0, hit // request.layout.groups[0].page_tokens, ())])
            whole = len(request) * request.block_tokens
            for delay, length in {first: whole, max(first, last): request.length}.items():
                heappush(self._saves, (self._line + delay, next(self._order), longer, request.spans(hit, length)))
            while self._saves and self._saves[0][0] <= self._line:
                self._save(*heappop(self._saves)[2:])

    def _save(self, keys: Keys, spans: list[Span]) -> None:
        job = self._manager.save(keys, spans)[0].id
        for result in (Filled(job, True), Released(job), Ended(job, Tally())):
            self._manager.receive(result)
