"""The connector in the scheduler: it turns vLLM's questions and steps into calls of the store's manager."""

import logging
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

from kvkeep.core.keys import Keys
from kvkeep.core.retention import State
from kvkeep.host.sizes import format_size
from kvkeep.integrations.vllm import blocks, versions
from kvkeep.integrations.vllm.adapters import AdapterHasher
from kvkeep.integrations.vllm.admission import Admission
from kvkeep.integrations.vllm.config import own_role
from kvkeep.integrations.vllm.groups import Groups
from kvkeep.integrations.vllm.handoff import Handoff
from kvkeep.integrations.vllm.messages import Handshake, Orders, Results
from kvkeep.integrations.vllm.metrics import Meter
from kvkeep.integrations.vllm.namespace import Namespace
from kvkeep.integrations.vllm.replicas import local_replicas
from kvkeep.integrations.vllm.request_state import RequestState, start_request, transfer_params
from kvkeep.integrations.vllm.saves import Saver
from kvkeep.integrations.vllm.waiting import Waiting
from kvkeep.settings import Settings
from kvkeep.store import assembly
from kvkeep.store.housekeeping.housekeeper import Housekeeper
from kvkeep.store.jobs import Released
from kvkeep.store.planning.shared_index import SharedIndex
from kvkeep.tiers.shared_ram.opening import open_shared_ram

log = logging.getLogger("kvkeep")

_MAX_LOOKUPS = 64
"""vLLM goes on to the next request when one is deferred. A whole queue's lookups at once would miss their deadlines."""
_POLL_SECONDS = 0.01
"""The least pause between lookups of a prompt that a producer has promised. After a longer lookup it is as long."""


class Surroundings(NamedTuple):
    """vLLM's engine and scheduler, or None for one that was not found, and whether there are other connectors."""

    engine: Any
    scheduler: Any
    has_siblings: bool


