"""The connector in the scheduler: it turns vLLM's questions and steps into calls of the store's manager."""

import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vllm.v1.request import RequestStatus

from kvkeep.core.keys import Keys, digest
from kvkeep.core.layout import Group, Layout
from kvkeep.core.placement import Span
from kvkeep.core.retention import State
from kvkeep.host.sizes import format_size
from kvkeep.integrations.vllm import blocks, support, versions
from kvkeep.integrations.vllm.adapters import AdapterHasher
from kvkeep.integrations.vllm.events import Publisher
from kvkeep.integrations.vllm.handoff import Handoff
from kvkeep.integrations.vllm.messages import Handshake, Orders
from kvkeep.integrations.vllm.metrics import Meter
from kvkeep.integrations.vllm.replicas import local_replicas
from kvkeep.integrations.vllm.request_state import RequestState, start_request, transfer_params
from kvkeep.settings import Settings
from kvkeep.store import assembly
from kvkeep.store.jobs import Released, Result
from kvkeep.store.tickets import Save

log = logging.getLogger("kvkeep")

_MAX_LOOKUPS = 64
"""vLLM goes on to the next request when one is deferred. A whole queue's lookups at once would miss their deadlines."""
_POLL_SECONDS = 0.01
"""The least pause between lookups of a prompt that a producer has promised. After a longer lookup it is as long."""


