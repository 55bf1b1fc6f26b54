"""Copies for pages on an accelerator: kernels gather into staging on the device, and few large DMAs move that.

pages  --gather, two kernels a bank-->  staging [chunk, chunk, ...]  --one DMA a chunk-->  pinned host memory
"""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch

from kvkeep.core.placement import stripe
from kvkeep.devices.banks import Bank
from kvkeep.devices.base import Move
from kvkeep.devices.cuda import dma_slices

STAGING_BYTES = 32 << 20
"""Device memory for one batch of chunks. A gather needs as much again for a moment."""

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_thread = threading.local()


class StagedCopier:
    """Moves adjacent banks that share a device."""

    def __init__(self, banks: Sequence[Bank], page_bytes: int) -> None:
        self._device = banks[0].data.device
        self._page_bytes = page_bytes
        self._before, self._size = banks[0].before, sum(bank.size for bank in banks)
        # Kernels that move one byte at a time are several times slower than those that move eight.
        word = math.gcd(8, *(n for bank in banks for n in _extents(bank)))
        self._dtype = _WORDS[word]
        self._banks = [(bank, bank.data.view(self._dtype)) for bank in banks]

    def to_host(self, moves: Sequence[Move]) -> None:
        with _side_stream(self._device, "to_host"):
            for batch, staging in self._batches(moves):
                if len(batch[0].placement.slots) * self._page_bytes < len(batch[0].chunk):
                    self._upload(batch, staging)  # Whole chunks come back, so the other slots must keep their bytes.
                for pool, pages, staged in self._pairs(batch, staging):
                    staged.copy_(pool[:, pages])
                for host, staged in self._transfers(batch, staging):
                    host.copy_(staged, non_blocking=True)

    def to_device(self, moves: Sequence[Move]) -> None:
        with _side_stream(self._device, "to_device"):
            for batch, staging in self._batches(moves):
                self._upload(batch, staging)
                for pool, pages, staged in self._pairs(batch, staging):
                    pool[:, pages] = staged

    def _upload(self, batch: list[Move], staging: torch.Tensor) -> None:
        for host, staged in self._transfers(batch, staging):
            staged.copy_(host, non_blocking=True)

    def _batches(self, moves: Sequence[Move]) -> Iterator[tuple[list[Move], torch.Tensor]]:
        """Moves of one shape share their kernels. Staging is freed in stream order, so batches reuse it safely."""
        for (chunk_bytes, _), members in groupby(moves, lambda move: (len(move.chunk), move.placement.slots)):
            alike = list(members)
            size = chunk_bytes // self._page_bytes * self._size
            step = max(STAGING_BYTES // size, 1)
            for start in range(0, len(alike), step):
                batch = alike[start : start + step]
                yield batch, torch.empty((len(batch), size), dtype=torch.uint8, device=self._device)

    def _pairs(
        self, batch: list[Move], staging: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """For each bank: its pages, their numbers as [chunk, slot], and its staging as [segment, chunk, slot, ...]."""
        count, slots = len(batch[0].chunk) // self._page_bytes, batch[0].placement.slots
        numbers = torch.from_numpy(np.array([move.placement.pages for move in batch], np.int64))
        pages = numbers.to(self._device, non_blocking=True)
        for bank, pool in self._banks:
            staged = staging[:, stripe(count, bank.before - self._before, bank.size)].view(self._dtype)
            staged = staged.unflatten(1, (pool.shape[0], count, *pool.shape[2:])).transpose(0, 1)
            yield pool, pages, staged[:, :, slots.start : slots.stop]

    def _transfers(self, batch: list[Move], staging: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for move, staged in zip(batch, staging, strict=True):
            host = move.chunk[stripe(len(move.chunk) // self._page_bytes, self._before, self._size)]
            for part in dma_slices(host.ctypes.data, len(host)):
                yield torch.from_numpy(host[part]), staged[part]


def _extents(bank: Bank) -> tuple[int, ...]:
    return (int(bank.data.storage_offset()), bank.data.shape[-1], *bank.data.stride()[:-1])


@contextlib.contextmanager
def _side_stream(device: torch.device, direction: str) -> Iterator[None]:
    """Each worker has a stream for each direction, so copies overlap with each other and with the model."""
    streams: dict[tuple[torch.device, str], torch.Stream] = vars(_thread).setdefault("streams", {})
    if (device, direction) not in streams:
        streams[device, direction] = torch.Stream(device)
    stream = streams[device, direction]
    try:
        with stream:
            yield
    finally:
        # This waits for our own copies, not for the model: that was the fence's job. Leases end after it.
        stream.synchronize()
