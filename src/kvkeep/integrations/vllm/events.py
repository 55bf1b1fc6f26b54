"""Publish the RAM tier's stored and removed blocks as vLLM's KV events, for routers."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils as hashing

from kvkeep.core.keys import Key, Keys
from kvkeep.core.layout import Layout
from kvkeep.core.placement import Span
from kvkeep.store.planning.manager import Manager
from kvkeep.store.planning.shared_events import SharedEvents
from kvkeep.store.tickets import Load, Prefetch, Save


class Publisher:
    """Turns the RAM tier's changes into events, under vLLM's own block hashes, as those of its GPU cache are."""

    def __init__(self, manager: Manager, layout: Layout, numbers: Sequence[int], pool: Any) -> None:
        """`numbers` are vLLM's for the layout's groups, and `pool` is its pool of blocks."""
        self._ram_events = manager.watch_ram()
        self._shared = SharedEvents(manager.shared, self._ram_events) if manager.shared else None
        self._layout = layout
        self._numbers = numbers
        self._hash_tokens, self._lookahead = pool.hash_block_size, pool.num_hash_lookahead_tokens
        self._expected: dict[Save | Prefetch | Load, tuple[Any, dict[tuple[int, Key], int]]] = {}
        self._hashes: list[dict[Key, Any]] = [{} for _ in layout.groups]
        """By group. The garbage collector skips a dictionary of bytes and numbers."""
        self._events: list[Any] = []

    def expect(self, job: Save | Prefetch, request: Any, keys: Keys, spans: Sequence[Span]) -> None:
        """Keep what is needed to describe a job's blocks until they are visible."""
        if job.sources or self._shared:
            self._expected[job] = request, _pages(keys, spans)

    def expect_hit(self, load: Load, request: Any, keys: Keys, spans: Sequence[Span]) -> None:
        """The same for a load: in shared RAM, another engine may have stored its blocks."""
        if self._shared:
            self._expected[load] = request, _pages(keys, spans)

    def start_over(self) -> None:
        """This engine can no longer hit what it has reported."""
        if self._shared:
            self._expected.clear()
            self._shared.forget()

    def collect(self) -> None:
        ended = [ticket for ticket in self._expected if (ticket.done if isinstance(ticket, Load) else ticket.visible)]
        if self._shared:
            self._shared.report([self._expected[ticket][1] for ticket in ended])
        for stored, group, keys in self._ram_events:
            if group != self._numbers.index(self._numbers[group]):  # A block's first share stands for all of them.
                continue
            if stored:
                self._events += self._stored(group, keys)
            else:
                hashes = [self._hashes[group].pop(key) for key in keys]
                self._events.append(
                    BlockRemoved(block_hashes=hashes, medium=MEDIUM_CPU, group_idx=self._numbers[group])
                )
        self._ram_events.clear()
        for ticket in ended:
            del self._expected[ticket]

    def take(self) -> list[Any]:
        self.collect()
        events, self._events = self._events, []
        return events

    def _stored(self, group: int, keys: Sequence[Key]) -> Iterator[Any]:
        request, pages = next(
            source for source in self._expected.values() if all((group, key) in source[1] for key in keys)
        )
        size, lora = self._layout.groups[group].page_tokens, request.lora_request

        def hash_of(page: int) -> Any:
            return hashing.maybe_convert_block_hash(request.block_hashes[(page + 1) * size // self._hash_tokens - 1])

        self._hashes[group].update((key, hash_of(pages[group, key])) for key in keys)
        for _, members in groupby(enumerate(pages[group, key] for key in keys), lambda pair: pair[1] - pair[0]):
            run = [page for _, page in members]
            extras = [self._extra_keys(request, page * size, (page + 1) * size) for page in run]
            ends = [(page + 1) * size for page in run if self._lookahead]
            yield BlockStored(
                block_hashes=[hash_of(page) for page in run],
                parent_block_hash=hash_of(run[0] - 1) if run[0] else None,
                token_ids=list(request.all_token_ids[run[0] * size : (run[-1] + 1) * size]),
                block_size=size,
                lora_id=lora and lora.adapter_id,
                lora_name=lora and lora.name,
                medium=MEDIUM_CPU,
                extra_keys=hashing.to_event_extra_keys(extras),
                group_idx=self._numbers[group],
                lookahead_token_ids=[list(request.all_token_ids[end : end + self._lookahead]) for end in ends] or None,
            )

    def _extra_keys(self, request: Any, start: int, end: int) -> Any:
        if self._lookahead:
            return hashing.generate_lookahead_block_hash_extra_keys(request, start, end, end + self._lookahead, 0)[0]
        return hashing.generate_block_hash_extra_keys(request, start, end, 0)[0]


def _pages(keys: Keys, spans: Sequence[Span]) -> dict[tuple[int, Key], int]:
    """The place in the sequence of each of these pages, by its group and key."""
    return {
        (span.group, key): page
        for span in spans
        for page, key in zip(span.run, keys.pages(span.group, span.run), strict=True)
    }
