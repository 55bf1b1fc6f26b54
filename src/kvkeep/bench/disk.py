"""Time the hops to and from the disk tier, beside the disk's own limit."""

import errno
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from kvkeep.bench.hop import BenchError, Hop, rate, rounds
from kvkeep.bench.workload import Workload, finish_saves, random_bytes
from kvkeep.core.keys import Keys
from kvkeep.core.lease import Lease
from kvkeep.host.memory import Bytes
from kvkeep.store.store import Store
from kvkeep.tiers.disk.direct import bypass_cache
from kvkeep.tiers.disk.folder import opened

_SECONDS = 7
_PASS_SECONDS = 0.5
_PROBE_BYTES = 32 << 20
_INDEX_BYTES = 16 << 20
_BLOCK = 8 << 20
_THREADS = (1, 2, 4, 8, 16)
_TRIAL_ROUNDS, _FINALISTS = 2, 2


class LargeFile:
    """The disk's own limit: direct I/O on one file. `write` and `read` move all of `contents`, and return the GB/s."""

    def __init__(self, path: Path, contents: Bytes) -> None:
        self._path = path
        self._contents = contents
        self.is_direct = True

    def write(self, threads: int) -> float:
        """Later calls overwrite the same blocks, which is the fastest way to write."""
        fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            return self._transfer(fd, os.pwritev, threads)
        finally:
            os.close(fd)

    def read(self, threads: int) -> float:
        with opened(self._path) as fd:
            return self._transfer(fd, os.preadv, threads)

    def _transfer(self, fd: int, call: Callable[[int, list[memoryview], int], int], threads: int) -> float:
        def move(offset: int) -> None:
            block = self._contents[offset : offset + _BLOCK]
            if call(fd, [block.data], offset) != len(block):
                raise OSError(errno.EIO, "a transfer was cut short")

        self.is_direct = self.is_direct and bypass_cache(fd)
        with ThreadPoolExecutor(threads) as pool:
            return rate(len(self._contents), lambda: list(pool.map(move, range(0, len(self._contents), _BLOCK))))


class ThreadSweep:
    """Finds the fastest thread count. Every count runs the first rounds, and only the fastest few run the rest."""

    def __init__(self, run: Callable[[int], float]) -> None:
        self._run = run
        self._rates: dict[int, list[float]] = {threads: [] for threads in _THREADS}

    def next_round(self) -> None:
        for threads, rates in self._rates.items():
            rates.append(self._run(threads))
        if len(rates) == _TRIAL_ROUNDS:
            self._rates = {threads: self._rates[threads] for threads in self._ranking()[:_FINALISTS]}

    def best(self) -> tuple[int, list[float]]:
        """The count with the best median, and its rate in each round."""
        threads = self._ranking()[0]
        return threads, self._rates[threads]

    def _ranking(self) -> list[int]:
        return sorted(self._rates, key=lambda threads: -statistics.median(self._rates[threads]))


def affordable_size(folder: Path, size: int) -> int:
    """As much of `size` as a slow disk moves in one short pass, so that the whole run stays under a minute."""
    file = LargeFile(folder / "limit", random_bytes(min(size, _PROBE_BYTES)))
    return min(size, max(int(max(file.write(4), file.write(4)) * 1e9 * _PASS_SECONDS), _PROBE_BYTES))


def disk_room(size: int) -> int:
    """The free space that the hops need."""
    return _cap(size) + size


def disk_hops(work: Workload, folder: Path, to_device: Hop, settings: dict[str, Any]) -> list[Hop]:
    """Time writes, reads and whole loads. The cap holds one sequence, so writes evict as in a full tier."""
    settings = {**settings, "disk": folder / "tier", "disk_size": _cap(work.size)}
    file = LargeFile(folder / "limit", random_bytes(work.size))
    writing, reading = ThreadSweep(file.write), ThreadSweep(file.read)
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

    def beside(name: str, rates: list[float], sweep: ThreadSweep, target: float) -> Hop:
        threads, limits = sweep.best()
        kind = "direct I/O" if file.is_direct else "the page cache (direct I/O is refused)"
        return Hop(name, rates, limits, f"{kind} on one file, {threads} thread{'s' * (threads > 1)}", target)

    read = beside("disk_read", reads, reading, 0.85)
    slower = min(read, to_device, key=lambda hop: hop.gb_s)
    whole = Hop("disk_to_device", loads, slower.rates, f"{slower.name}, its slower hop", 0.75)
    return [beside("disk_write", writes, writing, 0.8), read, whole]


def _write_rate(work: Workload, store: Store, keys: Keys) -> float:
    """Time a save's writes alone: from the release of its pages, when all is in RAM, to its end."""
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
