"""The connector in the scheduler: it turns vLLM's questions and steps into calls of the store's deciding half."""

import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from vllm.v1.request import RequestStatus

from kvkeep.core.keys import digest
from kvkeep.core.layout import Group, Layout
from kvkeep.core.lease import Lease
from kvkeep.core.placement import Span
from kvkeep.core.retention import State
from kvkeep.eviction import POLICIES
from kvkeep.host.sizes import format_size
from kvkeep.integrations.vllm import blocks, support
from kvkeep.integrations.vllm.adapters import AdapterHasher
from kvkeep.integrations.vllm.events import Publisher
from kvkeep.integrations.vllm.handoff import Handoff
from kvkeep.integrations.vllm.messages import Handshake, Orders
from kvkeep.integrations.vllm.metrics import Meter
from kvkeep.integrations.vllm.pins import Pins
from kvkeep.integrations.vllm.replicas import local_replicas
from kvkeep.integrations.vllm.tracks import Track, start_track, transfer_params
from kvkeep.settings import Settings
from kvkeep.store.decider import Decider
from kvkeep.store.jobs import LoadJob, LookupJob, Result
from kvkeep.store.recorder import Recorder
from kvkeep.store.tickets import Ticket

log = logging.getLogger("kvkeep")

_MAX_LOOKUPS = 64
"""vLLM goes on to the next request when one is deferred. A whole queue's lookups at once would miss their deadlines."""
_POLL_SECONDS = 0.01
"""The least pause between lookups of a prompt that a producer has promised. After a longer lookup it is as long."""


