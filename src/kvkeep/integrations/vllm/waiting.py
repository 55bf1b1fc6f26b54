"""Have the hits of the requests in vLLM's queue prefetched.

vLLM asks a connector about a request only at the head of its queue, and not at all while its batch is full. So the
queue is followed here, from each request's arrival until it gets blocks.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any

from kvkeep.core.keys import Keys
from kvkeep.integrations.vllm import versions
from kvkeep.integrations.vllm.events import Publisher
from kvkeep.integrations.vllm.handoff import Handoff
from kvkeep.store.jobs import PrefetchJob, PrefetchOrder
from kvkeep.store.planning.prefetch import MAX_WAITING, PrefetchPlanner


class Waiting:
    """Hands requests to the planner in their order of arrival, once a step has left them waiting."""

    def __init__(self, planner: PrefetchPlanner, kv_cache: Any, handoff: Handoff, publisher: Publisher | None) -> None:
        self._planner, self._kv_cache, self._handoff, self._publisher = planner, kv_cache, handoff, publisher
        self._new: dict[str, Any] = {}
        self._taken: dict[str, tuple[Any, Keys]] = {}
        self._deferred: set[str] = set()

    def add(self, request: Any) -> None:
        if self._planner.is_possible and not versions.skips_reading(request):
            self._new[request.request_id] = request

    def defer(self, name: str) -> None:
        """In this step a request has waited only for its lookup. Its load may be next, and needs no detour."""
        self._deferred.add(name)

    def remove(self, name: str) -> bool:
        """A request has got blocks, or has ended. Returns whether the planner had it."""
        self._new.pop(name, None)
        if (taken := self._taken.pop(name, None)) is not None:
            self._planner.end(taken[1])
        return taken is not None

    def start_over(self) -> None:
        """The planner has forgotten all requests, and their keys no longer hold."""
        self._new, self._taken = {name: request for name, (request, _) in self._taken.items()} | self._new, {}

    def take_on(self, keys_of: Callable[[Any], Keys | None]) -> None:
        """Fill the planner's room. A request that has no keys, or none yet, stays where it is."""
        room = self._planner.room
        for name, request in list(islice(self._new.items(), MAX_WAITING)) if room and self._new else ():
            if room and name not in self._deferred and (keys := keys_of(request)) is not None:
                room, self._taken[name] = room - 1, (self._new.pop(name), keys)
                self._planner.add(keys, self._on_device(request), awaited=self._handoff.awaited(request, keys))

    def end_step(self) -> list[PrefetchOrder]:
        self._deferred.clear()
        orders = self._planner.plan()
        for order in orders:
            if self._publisher is not None and isinstance(order, PrefetchJob):
                ticket = self._planner.ticket(order.id)
                request = next(request for request, keys in self._taken.values() if keys is ticket.keys)
                self._publisher.expect(ticket, request, ticket.keys, ticket.sources)
        return orders

    def _on_device(self, request: Any) -> int:
        """The tokens that vLLM's own cache has just now."""
        if not self._kv_cache.enable_caching:
            return 0
        return int(self._kv_cache.coordinator.find_longest_cache_hit(request.block_hashes, request.num_tokens - 1)[1])
