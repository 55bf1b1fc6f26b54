"""Offer the blocks that vLLM's steps fill to the store, and hold them until the ranks have copied them."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import vllm.envs

from kvkeep.core.keys import Keys
from kvkeep.core.layout import Layout
from kvkeep.core.placement import Span
from kvkeep.core.retention import State
from kvkeep.integrations.vllm import blocks
from kvkeep.integrations.vllm.events import Publisher
from kvkeep.integrations.vllm.groups import Groups
from kvkeep.integrations.vllm.messages import Orders
from kvkeep.integrations.vllm.metrics import Meter
from kvkeep.integrations.vllm.request_state import RequestState
from kvkeep.store.jobs import JobId
from kvkeep.store.planning.manager import Manager
from kvkeep.store.tickets import Save

_FREEING_SECONDS = 0.5
"""How long a save's blocks count as about to be free. A copy that takes longer may be stuck."""


class _Held(NamedTuple):
    """A save that the ranks hold back until step `due`, when vLLM has looked at the logits of the step that made it."""

    due: int
    state: RequestState
    job: JobId


class Saver:
    """Plans the saves of each step."""

    def __init__(
        self,
        config: Any,
        groups: Groups,
        layout: Layout,
        chunk_tokens: int,
        kv_cache: Any,
        manager: Manager,
        meter: Meter,
    ) -> None:
        self._layout, self._chunk_tokens, self._kv_cache = layout, chunk_tokens, kv_cache
        self._groups, self._manager, self._meter = groups, manager, meter
        self.leases = blocks.BlockLeases(kv_cache.block_pool)
        has_states = any(isinstance(group.retention, State) for group in layout.groups)
        self._saves_running_states = has_states and config.speculative_config is None
        self._awaits_logits = bool(vllm.envs.VLLM_COMPUTE_NANS_IN_LOGITS)
        self._steps_in_flight = config.max_concurrent_batches
        self._step = 0
        self._held: deque[_Held] = deque()
        events = config.kv_events_config
        self.publisher = None
        if events is not None and events.enable_kv_cache_events:
            self.publisher = Publisher(manager, layout, groups.sources, kv_cache.block_pool)

    @property
    def frees_blocks_soon(self) -> bool:
        """Whether a recent save is the only holder of some block."""
        since, pool = time.monotonic() - min(_FREEING_SECONDS, self._manager.timeout), self._kv_cache.block_pool
        saves = (save for save in self._manager.saves() if not save.done and save.started > since)
        return any(pool.blocks[number].ref_cnt == 1 for save in saves for span in save.sources for number in span.pages)

    def end_step(self, orders: Orders) -> None:
        """Tell the ranks which of the saves that they hold back may start."""
        orders.holds_saves = self._awaits_logits
        for held in self._held:
            held.state.is_corrupted |= held.state.request.num_nans_in_logits > 0
        while self._held and self._held[0].due <= self._step:
            held = self._held.popleft()
            orders.verdicts[held.job] = not held.state.is_corrupted
        self._step += 1

    def save(self, orders: Orders, state: RequestState, scheduled: int, states: Sequence[tuple[int, int, int]]) -> None:
        """Offer the blocks that this step fills. Draft tokens lie beyond `num_tokens`, so they are never among them."""
        request, step = state.request, self._layout.key_tokens
        if state.adapter is not None and (use := state.adapter_use()) is not None:
            orders.adapters[request.request_id] = use
        if request.num_nans_in_logits:
            state.is_corrupted = True
        end = request.num_computed_tokens + scheduled
        if end - end % step <= state.saved and not states:  # Most steps of a reply fill no block.
            return
        known = min(end, state.keyed)
        length = known - known % step
        if (length <= state.saved and not states) or not state.may_save:
            return
        if not self.leases.has_room:  # A later step offers what the request still holds then.
            if not state.is_behind:
                self._manager.drop_save(state.keys_to(length))
            state.is_behind = True
            return
        tables = self._groups.kept(self._kv_cache.get_blocks(request.request_id).blocks)
        spans = blocks.spans_to_save(self._layout, self._chunk_tokens, tables, state.saved, length)
        states = self._groups.renumber(states)
        # vLLM offers a reply's states only if it retains them. A one-token step leaves one at each boundary anyway;
        # with async scheduling, the token before the boundary is known one step later.
        if self._saves_running_states and scheduled == 1 and end - 1 <= length > state.saved:
            states = [*{*states, *blocks.running_states(self._layout, tables, length)}]
        for group, number, tokens in states:
            page, rest = divmod(tokens, self._layout.groups[group].page_tokens)
            if not rest and tokens <= state.keyed:
                spans.append(Span(group, page - 1, (number,)))
                if state.states is not None and tokens <= request.num_prompt_tokens:
                    state.states.add(tokens)
        # A prefill takes few steps. A reply takes many, so its prefix is marked as used once more, at its end.
        is_replying = request.num_computed_tokens >= request.num_prompt_tokens
        state.owes_prefix = state.saved > 0 and (is_replying or state.saved == state.ram_hit)
        state.saved, state.is_behind = max(length, state.saved), False
        keys = state.keys_to(min(request.num_tokens, state.limit))
        if spans:
            save = self._offer(orders, state, keys, spans, prefix=not state.owes_prefix)
            if self.publisher is not None:
                self.publisher.expect(save, request, keys, spans)

    def wind_up(self, orders: Orders, state: RequestState) -> None:
        """Mark a finished request's prefix as used."""
        if state.keys is not None and state.owes_prefix:
            end = Span(0, state.saved // self._layout.groups[0].page_tokens, ())
            self._offer(orders, state, state.keys, [end])

    def _offer(
        self, orders: Orders, state: RequestState, keys: Keys, spans: Sequence[Span], *, prefix: bool = True
    ) -> Save:
        save, job = self._manager.save(keys, spans, prefix=prefix)
        self._meter.watch(save)
        if job is not None:
            orders.saves.append((state.request.request_id, job))
            if self._awaits_logits:
                self._held.append(_Held(self._step + self._steps_in_flight, state, job.id))
        if save.sources:
            numbers = (number for source in save.sources for number in source.pages)
            self.leases.take(save.id, [*dict.fromkeys(numbers)])  # Several shares may come from one block.
        return save