class SchedulerSide:
    """It is made when the ranks have sent their handshakes, and never waits for anything."""

    def __init__(
        self, config: Any, cache_config: Any, manager: Any, settings: Settings, ranks: Mapping[Any, Handshake]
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
        self._recorder = Recorder(settings.trace, settings.timeout) if settings.trace else None
        self._decider = Decider(
            ram=ram,
            policy=POLICIES[settings.policy],
            lower_tiers=all(shake.has_tiers for shake in shakes),
            timeout=settings.timeout,
            chunk_tokens=self._chunk_tokens,
            ranks=len(shakes),
            witness=self._recorder,
        )
        self._namespace = digest("vllm 1", *(shake.fingerprint or os.urandom(32) for shake in shakes))
        self._label = str(config.model_config.model)
        self._timeout = settings.timeout
        self._manager = manager
        self._pins = Pins(manager.block_pool)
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
        self._tracks: dict[str, Track] = {}
        self._orders = Orders()
        self.meter = Meter(self._decider)
        events = config.kv_events_config
        self.publisher = None
        if events is not None and events.enable_kv_cache_events:
            self.publisher = Publisher(self._decider, self._layout, manager.block_pool.hash_block_size)

    def match(self, request: Any, held: int) -> int | None:
        """The tokens that can be loaded beyond `held`, or None while that is not known. It leases nothing."""
        track = self._tracks.get(request.request_id) or self._track(request)
        track.held = held
        track.reuses_blocks |= held > 0 or self._manager.block_pool.hash_block_size < self._layout.hit_tokens
        now = time.monotonic()
        track.asked_at = track.asked_at or now
        waited = now - track.asked_at
        if track.keys is None:
            if track.adapter is not None and not track.adapter.done():
                return None if waited < self._timeout else 0
            if not track.limit or (track.adapter is not None and track.adapter.result() is None):
                return 0
            track.make_keys(self._layout, self._namespace, self._label)
        if track.load_has_failed or request.skip_reading_prefix_cache:
            return 0
        if track.lookup is not None and track.lookup.is_early:
            track.again_at, track.lookup = now + max(now - track.again_at, _POLL_SECONDS), None
        if track.lookup is None or held < track.held_at_lookup:
            if now < track.again_at and waited < self._timeout:
                return None
            if self._decider.open_lookups >= _MAX_LOOKUPS:
                return None
            keys = track.keys_to(min(request.num_tokens, track.limit))
            # A next turn can come before the previous one is visible. That wait and the lookup share half the timeout.
            if waited < self._timeout / 4 and self._decider.saves_of(keys, held):
                return None
            seconds = self._timeout / 2 - min(waited, self._timeout / 4)
            awaited = self._handoff.awaited(request, keys)
            track.lookup = self._decider.lookup(keys, held, seconds, (), awaited, is_patient=waited < self._timeout)
            track.held_at_lookup, track.again_at = held, now
            self._send(track, track.lookup)
        return max(track.lookup.tokens - held, 0) if track.lookup.done and not track.lookup.is_early else None

    def admit(self, request: Any, tables: blocks.Tables, external: int) -> None:
        """vLLM has given the request blocks, and `external` tokens of them are to be loaded."""
        track = self._tracks.get(request.request_id)
        if track is None:
            return
        if (track.keys is None or request.skip_reading_prefix_cache) and not request.num_preemptions:
            self._decider.ledger.miss(track.keys, "uncacheable", request.num_prompt_tokens - track.held)
        if track.keys is None:
            return
        track.pool_share = track.lookup.pool_share if track.lookup is not None else 0.0
        track.lookup = track.asked_at = None
        if self._has_states:
            track.states = {track.held + external, *(track.states or ())}
        if not request.num_computed_tokens:
            track.saved = 0
        if external:
            spans = blocks.spans_to_load(self._layout, tables, track.held, track.held + external)
            # vLLM itself keeps the blocks until every rank has reported the load, also after an abort.
            track.load = self._decider.load(track.keys, spans, Lease(), self._timeout / 2, external)
            self._send(track, track.load)

    def sources(self, request: Any, external: int) -> tuple[int, int, int]:
        """How many of a request's external tokens are to come from RAM, the disk and the pool."""
        track = self._tracks[request.request_id]
        in_ram = round(external * track.load.ram_share) if track.load is not None else 0
        in_pool = round((external - in_ram) * track.pool_share)
        return in_ram, external - in_ram - in_pool, in_pool

    def plan_step(self, output: Any) -> Orders:
        offers = output.kv_connector_block_state.boundary_state_offloads
        for name in {**output.num_scheduled_tokens, **offers} if offers else output.num_scheduled_tokens:
            track = self._tracks.get(name)
            if track is not None and track.keys is not None:
                self._save(track, output.num_scheduled_tokens.get(name, 0), offers.get(name, ()))
        orders, self._orders = self._orders, Orders()
        if not output.num_scheduled_tokens and (self.is_busy or self._awaits_a_producer()):
            orders.is_idle = all(track.request.status != RequestStatus.RUNNING for track in self._tracks.values())
        return orders

    def receive(self, results: Iterable[Result]) -> None:
        for result in results:
            self._decider.receive(result)
        if self.publisher is not None:
            self.publisher.collect()
        self.meter.collect()

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of its reply."""
        if (track := self._tracks.pop(request.request_id, None)) is not None:
            self._wind_up(track)
        miss = track and (track.keys.miss if track.keys is not None else "uncacheable")
        log.debug("Request %s has ended. Its miss: %s.", request.request_id, miss)
        reply = self._handoff.promise(request, track if self._decider.saves_are_shared else None)
        return {**(reply or {}), "kvkeep_miss": miss} if transfer_params(request).get("kvkeep_explain") else reply

    @property
    def is_busy(self) -> bool:
        """Whether an idle engine should go on stepping, so that jobs reach the ranks and their results come back."""
        return self.meter.expects_results

    def reset(self) -> None:
        """The weights may have changed, and nothing says how. What is shared stays right for those who share it."""
        self._namespace = os.urandom(32)
        self._decider.clear_ram()
        for track in self._tracks.values():
            if track.load is not None and not track.load.done:
                self._orders.cancelled.append(track.load.id)
            # A request that keeps its blocks has KV of the old weights. It gets keys again only if it starts over.
            track.keys = track.lookup = None
        log.warning("Reset: this instance has moved to a private namespace, and shares no KV until it is restarted.")

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
        if self._hasher is not None:
            self._hasher.close()

    def _awaits_a_producer(self) -> bool:
        now = time.monotonic()
        return any(now < track.again_at for track in self._tracks.values())

    def _track(self, request: Any) -> Track:
        track = self._tracks[request.request_id] = start_track(request, self._media_has_digests)
        if request.lora_request is not None:
            if self._hasher is None:
                track.limit = 0
            else:
                track.adapter = self._hasher.start(request.lora_request)
        return track

    def _wind_up(self, track: Track) -> None:
        if track.load is not None and not track.load.done:
            self._orders.cancelled.append(track.load.id)
        if track.keys is not None and track.owes_prefix:
            end = Span(0, track.saved // self._layout.groups[0].page_tokens, ())
            self._send(track, self._decider.save(track.keys, [end], Lease()))

    def _save(self, track: Track, scheduled: int, states: Sequence[tuple[int, int, int]]) -> None:
        """Offer the blocks that this step fills. Draft tokens lie beyond `num_tokens`, so they are never among them."""
        request, step = track.request, self._layout.key_tokens
        if track.adapter is not None and (use := track.adapter_use()) is not None:
            self._orders.adapters[request.request_id] = use
        end = request.num_computed_tokens + scheduled
        known = min(end, request.num_tokens, track.limit)
        length = known - known % step
        if length <= track.saved and not states:
            return
        if not self._pins.has_room:  # A later step offers what the request still holds then.
            if not track.is_behind:
                self._decider.drop_save(Lease(), track.keys_to(length))
            track.is_behind = True
            return
        tables = self._manager.get_blocks(request.request_id).blocks
        spans = blocks.spans_to_save(self._layout, self._chunk_tokens, tables, track.saved, length)
        # vLLM offers a reply's states only if it retains them. A one-token step leaves one at each boundary anyway;
        # with async scheduling, the token before the boundary is known one step later.
        if self._saves_running_states and scheduled == 1 and end - 1 <= length > track.saved:
            states = [*{*states, *blocks.running_states(self._layout, tables, length)}]
        for group, number, tokens in states:
            page, rest = divmod(tokens, self._layout.groups[group].page_tokens)
            if not rest and tokens <= min(request.num_tokens, track.limit):
                spans.append(Span(group, page - 1, (number,)))
                if track.states is not None and tokens <= request.num_prompt_tokens:
                    track.states.add(tokens)
        # A prefill takes few steps. A reply takes many, so its prefix is marked as used once more, at its end.
        track.owes_prefix = track.saved > 0 and request.num_computed_tokens >= request.num_prompt_tokens
        track.saved, track.is_behind = max(length, track.saved), False
        if spans:
            keys = track.keys_to(min(request.num_tokens, track.limit))
            owner = object()
            save = self._decider.save(
                keys, spans, Lease(partial(self._pins.unpin, owner)), prefix=not track.owes_prefix
            )
            if save.sources:
                self._pins.pin(owner, [number for source in save.sources for number in source.pages])
            if self.publisher is not None:
                self.publisher.expect(save, request, keys, spans)
            self._send(track, save)

    def _send(self, track: Track, ticket: Ticket) -> None:
        self.meter.watch(ticket)
        while self._decider.outbox:
            job = self._decider.outbox.popleft()
            if isinstance(job, LookupJob):
                self._orders.lookups.append(job)
            elif isinstance(job, LoadJob):
                self._orders.loads.append((track.request.request_id, job, track.adapter_use()))
            else:
                self._orders.saves.append((track.request.request_id, job))
