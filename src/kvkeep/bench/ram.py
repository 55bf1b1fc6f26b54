"""Time the hops between the device and RAM, beside a flat copy."""

import contextlib
from functools import partial
from typing import Any

import numpy as np
import torch

from kvkeep.bench.hop import Hop, rate, rounds
from kvkeep.bench.workload import Workload, device_bytes, finish_load, finish_saves
from kvkeep.core.keys import Keys
from kvkeep.host.memory import allocate
from kvkeep.store.store import Store

_SECONDS = 7


class _FlatCopy:
    """The limit for these hops: one contiguous copy of as many bytes as the workload moves."""

    def __init__(self, work: Workload) -> None:
        self._work = work
        self._device = device_bytes(work.size, work.where).fill_(1)
        self.on_cpu = work.where.type == "cpu"
        self._host = torch.from_numpy(allocate(work.size))
        self.name = "flat copy on one thread" if self.on_cpu else "one flat pageable copy"
        if not self.on_cpu:
            with contextlib.suppress(RuntimeError):  # Where pinning fails, the store goes without it too.
                self._host, self.name = self._host.pin_memory(), "one flat pinned copy"

    def to_host(self) -> None:
        self._copy(self._host, self._device)

    def to_device(self) -> None:
        self._copy(self._device, self._host)

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self.on_cpu:
            np.copyto(target.numpy(), source.numpy())
        else:
            target.copy_(source, non_blocking=True)
            self._work.settle()


def ram_hops(work: Workload, settings: dict[str, Any]) -> list[Hop]:
    """Time saves, loads and both at once. The tier is filled first, so each save evicts and no memory is fresh."""
    flat = _FlatCopy(work)
    target = 0.6 if flat.on_cpu else 0.9
    saves, loads = (Hop(name, [], [], flat.name, target) for name in ("device_to_ram", "ram_to_device"))
    both = Hop("both_ways", [], [], f"{flat.name}, one way", None if flat.on_cpu else 1.6)
    with work.open_store(sequences=2, **settings) as store:
        flat.to_host()
        for _ in range(2):
            work.save(store, keys := work.new_keys())
        store.wait_for_pinning()
        work.load(store, keys)
        for _ in rounds(_SECONDS):
            keys = work.new_keys()
            saves.limits.append(rate(work.size, flat.to_host))
            saves.rates.append(rate(work.size, partial(work.save, store, keys)))
            loads.limits.append(rate(work.size, flat.to_device))
            work.clear_targets()
            loads.rates.append(rate(work.size, partial(work.load, store, keys)))
            work.verify()
            work.clear_targets()
            both.limits.append(max(saves.limits[-1], loads.limits[-1]))
            both.rates.append(rate(2 * work.size, partial(_both_ways, work, store, keys, work.new_keys())))
            work.verify()
    return [saves, loads, both]


def _both_ways(work: Workload, store: Store, kept: Keys, new: Keys) -> None:
    load = work.start_load(store, kept)
    work.start_save(store, new)
    finish_load(store, load)
    finish_saves(store)
