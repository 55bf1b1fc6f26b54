"""A device full of pages, and the store calls that move them."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from kvkeep.bench.hop import BenchError
from kvkeep.core.extents import aligned
from kvkeep.core.keys import Keys
from kvkeep.core.layout import Layout
from kvkeep.core.lease import Lease
from kvkeep.core.placement import Span
from kvkeep.devices.base import Move
from kvkeep.devices.torch import TorchDevice
from kvkeep.host.limits import local_processes
from kvkeep.host.memory import Bytes, allocate
from kvkeep.store.store import Store
from kvkeep.store.tickets import Load, Save

_PATIENCE_SECONDS = 20


class _Sink(TorchDevice):
    """A device that discards what is loaded, so that reads are timed without the copy to the device."""

    def to_device(self, moves: Sequence[Move]) -> None:
        pass


class Workload:
    """Pages of random bytes, in one allocation shaped [segment, page, word] or in a `separate` one for each segment.

    Saves read a random half of them, and loads fill the other, both in a random order.
    """

    def __init__(self, layout: Layout, size: int, device: torch.device, copier: str, *, separate: bool = False) -> None:
        (group,) = layout.groups
        self.layout = layout
        self._count = max(size // group.page_bytes, 1)
        self.size = self._count * group.page_bytes
        self.where, self._copier = device, copier
        sizes = [2 * self._count * segment for segment in group.segments]
        blocks = [device_bytes(n, device) for n in sizes] if separate else device_bytes(sum(sizes), device).split(sizes)
        self._segments = [block.view(torch.int64).view(2 * self._count, -1) for block in blocks]
        for segment in self._segments:
            segment.random_(-(1 << 63), None)
        order = np.random.default_rng(0).permutation(2 * self._count)
        self._sources, self._targets = (Span(0, 0, half.tolist()) for half in np.split(order, 2))
        self.device = TorchDevice(layout, {0: self._segments}, copier=copier)
        self._sink = _Sink(layout, {0: self._segments}, copier=copier)

    def open_store(self, *, sequences: int, **settings: Any) -> Store:
        """A store with RAM for so many sequences, and no tier or trace that `settings` does not name."""
        ram = sequences * self.size * local_processes()
        off = dict.fromkeys(("ram_folder", "disk", "pool", "trace", "key_file", "kv_shards"), "off")
        return Store(**{**off, "ram": f"{ram}B", "timeout": _PATIENCE_SECONDS, "copier": self._copier, **settings})

    def new_keys(self) -> Keys:
        """A sequence that no tier has seen."""
        tokens = np.arange(self._count * self.layout.groups[0].page_tokens)
        return Keys(self.layout, os.urandom(32), tokens, model="kvkeep bench")

    def start_save(self, store: Store, keys: Keys, lease: Lease | None = None) -> Save:
        return store.save(keys, [self._sources], fence=self.device.fence(), lease=lease or Lease())

    def start_load(self, store: Store, keys: Keys, *, to_device: bool = True) -> Load:
        fence = (self.device if to_device else self._sink).fence()
        return store.load(keys, [self._targets], fence=fence, lease=Lease())

    def save(self, store: Store, keys: Keys) -> None:
        self.start_save(store, keys)
        finish_saves(store)

    def load(self, store: Store, keys: Keys, *, to_device: bool = True) -> None:
        finish_load(store, self.start_load(store, keys, to_device=to_device))

    @contextlib.contextmanager
    def verifying(self) -> Iterator[None]:
        """Clear the target pages, and afterwards check that the block has loaded the bytes that were saved."""
        sources, targets = (torch.tensor(s.pages, device=self.where) for s in (self._sources, self._targets))
        for segment in self._segments:
            segment.index_fill_(0, targets, 0)
        self.settle()
        yield
        for segment in self._segments:
            if not torch.equal(segment.index_select(0, sources), segment.index_select(0, targets)):
                raise BenchError("the pages that were loaded differ from those that were saved")

    def settle(self) -> None:
        """Wait until the device is idle."""
        if self.where.type != "cpu":
            torch.accelerator.synchronize(self.where)


def random_bytes(size: int) -> Bytes:
    """Aligned host memory that no disk or server can compress."""
    contents = allocate(aligned(size))
    np.random.default_rng(0).random(out=contents.view(np.float64))
    return contents


def device_bytes(size: int, device: torch.device) -> torch.Tensor:
    """Uninitialised memory on a device."""
    if device.type == "cpu":
        return torch.from_numpy(allocate(size))
    return torch.empty(size, dtype=torch.uint8, device=device)


def finish_saves(store: Store) -> None:
    """Wait for all saves. Raises a BenchError if any was dropped."""
    if not store.flush() or store.stats().dropped_saves:
        raise BenchError(f"a save did not keep all its pages ({_causes(store)})")


def finish_load(store: Store, load: Load) -> None:
    """Wait for a load. Raises a BenchError if it is incomplete."""
    if not (store.wait(load) and load.complete):
        raise BenchError(f"a load did not bring all its pages ({_causes(store)})")


def _causes(store: Store) -> str:
    stats = store.stats()
    return ", ".join(sorted(stats.faults or stats.dropped_saves)) or "timeout"