class SchedulerSide:
    """Plans lookups, loads and saves for vLLM's requests. It is made after the handshakes, and waits for no tier."""

    def __init__(
        self,
        config: Any,
        cache_config: Any,
        kv_cache: Any,
        settings: Settings,
        ranks: Mapping[Any, Handshake],
        around: Surroundings,
    ) -> None:
        shakes = [ranks[rank] for rank in sorted(ranks)]
        # Pipeline stages differ. Every rank lays its RAM out for the largest page, so that offsets agree.
        sizes = map(max, zip(*(shake.page_bytes for shake in shakes), strict=True))
        self._groups = Groups(cache_config, [shake.cuts for shake in shakes])
        self._groups.check_managers(kv_cache)
        self._layout = self._groups.layout(sizes)
        chunk_tokens = self._layout.chunk_tokens(settings.chunk_tokens)
        ram = min(shake.ram for shake in shakes) // local_replicas(config.parallel_config)
        shared = _shared_index(settings, shakes)
        who, size = ("This host", shared.tier.capacity) if shared else ("Each rank", ram)
        log.info("%s keeps up to %s in RAM, in chunks of %d tokens.", who, format_size(size), chunk_tokens)
        self._trace = assembly.open_trace(settings, len(shakes))
        tiers = [name for name in shakes[0].tiers if all(name in shake.tiers for shake in shakes)]
        self._has_tiers = bool(tiers)
        self._manager = assembly.make_manager(
            settings, ram=ram, tiers=tiers, trace=self._trace, ranks=len(shakes), learnt=shakes[0].learnt, shared=shared
        )
        self.namespace = Namespace(around.engine, around.scheduler, kv_cache, shakes, self._forget)
        self._label = str(config.model_config.model)
        self._housekeeper, self._weights_id = Housekeeper(settings, manager=self._manager), settings.weights_id
        self._describe()
        self._timeout = settings.timeout
        self._kv_cache = kv_cache
        self._has_partial_hits = kv_cache.block_pool.hash_block_size < self._layout.hit_tokens
        """Whether vLLM's own cache has hits shorter than a page, of which it tells no connector."""
        self._admission = Admission(config, self._groups, kv_cache)
        self._hasher = AdapterHasher() if config.lora_config is not None else None
        media = config.model_config.multimodal_config
        # With both of its caches off, vLLM numbers media instead of hashing them.
        self._media_has_digests = bool(
            config.cache_config.enable_prefix_caching or (media and media.mm_processor_cache_gb)
        )
        self._has_states = any(isinstance(group.retention, State) for group in self._layout.groups)
        self._handoff = Handoff(own_role(config.kv_transfer_config), around.has_siblings)
        # A dense model's replicas are told that they are alone. Those of a MoE model take every step together.
        self._may_idle = config.parallel_config.data_parallel_size == 1
        self._steps_in_flight = config.max_concurrent_batches
        self._unproved_steps = 0
        self._admitted: list[RequestState] = []
        """The requests that have begun in this step."""
        self._requests: dict[str, RequestState] = {}
        self._orders = Orders()
        self.meter = Meter(self._manager)
        self.saver = Saver(config, self._groups, self._layout, chunk_tokens, kv_cache, self._manager, self.meter)
        self.waiting = Waiting(self._manager.prefetches, kv_cache, self._handoff, self.saver.publisher)

    def match(self, request: Any, held: int) -> int | None:
        """The tokens that can be loaded beyond `held`, or None while that is not known. It leases nothing."""
        if self.namespace.needs_confirming:
            self.namespace.confirm()
        state = self._requests.get(request.request_id) or self._add_request(request)
        if state.load_has_failed and not state.has_stepped_back:
            state.has_stepped_back = True
            self._admission.step_back(request)
            return None
        if (tokens := self._look_up(state, held)) is None:
            self.waiting.defer(request.request_id)
            return None
        return tokens if self._admission.allows(request, loads=tokens > 0) else None

    def admit(self, request: Any, tables: blocks.Tables, external: int) -> None:
        """vLLM has given the request blocks, and `external` tokens of them are to be loaded."""
        if (state := self._requests.get(request.request_id)) is not None:
            self._begin(state, tables, external)
        self.waiting.remove(request.request_id)

    def sources(self, request: Any, external: int) -> tuple[int, int, int]:
        """How many of a request's external tokens are to come from RAM, the disk and the pool."""
        state = self._requests[request.request_id]
        share, prefetched = (state.load.ram_share, state.load.prefetched) if state.load is not None else (0, {})
        in_ram = round(external * share * (1 - sum(prefetched.values())))
        remote = share * prefetched.get("pool", 0) + (1 - share) * state.remote_share
        in_pool = min(round(external * remote), external - in_ram)
        return in_ram, external - in_ram - in_pool, in_pool

    def plan_step(self, output: Any) -> Orders:
        if self.namespace.needs_confirming and output.num_scheduled_tokens:
            self.namespace.confirm()
        if output.has_sync_kv_loads or self._unproved_steps:
            self._await_sibling(output)
        self._admitted.clear()
        offers = output.kv_connector_block_state.boundary_state_offloads
        for name in {**output.num_scheduled_tokens, **offers} if offers else output.num_scheduled_tokens:
            state = self._requests.get(name)
            if state is not None and state.keys is not None:
                self.saver.save(self._orders, state, output.num_scheduled_tokens.get(name, 0), offers.get(name, ()))
        orders, self._orders = self._orders, Orders()
        if not self.namespace.needs_confirming:
            self.waiting.take_on(self._keys_to_prefetch)
        orders.prefetches = self.waiting.end_step()
        self.saver.end_step(orders)
        self._admission.end_step()
        if not output.num_scheduled_tokens and self._may_idle and (self.is_busy or self._awaits_a_producer()):
            orders.is_idle = all(state.request.status != RequestStatus.RUNNING for state in self._requests.values())
        return orders

    def receive(self, results: Results) -> None:
        self._manager.tiers_by_rank.update(results.tiers)
        for result in results.results:
            if self._manager.receive(result) and isinstance(result, Released):
                self.saver.leases.release(result.job)
        if self.saver.publisher is not None:
            self.saver.publisher.collect()
        self.meter.collect()

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of its reply."""
        if (state := self._requests.pop(request.request_id, None)) is not None:
            self._cancel_load(state)
            self.saver.wind_up(self._orders, state)
        self._admission.release(request.request_id)
        if self.waiting.remove(request.request_id):
            self.meter.collect()
        miss = state and (state.keys.miss if state.keys is not None else "uncacheable")
        log.debug("Request %s has ended. Its miss: %s.", request.request_id, miss)
        reply = self._handoff.promise(request, state if self._manager.saves_are_shared else None)
        return {**(reply or {}), "kvkeep_miss": miss} if transfer_params(request).get("kvkeep_explain") else reply

    @property
    def is_busy(self) -> bool:
        """Whether an idle engine should go on stepping, so that jobs reach the ranks and their results come back."""
        return self.meter.expects_results or bool(self._manager.open_lookups or self._manager.prefetches.open)

    def close(self) -> None:
        self._housekeeper.close()
        if self._trace is not None:
            self._trace.close()
        if self._hasher is not None:
            self._hasher.close()
        if self._manager.shared is not None:
            self._manager.shared.tier.close()

    def _begin(self, state: RequestState, tables: blocks.Tables, external: int) -> None:
        request = state.request
        self._admission.claim(request)
        self.namespace.note_use(request)
        if (state.keys is None or versions.skips_reading(request)) and not request.num_preemptions:
            self._manager.counters.miss(state.keys, "uncacheable", request.num_prompt_tokens - state.held)
        if state.keys is None:
            return
        state.remote_share = state.lookup.remote_share if state.lookup is not None else 0.0
        state.lookup = state.asked_at = None
        if self._has_states:
            state.states = {state.held + external, *(state.states or ())}
        if not request.num_computed_tokens:
            state.saved = state.ram_hit = state.unproved = 0
            self._admitted.append(state)
            state.is_stale = self.namespace.taints(request, state.held > 0 or self._has_partial_hits)
        if external:
            spans = blocks.spans_to_load(self._layout, self._groups.kept(tables), state.held, state.held + external)
            # vLLM itself keeps the blocks until every rank has reported the load, also after an abort.
            state.load, job = self._manager.load(state.keys, spans, self._timeout / 2, external)
            self.meter.watch(state.load)
            if self.saver.publisher is not None:
                self.saver.publisher.expect_hit(state.load, request, state.keys, spans)
            self._orders.loads.append((request.request_id, job, state.adapter_use()))
            if not state.held and state.load.ram_share == 1:
                # Offering these blocks back would only delay the first token. Lower tiers get theirs at the end.
                state.saved = state.ram_hit = external
                state.owes_prefix = self._has_tiers

    def _look_up(self, state: RequestState, held: int) -> int | None:
        request, state.held = state.request, held
        state.reuses_blocks |= held > 0 or self._has_partial_hits
        now = time.monotonic()
        state.asked_at = state.asked_at or now
        waited = now - state.asked_at
        if state.keys is None:
            if state.adapter is not None and not state.adapter.done():
                return None if waited < self._timeout else 0
            state.make_keys(self._layout, self.namespace.value, self._label)
        if state.keys is None or state.load_has_failed or versions.skips_reading(request):
            return 0
        prefetches = self._manager.prefetches
        if prefetches.open and prefetches.wait_for(state.keys_to(min(request.num_tokens, state.limit)), held):
            return None
        if state.lookup is not None and state.lookup.is_early:
            state.again_at, state.lookup = now + max(now - state.again_at, _POLL_SECONDS), None
        if state.lookup is None or held < state.held_at_lookup:
            if now < state.again_at and waited < self._timeout:
                return None
            if self._manager.open_lookups >= _MAX_LOOKUPS:
                return None
            keys = state.keys_to(min(request.num_tokens, state.limit))
            # A next turn can come before the previous one is visible. That wait and the lookup share half the timeout.
            if waited < self._timeout / 4 and self._manager.saves_of(keys, held):
                return None
            seconds = self._timeout / 2 - min(waited, self._timeout / 4)
            awaited = self._handoff.awaited(request, keys)
            state.lookup, job = self._manager.lookup(
                keys, held, seconds, (), awaited, is_patient=waited < self._timeout
            )
            state.held_at_lookup, state.again_at = held, now
            self.meter.watch(state.lookup)
            if job is not None:
                self._orders.lookups.append(job)
        return max(state.lookup.tokens - held, 0) if state.lookup.done and not state.lookup.is_early else None

    def _keys_to_prefetch(self, request: Any) -> Keys | None:
        state = self._requests.get(request.request_id) or self._add_request(request)
        if state.keys is None and (state.adapter is None or state.adapter.done()):
            state.make_keys(self._layout, self.namespace.value, self._label)
        return None if state.keys is None else state.keys_to(min(request.num_tokens, state.limit))

    def _describe(self) -> None:
        fields = {"weights_id": self._weights_id} | self.namespace.fields
        self._housekeeper.namespaces.describe(Keys(self._layout, self.namespace.value, model=self._label), fields, ())

    def _forget(self) -> None:
        """The namespace has moved. What is shared stays right for those who share it."""
        self._manager.clear_ram()
        self._describe()
        if self.saver.publisher is not None:
            self.saver.publisher.start_over()
        self.waiting.start_over()
        for state in self._requests.values():
            self._cancel_load(state)
            # A request that keeps its blocks has KV of the old weights. It gets keys again only if it starts over.
            state.keys = state.lookup = None

    def _cancel_load(self, state: RequestState) -> None:
        if state.load is not None and not state.load.done:
            self._orders.cancelled.append(state.load.id)

    def _await_sibling(self, output: Any) -> None:
        """A sibling's synchronous load fails only in its step's output, and other requests may share its blocks."""
        self._unproved_steps = (self._steps_in_flight if output.has_sync_kv_loads else self._unproved_steps) - 1
        for state in self._admitted:
            state.unproved = state.request.num_computed_tokens

    def _awaits_a_producer(self) -> bool:
        now = time.monotonic()
        return any(now < state.again_at for state in self._requests.values())

    def _add_request(self, request: Any) -> RequestState:
        lookahead = self._kv_cache.block_pool.num_hash_lookahead_tokens
        state = self._requests[request.request_id] = start_request(request, self._media_has_digests, lookahead)
        if request.lora_request is not None:
            if self._hasher is None:
                state.limit = 0
            else:
                state.adapter = self._hasher.start(request.lora_request)
        return state


def _shared_index(settings: Settings, shakes: list[Handshake]) -> SharedIndex | None:
    """The scheduler reads its own host's tier. Ranks on other hosts are asked about theirs."""
    if (tier := open_shared_ram(settings, sets_cap=False)) is None:
        return None
    local = [shake for shake in shakes if shake.shared_ram == tier.identity]
    parts = [list(dict.fromkeys(shake.parts[group] for shake in local)) for group in range(len(shakes[0].parts))]
    return SharedIndex(tier, parts.__getitem__, sees_all=len(local) == len(shakes))
