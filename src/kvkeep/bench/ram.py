"""Time the hops between the device and RAM, beside a flat copy."""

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


def _flat_host(work: Workload) -> tuple[torch.Tensor, str]:
    """The host's end of the flat copy that is the limit for these hops, and the name of that copy."""
    host = torch.from_numpy(allocate(work.size))
    if work.where.type == "cpu":
        return host, "flat copy on one thread"
    try:
        return host.pin_memory(), "one flat pinned copy"
    except RuntimeError:  # Where pinning fails, the store goes without it too.
        return host, "one flat pageable copy"


def _flat_copy(work: Workload, target: torch.Tensor, source: torch.Tensor) -> None:
    if work.where.type == "cpu":
        np.copyto(target.numpy(), source.numpy())
    else:
        target.copy_(source, non_blocking=True)
        work.settle()


def ram_hops(work: Workload, settings: dict[str, Any]) -> list[Hop]:
    """Time saves, loads and both at once. The tier is filled first, so each save evicts and no memory is fresh."""
    device = device_bytes(work.size, work.where).fill_(1)
    host, limit = _flat_host(work)
    target, both_target = (0.6, None) if work.where.type == "cpu" else (0.9, 1.6)
    saves, loads = (Hop(name, [], [], limit, target) for name in ("device_to_ram", "ram_to_device"))
    both = Hop("both_ways", [], [], f"{limit}, one way", both_target)
    with work.open_store(sequences=2, **settings) as store:
        _flat_copy(work, host, device)
        for _ in range(2):
            work.save(store, keys := work.new_keys())
        store.wait_for_pinning()
        work.load(store, keys)
        for _ in rounds(_SECONDS):
            keys = work.new_keys()
            saves.limits.append(rate(work.size, partial(_flat_copy, work, host, device)))
            saves.rates.append(rate(work.size, partial(work.save, store, keys)))
            loads.limits.append(rate(work.size, partial(_flat_copy, work, device, host)))
            with work.verifying():
                loads.rates.append(rate(work.size, partial(work.load, store, keys)))
            both.limits.append(max(saves.limits[-1], loads.limits[-1]))
            with work.verifying():
                both.rates.append(rate(2 * work.size, partial(_both_ways, work, store, keys, work.new_keys())))
    return [saves, loads, both]


def _both_ways(work: Workload, store: Store, kept: Keys, new: Keys) -> None:
    load = work.start_load(store, kept)
    work.start_save(store, new)
    finish_load(store, load)
    finish_saves(store)
