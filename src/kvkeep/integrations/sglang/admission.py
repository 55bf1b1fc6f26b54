"""Hold a queued request's hit back until the device has room to keep it.

SGLang loads a hit as soon as it is found, and may evict it again while the request waits. In a long queue, later hits
would push earlier ones out, and all would be recomputed. A hit that is held back is fetched into RAM meanwhile.
"""

import time
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from sglang.srt.mem_cache.hicache_storage import PoolName

from kvkeep.core.keys import Keys
from kvkeep.store.prefetcher import Prefetcher

_LONGEST_WAIT = 60.0
"""Seconds at the head of the line. Requests that need no lookup can overtake, and might never leave room."""
_IDLE_WAIT = 0.01
"""Seconds that an idle engine waits for a new lookup, so that requests which arrive together stay in one batch."""


class Hit(NamedTuple):
    """What a lookup has found: `pages` after the first `held`, which are on the device."""

    request: Any
    namespace: bytes
    keys: Keys
    held: int
    pages: int

    @property
    def held_tokens(self) -> int:
        return self.held * self.keys.layout.key_tokens


class Admission:
    """Lets hits through in the order in which the scheduler asks. `patience` is for an engine that runs nothing."""

    def __init__(self, scheduler: Any, prefetcher: Prefetcher, patience: float) -> None:
        self._scheduler, self._prefetcher, self._patience = scheduler, prefetcher, patience
        self._fetching: dict[str, Keys] = {}
        """By request: the hits that the prefetcher has taken on."""
        self._granted: dict[str, int] = {}
        """By request: the tokens of a hit that it has not begun to use."""
        self._head: PendingHit | None = None
        self._since = self._last_busy = 0.0

    @property
    def is_engine_idle(self) -> bool:
        return not self._scheduler.last_batch and self._scheduler.running_batch.is_empty()

    def admits(self, pending: "PendingHit", hit: Hit) -> bool:
        if self._is_turn_of(pending, hit):
            return True
        is_due = hit.pages and hit.request.rid not in self._fetching and self._prefetcher.room
        if is_due and self._prefetcher.add(hit.keys, hit.held_tokens):
            self._fetching[hit.request.rid] = hit.keys
        return False

    def _is_turn_of(self, pending: "PendingHit", hit: Hit) -> bool:
        if self._head is not None and self._head is not pending and not self._head.is_decided:
            return False
        now = time.monotonic()
        if self._head is not pending:
            self._head, self._since = pending, now
            self._end_prefetches()
        if tokens := hit.pages * hit.keys.layout.key_tokens:
            if not (self._has_room(tokens) or self._is_stuck(now)):
                return False
            self._granted[hit.request.rid] = tokens
        return True

    def _end_prefetches(self) -> None:
        """Those of requests that have left the queue without a load."""
        if self._fetching:
            for rid in self._fetching.keys() - self._waiting():
                self._prefetcher.end(self._fetching.pop(rid))

    def _waiting(self) -> set[str]:
        return {request.rid for request in self._scheduler.waiting_queue}

    def _has_room(self, tokens: int) -> bool:
        scheduler = self._scheduler
        if scheduler.enable_priority_scheduling:  # A line would undo its order.
            self._granted.clear()
            return True
        tree, allocator = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator
        waiting = self._waiting()
        self._granted = {rid: size for rid, size in self._granted.items() if rid in waiting}
        free = getattr(allocator, "full_available_size", allocator.available_size)()
        room: int = free + tree.full_evictable_size() + tree.linker.prefetch_size(PoolName.KV)
        return sum(self._granted.values()) + tokens <= room

    def _is_stuck(self, now: float) -> bool:
        """Waiting requests lock the pages that they have, so an engine can be idle and yet have no room."""
        if not (self._last_busy and self.is_engine_idle):
            self._last_busy = now
        return now - self._last_busy > self._patience or now - self._since > _LONGEST_WAIT


class PendingHit:
    """The future of a lookup, as SGLang polls it. It is done only when its hit has been admitted."""

    def __init__(self, lookup: Future[Hit], admission: Admission) -> None:
        self._lookup, self._admission = lookup, admission
        self.is_decided = False
        self._awaited_until = time.monotonic() + _IDLE_WAIT
        self.result, self.cancelled = lookup.result, lookup.cancelled

    def cancel(self) -> bool:
        self.is_decided = True
        return self._lookup.cancel()

    def done(self) -> bool:
        if (seconds := self._awaited_until - time.monotonic()) > 0 and self._admission.is_engine_idle:
            wait([self._lookup], seconds)
        if not self._lookup.done():
            return False
        if not self.is_decided:
            self.is_decided = self._lookup.exception() is not None or self._admission.admits(self, self.result())
        return self.is_decided
