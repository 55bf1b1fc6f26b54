"""The hops to and from the disk."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kvkeep.bench.hop import BenchError, Hop, rate, rounds
from kvkeep.bench.large_file import Contest, LargeFile
from kvkeep.bench.workload import Workload, finish_saves
from kvkeep.core.extents import aligned
from kvkeep.core.keys import Keys
from kvkeep.core.lease import Lease
from kvkeep.host.memory import Bytes, allocate
from kvkeep.store.store import Store

_SECONDS = 7
_PASS_SECONDS = 0.5
_PROBE_BYTES = 32 << 20
_INDEX_BYTES = 16 << 20


def affordable_size(folder: Path, size: int) -> int:
    """As much of `size` as a slow disk moves in one short pass, so that the whole run stays under a minute."""
    file = LargeFile(folder / "limit", _noise(min(size, _PROBE_BYTES)))
    return min(size, max(int(max(file.write(4), file.write(4)) * 1e9 * _PASS_SECONDS), _PROBE_BYTES))


def disk_room(size: int) -> int:
    """The free space that the hops need."""
    return _cap(size) + size


def disk_hops(work: Workload, folder: Path, to_device: Hop, settings: dict[str, Any]) -> list[Hop]:
    """The cap holds one sequence and a bit, so the timed writes evict as a full tier's do."""
    settings = {**settings, "disk": folder / "tier", "disk_size": _cap(work.size)}
    file = LargeFile(folder / "limit", _noise(work.size))
    writing, reading = Contest(file.write), Contest(file.read)
    writes, reads, loads = [], [], []
    with work.open_store(sequences=1, **settings) as store:
        work.save(store, work.new_keys())
        file.write(1)
        for _ in rounds(_SECONDS):
            writing.next_round()
            writes.append(_write_rate(work, store, keys := work.new_keys()))
    with work.open_store(sequences=0, **settings) as store:
        work.load(store, keys)
        for _ in rounds(_SECONDS):
            reading.next_round()
            reads.append(rate(work.size, partial(work.load, store, keys, to_device=False)))
            work.clear_targets()
            loads.append(rate(work.size, partial(work.load, store, keys)))
            work.verify()

    def beside(name: str, rates: list[float], contest: Contest, target: float) -> Hop:
        threads, limits = contest.winner()
        kind = "direct I/O" if file.is_direct else "the page cache (direct I/O is refused)"
        return Hop(name, rates, limits, f"{kind} on one file, {threads} thread{'s' * (threads > 1)}", target)

    read = beside("disk_read", reads, reading, 0.85)
    slower = min(read, to_device, key=lambda hop: hop.gb_s)
    whole = Hop("disk_to_device", loads, slower.rates, f"{slower.name}, its slower hop", 0.75)
    return [beside("disk_write", writes, writing, 0.8), read, whole]


def _write_rate(work: Workload, store: Store, keys: Keys) -> float:
    """The device's pages are released when all is in RAM, just before the first write."""
    released: list[float] = []
    before = store.stats().saved_bytes["ram"]
    work.start_save(store, keys, Lease(lambda: released.append(time.perf_counter())))
    finish_saves(store)
    seconds = time.perf_counter() - released[0]
    if store.stats().saved_bytes["ram"] < before + work.size:
        raise BenchError("a save did not fit into RAM, so its writes cannot be timed apart")
    return work.size / seconds / 1e9


def _cap(size: int) -> int:
    return size + size // 16 + _INDEX_BYTES


def _noise(size: int) -> Bytes:
    """Random bytes, since some disks compress."""
    contents = allocate(aligned(size))
    np.random.default_rng(0).random(out=contents.view(np.float64))
    return contents
