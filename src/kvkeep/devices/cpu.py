"""Copies for pages in host memory. numpy moves a whole bank in one call, without the GIL or torch's own threads."""

from collections.abc import Iterator, Sequence
from typing import TypeGuard

import numpy as np
import numpy.typing as npt

from kvkeep.core.placement import stripe
from kvkeep.devices.banks import Bank
from kvkeep.devices.base import Move
from kvkeep.host.memory import Bytes


class CpuCopier:
    """Moves banks that lie on the CPU."""

    def __init__(self, banks: Sequence[Bank], page_bytes: int) -> None:
        self._banks = [(bank, bank.data.numpy()) for bank in banks]
        self._page_bytes = page_bytes

    def to_host(self, moves: Sequence[Move]) -> None:
        for host, pool, pages in self._pairs(moves):
            if not isinstance(pages, slice) and pool.flags.c_contiguous:
                pool.take(pages, axis=1, out=host, mode="clip")  # Any other mode copies through a buffer.
            else:
                host[...] = pool[:, pages]

    def to_device(self, moves: Sequence[Move]) -> None:
        for host, pool, pages in self._pairs(moves):
            pool[:, pages] = host

    def _pairs(self, moves: Sequence[Move]) -> Iterator[tuple[Bytes, Bytes, slice | npt.NDArray[np.intp]]]:
        """For each move and bank: the chunk's slots as [segment, slot, ...], the bank, and the pages to pick."""
        for chunk, (_, slots, numbers) in moves:
            count = len(chunk) // self._page_bytes
            pages = slice(numbers.start, numbers.stop) if _is_run(numbers) else np.asarray(numbers, np.intp)
            for bank, pool in self._banks:
                host = chunk[stripe(count, bank.before, bank.size)].reshape(len(pool), count, *pool.shape[2:])
                yield host[:, slots.start : slots.stop], pool, pages


def _is_run(numbers: Sequence[int]) -> TypeGuard[range]:
    return isinstance(numbers, range) and numbers.step == 1