class SchedulerSide:
    """Plans lookups, loads and saves for vLLM's requests. It is made after the ranks' handshakes, and never waits."""

    def __init__(
        self, config: Any, cache_config: Any, kv_cache: Any, settings: Settings, ranks: Mapping[Any, Handshake]
    ) -> None:
        shakes = [ranks[rank] for rank in sorted(ranks)]
        # Pipeline stages differ. Every rank lays its RAM out for the largest page, so that offsets agree.
        sizes = map(max, zip(*(shake.page_bytes for shake in shakes), strict=True))
        self._layout = Layout(
            tuple(
                Group(support.retention(group), group.kv_cache_spec.block_size, (size,))
                for group, size in zip(cache_config.kv_cache_groups, sizes, strict=True)
            )
        )
        self._chunk_tokens = self._layout.chunk_tokens(settings.chunk_tokens)
        ram = min(shake.ram for shake in shakes) // local_replicas(config.parallel_config)
        log.info("Each rank keeps up to %s in RAM, in chunks of %d tokens.", format_size(ram), self._chunk_tokens)
        self._trace = assembly.open_trace(settings)
        tiers = [name for name in shakes[0].tiers if all(name in shake.tiers for shake in shakes)]
        self._has_tiers = bool(tiers)
        self._manager = assembly.make_manager(
            settings, ram=ram, tiers=tiers, trace=self._trace, ranks=len(shakes), learnt=shakes[0].learnt
        )
        self._namespace = digest("vllm 1", *(shake.fingerprint or os.urandom(32) for shake in shakes))
        self._label = str(config.model_config.model)
        self._timeout = settings.timeout
        self._kv_cache = kv_cache
        self._leases = blocks.BlockLeases(kv_cache.block_pool)
        self._hasher = AdapterHasher() if config.lora_config is not None else None
        media = config.model_config.multimodal_config
        # With both of its caches off, vLLM numbers media instead of hashing them.
        self._media_has_digests = bool(
            config.cache_config.enable_prefix_caching or (media and media.mm_processor_cache_gb)
        )
        has_states = any(isinstance(group.retention, State) for group in self._layout.groups)
        self._saves_running_states = has_states and config.speculative_config is None
        self._has_states = has_states
        self._handoff = Handoff(config.kv_transfer_config.kv_role)
        self._requests: dict[str, RequestState] = {}
        self._orders = Orders()
        self.meter = Meter(self._manager)
        events = config.kv_events_config
        self.publisher = None
        if events is not None and events.enable_kv_cache_events:
            self.publisher = Publisher(self._manager, self._layout, kv_cache.block_pool.hash_block_size)

    def match(self, request: Any, held: int) -> int | None:
        """The tokens that can be loaded beyond `held`, or None while that is not known. It leases nothing."""
        state = self._requests.get(request.request_id) or self._add_request(request)
        state.held = held
        state.reuses_blocks |= held > 0 or self._kv_cache.block_pool.hash_block_size < self._layout.hit_tokens
        now = time.monotonic()
        state.asked_at = state.asked_at or now
        waited = now - state.asked_at
        if state.keys is None:
            if state.adapter is not None and not state.adapter.done():
                return None if waited < self._timeout else 0
            if not state.limit or (state.adapter is not None and state.adapter.result() is None):
                return 0
            state.make_keys(self._layout, self._namespace, self._label)
        if state.load_has_failed or versions.skips_reading(request):
            return 0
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

    def admit(self, request: Any, tables: blocks.Tables, external: int) -> None:
        """vLLM has given the request blocks, and `external` tokens of them are to be loaded."""
        state = self._requests.get(request.request_id)
        if state is None:
            return
        if (state.keys is None or versions.skips_reading(request)) and not request.num_preemptions:
            self._manager.counters.miss(state.keys, "uncacheable", request.num_prompt_tokens - state.held)
        if state.keys is None:
            return
        state.remote_share = state.lookup.remote_share if state.lookup is not None else 0.0
        state.lookup = state.asked_at = None
        if self._has_states:
            state.states = {state.held + external, *(state.states or ())}
        if not request.num_computed_tokens:
            state.saved = state.ram_hit = 0
        if external:
            spans = blocks.spans_to_load(self._layout, tables, state.held, state.held + external)
            # vLLM itself keeps the blocks until every rank has reported the load, also after an abort.
            state.load, job = self._manager.load(state.keys, spans, self._timeout / 2, external)
            self.meter.watch(state.load)
            self._orders.loads.append((request.request_id, job, state.adapter_use()))
            if not state.held and state.load.ram_share == 1:
                # Offering these blocks back would only delay the first token. Lower tiers get theirs at the end.
                state.saved = state.ram_hit = external
                state.owes_prefix = self._has_tiers

    def sources(self, request: Any, external: int) -> tuple[int, int, int]:
        """How many of a request's external tokens are to come from RAM, the disk and the pool."""
        state = self._requests[request.request_id]
        in_ram = round(external * state.load.ram_share) if state.load is not None else 0
        in_pool = round((external - in_ram) * state.remote_share)
        return in_ram, external - in_ram - in_pool, in_pool

    def plan_step(self, output: Any) -> Orders:
        offers = output.kv_connector_block_state.boundary_state_offloads
        for name in {**output.num_scheduled_tokens, **offers} if offers else output.num_scheduled_tokens:
            state = self._requests.get(name)
            if state is not None and state.keys is not None:
                self._save(state, output.num_scheduled_tokens.get(name, 0), offers.get(name, ()))
        orders, self._orders = self._orders, Orders()
        if not output.num_scheduled_tokens and (self.is_busy or self._awaits_a_producer()):
            orders.is_idle = all(state.request.status != RequestStatus.RUNNING for state in self._requests.values())
        return orders

    def receive(self, results: Iterable[Result]) -> None:
        for result in results:
            if self._manager.receive(result) and isinstance(result, Released):
                self._leases.release(result.job)
        if self.publisher is not None:
            self.publisher.collect()
        self.meter.collect()

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of its reply."""
        if (state := self._requests.pop(request.request_id, None)) is not None:
            self._wind_up(state)
        miss = state and (state.keys.miss if state.keys is not None else "uncacheable")
        log.debug("Request %s has ended. Its miss: %s.", request.request_id, miss)
        reply = self._handoff.promise(request, state if self._manager.saves_are_shared else None)
        return {**(reply or {}), "kvkeep_miss": miss} if transfer_params(request).get("kvkeep_explain") else reply

    @property
    def is_busy(self) -> bool:
        """Whether an idle engine should go on stepping, so that jobs reach the ranks and their results come back."""
        return self.meter.expects_results

    def reset(self) -> None:
        """The weights may have changed, and nothing says how. What is shared stays right for those who share it."""
        self._namespace = os.urandom(32)
        self._manager.clear_ram()
        for state in self._requests.values():
            if state.load is not None and not state.load.done:
                self._orders.cancelled.append(state.load.id)
            # A request that keeps its blocks has KV of the old weights. It gets keys again only if it starts over.
            state.keys = state.lookup = None
        log.warning("Reset: this instance has moved to a private namespace, and shares no KV until it is restarted.")

    def close(self) -> None:
        if self._trace is not None:
            self._trace.close()
        if self._hasher is not None:
            self._hasher.close()

    def _awaits_a_producer(self) -> bool:
        now = time.monotonic()
        return any(now < state.again_at for state in self._requests.values())

    def _add_request(self, request: Any) -> RequestState:
        state = self._requests[request.request_id] = start_request(request, self._media_has_digests)
        if request.lora_request is not None:
            if self._hasher is None:
                state.limit = 0
            else:
                state.adapter = self._hasher.start(request.lora_request)
        return state

    def _wind_up(self, state: RequestState) -> None:
        if state.load is not None and not state.load.done:
            self._orders.cancelled.append(state.load.id)
        if state.keys is not None and state.owes_prefix:
            end = Span(0, state.saved // self._layout.groups[0].page_tokens, ())
            self._offer(state, state.keys, [end])

    def _save(self, state: RequestState, scheduled: int, states: Sequence[tuple[int, int, int]]) -> None:
        """Offer the blocks that this step fills. Draft tokens lie beyond `num_tokens`, so they are never among them."""
        request, step = state.request, self._layout.key_tokens
        if state.adapter is not None and (use := state.adapter_use()) is not None:
            self._orders.adapters[request.request_id] = use
        end = request.num_computed_tokens + scheduled
        known = min(end, request.num_tokens, state.limit)
        length = known - known % step
        if length <= state.saved and not states:
            return
        if not self._leases.has_room:  # A later step offers what the request still holds then.
            if not state.is_behind:
                self._manager.drop_save(state.keys_to(length))
            state.is_behind = True
            return
        tables = self._kv_cache.get_blocks(request.request_id).blocks
        spans = blocks.spans_to_save(self._layout, self._chunk_tokens, tables, state.saved, length)
        # vLLM offers a reply's states only if it retains them. A one-token step leaves one at each boundary anyway;
        # with async scheduling, the token before the boundary is known one step later.
        if self._saves_running_states and scheduled == 1 and end - 1 <= length > state.saved:
            states = [*{*states, *blocks.running_states(self._layout, tables, length)}]
        for group, number, tokens in states:
            page, rest = divmod(tokens, self._layout.groups[group].page_tokens)
            if not rest and tokens <= min(request.num_tokens, state.limit):
                spans.append(Span(group, page - 1, (number,)))
                if state.states is not None and tokens <= request.num_prompt_tokens:
                    state.states.add(tokens)
        # A prefill takes few steps. A reply takes many, so its prefix is marked as used once more, at its end.
        is_replying = request.num_computed_tokens >= request.num_prompt_tokens
        state.owes_prefix = state.saved > 0 and (is_replying or state.saved == state.ram_hit)
        state.saved, state.is_behind = max(length, state.saved), False
        if spans:
            keys = state.keys_to(min(request.num_tokens, state.limit))
            save = self._offer(state, keys, spans, prefix=not state.owes_prefix)
            if self.publisher is not None:
                self.publisher.expect(save, request, keys, spans)

    def _offer(self, state: RequestState, keys: Keys, spans: Sequence[Span], *, prefix: bool = True) -> Save:
        save, job = self._manager.save(keys, spans, prefix=prefix)
        self.meter.watch(save)
        if job is not None:
            self._orders.saves.append((state.request.request_id, job))
        if save.sources:
            self._leases.take(save.id, [number for source in save.sources for number in source.pages])
        return save
