"""Copies for any accelerator, without the copy kernel: torch gathers into staging, and few large DMAs move that.

pages  --gather, two kernels a bank-->  staging [chunk, chunk, ...]  --a DMA for adjacent chunks-->  pinned memory

Each direction has two lanes, which take batches in turns, so that the kernels of one overlap the DMA of the other.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle, groupby

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from kvkeep.core.placement import stripe
from kvkeep.devices.banks import Bank
from kvkeep.devices.base import Move
from kvkeep.devices.cuda import dma_slices
from kvkeep.devices.streams import SideStream
from kvkeep.host.memory import Bytes

STAGING_BYTES = 16 << 20
"""Device memory for one batch of chunks. A process keeps two for each direction, and two more for its gathers."""

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}

_Step = Callable[[list[Move], torch.Tensor], None]
"""Issues a part of a batch's work, on the staging that it is given."""


class Lanes:
    """Two streams, each with its own staging. A stream runs in order, so its next batch needs no wait to reuse that."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._turns = cycle([SideStream(device), SideStream(device)])
        self._staging: dict[SideStream, torch.Tensor] = {}
        self._issuing = threading.Lock()

    def run(self, batches: Iterable[list[Move]], steps: Sequence[_Step], size: int) -> None:
        """Run the steps on each batch, in `size` bytes of staging. When this returns or raises, none is in flight."""
        used, marks = set(), {}
        try:
            with self._issuing:
                try:
                    for batch in batches:
                        used.add(stream := next(self._turns))
                        for step in steps:
                            stream.issue(partial(self._run_step, step, batch, stream, size))
                finally:
                    marks = {stream: stream.mark() for stream in used}
        finally:
            for stream, mark in marks.items():
                stream.block_until(mark)

    def _run_step(self, step: _Step, batch: list[Move], stream: SideStream, size: int) -> None:
        """Staging is allocated on its own stream. torch then reuses the old one only behind that stream's work."""
        if len(self._staging.get(stream, ())) < size:
            self._staging.pop(stream, None)
            with torch.inference_mode(False):  # Every thread writes to it, whatever mode the first one ran in.
                self._staging[stream] = torch.empty(size, dtype=torch.uint8, device=self._device)
        step(batch, self._staging[stream])


_lock = threading.Lock()
_lanes: dict[tuple[torch.device, str], Lanes] = {}
"""By direction. They last as long as the process, since torch's allocator would keep memory for every new stream."""


