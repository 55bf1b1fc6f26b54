"""The order in which a request's chunks are worth keeping, and how it is described to the eviction policies."""

import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvkeep.core.hints import DEFAULT_PRIORITY
from kvkeep.core.keys import Key, Keys, page_key
from kvkeep.core.layout import Layout
from kvkeep.core.placement import Span, cells
from kvkeep.core.retention import Full
from kvkeep.eviction.policy import Use
from kvkeep.store.jobs import Chunks

_SUSPENDED_SECONDS = 30
"""A suspended request is sure to return, which no policy can tell from its prompt."""
_END = 1 << 62


class Stretch(NamedTuple):
    """Consecutive pages of one group that a request uses. Each cell of the grid that they reach makes a chunk."""

    keys: Keys
    group: int
    run: range
    span: Span | None
    """Where they are on the device. None for the prefix before a load or a save, which only counts as used."""
    cell_pages: int
    places: Sequence[int]
    """Each chunk's place in the order. Eviction takes the highest first."""

    def places_of(self, run: range) -> Sequence[int]:
        """The places of the cells that a part of it reaches."""
        first = self.run.start // self.cell_pages
        return self.places[run.start // self.cell_pages - first : (run.stop - 1) // self.cell_pages - first + 1]

    def chunks(self, run: range) -> list[Chunks]:
        """A part of it: the end of a cell, whole cells, and the start of a cell, as far as it has those."""
        size = self.cell_pages
        start = min(run.start + -run.start % size, run.stop)
        stop = max(run.stop - run.stop % size, start)
        return [
            self.describe(part, min(len(part), size), b"".join(self.keys.pages(self.group, part)))
            for part in (range(run.start, start), range(start, stop), range(stop, run.stop))
            if part
        ]

    def describe(self, run: range, pages: int, keys: bytes) -> Chunks:
        """The chunks with these keys, of `pages` pages each, in the cells that `run` reaches."""
        is_full = isinstance(self.keys.layout.groups[self.group].retention, Full)
        start = run.start - run.start % self.cell_pages
        parent = page_key(self.keys, self.group, start - 1) if is_full and start else None
        return Chunks(self.group, run.start, pages, keys, self.places_of(run), is_full, parent)


class Uses:
    """Tells requests apart, and puts each load or save of one into the terms of the policies."""

    def __init__(self, chunk_tokens: int | None) -> None:
        self._chunk_tokens = chunk_tokens
        self._ids = itertools.count(random.Random().getrandbits(62))
        """Shared RAM hears of the requests of all processes, so each starts at another number."""
        self._layout: Layout | None = None
        self._block_tokens = self._block_bytes = 0
        """Of the layout that was seen last."""

    def chunk_tokens(self, keys: Keys) -> int:
        if (layout := keys.layout) is not self._layout:
            tokens = layout.chunk_tokens(self._chunk_tokens)
            # Of a long sequence, windows and states keep only the end, so they count only where there is nothing else.
            counted = [group for group in layout.groups if isinstance(group.retention, Full)] or layout.groups
            self._block_bytes = max(sum(group.page_bytes * tokens // group.page_tokens for group in counted), 1)
            self._layout, self._block_tokens = layout, tokens
        return self._block_tokens

    def begin(self, keys: Keys, *, is_lookup: bool = False) -> int:
        """The id of the request that these keys belong to. A lookup after a save starts a new one."""
        visit = keys.visit
        if is_lookup:
            visit.started = time.time()
        if visit.id is None or (is_lookup and visit.has_saved):
            visit.id, visit.prompt_tokens, visit.has_saved = next(self._ids), len(keys), False
        return visit.id

    def stretches(self, keys: Keys, spans: Sequence[Span], *, prefix: bool = True) -> list[Stretch]:
        """The pages of `spans` and, with `prefix`, the others that are needed to continue where the spans end.

        Needed cells come first, by position, so that a tail goes before its prefix in every group at once. Then come
        the windows and snapshots that only a branch could use.
        """
        groups, chunk_tokens = keys.layout.groups, self.chunk_tokens(keys)
        length = 0
        for span in spans:
            if (end := span.run.stop * groups[span.group].page_tokens) > length:
                length = end
        if length > len(keys) or any(span.first < 0 for span in spans):
            raise ValueError(f"some of the pages lie outside the sequence's {len(keys)} tokens")
        stretches = []
        for index, group in enumerate(groups):
            size, tokens = group.cell_pages(chunk_tokens), group.page_tokens
            needed = group.needed(length - length % tokens)
            own = [span for span in spans if span.group == index and span.pages]
            runs: list[tuple[range, Span | None]] = [(span.run, span) for span in own]
            if prefix and [run for run, _ in runs] != needed:
                runs += [(run, None) for need in needed for run in _outside(need, own, size) if run]
            for run, source in runs:
                places: Sequence[int] = range(run.start // size, (run.stop - 1) // size + 1)
                if not isinstance(group.retention, Full):
                    # A cell is spare if it lies between the first needed pages and the last.
                    first = needed[0].stop if needed and not needed[0].start else 0
                    last, spare = needed[-1].start if needed else _END, len(keys) // chunk_tokens + 1
                    places = [
                        cell.start * tokens // chunk_tokens + spare * (first <= cell.start and cell.stop <= last)
                        for cell in cells(run, size)
                    ]
                stretches.append(Stretch(keys, index, run, source, size, places))
        return stretches

    def describe(self, keys: Keys, *, prefix: bool = True) -> Use:
        request, hints = self.begin(keys), keys.hints
        tokens, now = self.chunk_tokens(keys), time.time()
        keep_for, keep_tokens = hints.keep_for, hints.keep_tokens
        if keys.visit.is_suspended and (keep_for < _SUSPENDED_SECONDS or keep_tokens):
            keep_for, keep_tokens = _SUSPENDED_SECONDS, None
        return Use(
            request,
            size=self._block_bytes,
            chain=_block_names(keys, tokens, keys.visit.prompt_tokens) if prefix else None,
            level=hints.priority - DEFAULT_PRIORITY,
            now=now,
            until=now + keep_for if keep_for else 0.0,
            kept_blocks=math.inf if keep_tokens is None else -(-keep_tokens // tokens),
            stores=hints.stores,
            is_over=hints.last_turn and prefix,
        )


def _block_names(keys: Keys, block_tokens: int, length: int) -> list[Key]:
    stride = block_tokens // keys.layout.key_tokens
    return keys.chain[stride - 1 : length // keys.layout.key_tokens : stride]


def _outside(run: range, spans: Sequence[Span], cell_pages: int) -> Iterator[range]:
    """The parts of `run` in cells that no span reaches."""
    start = run.start
    for span in sorted(spans, key=lambda span: span.first):
        yield range(start, max(min(span.first - span.first % cell_pages, run.stop), start))
        start = min(max(start, -(-span.run.stop // cell_pages) * cell_pages), run.stop)
    yield range(start, run.stop)