class IndexCopier:
    """Moves adjacent banks that share an accelerator, with torch's indexing."""

    def __init__(self, banks: Sequence[Bank], page_bytes: int) -> None:
        self._device = banks[0].data.device
        self._page_bytes = page_bytes
        self._before, self._size = banks[0].before, sum(bank.size for bank in banks)
        # Kernels that move one byte at a time are several times slower than those that move eight.
        word = math.gcd(8, *(n for bank in banks for n in _extents(bank)))
        self._dtype = _WORDS[word]
        self._banks = [(bank, bank.data.view(self._dtype)) for bank in banks]

    def to_host(self, moves: Sequence[Move]) -> None:
        self._copy(moves, "to_host", [self._gather, self._download])

    def to_device(self, moves: Sequence[Move]) -> None:
        self._copy(moves, "to_device", [self._upload, self._scatter])

    def _copy(self, moves: Sequence[Move], direction: str, steps: Sequence[_Step]) -> None:
        with _lock:
            if (self._device, direction) not in _lanes:
                _lanes[self._device, direction] = Lanes(self._device)
        largest = max((len(move.chunk) for move in moves), default=0) // self._page_bytes * self._size
        _lanes[self._device, direction].run(self._batches(moves), steps, max(largest, STAGING_BYTES))

    def _batches(self, moves: Sequence[Move]) -> Iterator[list[Move]]:
        """Moves of one shape share their kernels. A chunk that is larger than `STAGING_BYTES` goes alone."""
        for (chunk_bytes, _), members in groupby(moves, lambda move: (len(move.chunk), move.placement.slots)):
            alike = list(members)
            count = max(STAGING_BYTES // (chunk_bytes // self._page_bytes * self._size), 1)
            for start in range(0, len(alike), count):
                yield alike[start : start + count]

    def _gather(self, batch: list[Move], staging: torch.Tensor) -> None:
        if len(batch[0].placement.slots) * self._page_bytes < len(batch[0].chunk):
            self._upload(batch, staging)  # Whole chunks come back, so the other slots must keep their bytes.
        for pool, where, staged in self._pairs(batch, staging):
            staged.copy_(pool[where])

    def _scatter(self, batch: list[Move], staging: torch.Tensor) -> None:
        for pool, where, staged in self._pairs(batch, staging):
            if not torch.are_deterministic_algorithms_enabled():
                pool[where] = staged
                continue
            # That mode's indexed write copies a strided pool whole and puts it back, over what the model wrote since.
            for move, chunk in zip(batch, staged, strict=True):
                for slot, page in enumerate(move.placement.pages):
                    pool[:, page].copy_(chunk[:, slot])

    def _download(self, batch: list[Move], staging: torch.Tensor) -> None:
        for host, staged in self._transfers(batch, staging):
            host.copy_(staged, non_blocking=True)

    def _upload(self, batch: list[Move], staging: torch.Tensor) -> None:
        for host, staged in self._transfers(batch, staging):
            staged.copy_(host, non_blocking=True)

    def _pairs(
        self, batch: list[Move], staging: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor], torch.Tensor]]:
        """For each bank: its pages, an index that picks [chunk, segment, slot] from them, and staging of that shape.

        Segments are indexed too: a kernel that stepped through them would be split at every 2 GiB of the pool.
        """
        count, slots = len(batch[0].chunk) // self._page_bytes, batch[0].placement.slots
        numbers = torch.from_numpy(np.array([move.placement.pages for move in batch], np.int64)[:, None])
        pages = numbers.to(self._device, non_blocking=True)
        indices = {height: _index(height, pages) for height in {len(pool) for _, pool in self._banks}}
        chunks = staging[: len(batch) * count * self._size].view(len(batch), -1)
        for bank, pool in self._banks:
            staged = chunks[:, stripe(count, bank.before - self._before, bank.size)].view(self._dtype)
            staged = staged.unflatten(1, (len(pool), count, *pool.shape[2:]))
            yield pool, indices[len(pool)], staged[:, :, slots.start : slots.stop]

    def _transfers(self, batch: list[Move], staging: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        ours = stripe(len(batch[0].chunk) // self._page_bytes, self._before, self._size)
        done = 0
        for host in _joined([move.chunk[ours] for move in batch]):
            for part in dma_slices(host.ctypes.data, len(host)):
                yield torch.from_numpy(host[part]), staging[done + part.start : done + part.stop]
            done += len(host)


def _index(segments: int, pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Segment and page numbers, expanded to one shape. CUDA would do that again for each bank, with a kernel each."""
    shape = len(pages), segments, pages.shape[-1]
    rows = torch.arange(segments, device=pages.device)[:, None]
    return rows.expand(shape).contiguous(), pages.expand(shape).contiguous()


def _joined(ranges: Sequence[Bytes]) -> Iterator[Bytes]:
    """Join ranges that follow each other in memory. Each DMA costs some microseconds besides its bytes."""
    first, size = ranges[0], 0
    start = first.ctypes.data
    for memory in ranges:
        if (address := memory.ctypes.data) != start + size:
            yield as_strided(first, (size,))
            first, start, size = memory, address, 0
        size += len(memory)
    yield as_strided(first, (size,))


def _extents(bank: Bank) -> tuple[int, ...]:
    return (int(bank.data.storage_offset()), bank.data.shape[-1], *bank.data.stride()[:-1])
