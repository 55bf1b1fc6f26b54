"""Time the hops to and from the disk tier, beside the disk's own limit."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from kvkeep.bench.hop import BenchError, Hop, ThreadSweep, rate, rounds
from kvkeep.bench.workload import Workload, finish_saves, random_bytes
from kvkeep.core.keys import Keys
from kvkeep.core.lease import Lease
from kvkeep.store.store import Store
from kvkeep.tiers.disk.direct import bypass_cache

_SECONDS = 7
_PASS_SECONDS = 0.5
_PROBE_BYTES = 32 << 20
_INDEX_BYTES = 16 << 20
_BLOCK = 8 << 20
_THREADS = (1, 2, 4, 8, 16)


class LargeFiles:
    """The drives' own limit: direct I/O on a file in each, of `size` bytes in all. `write` and `read` return GB/s."""

    def __init__(self, folders: Sequence[Path], size: int) -> None:
        self._paths = [folder / "limit" for folder in folders]
        for path in self._paths:
            path.touch(0o600)
        self._contents = random_bytes(size)
        self._where = "one file" if len(folders) == 1 else f"one file on each of {len(folders)} drives"
        self.name = f"direct I/O on {self._where}"

    def write(self, threads: int) -> float:
        """Later calls overwrite the same blocks, which is the fastest way to write."""
        return self._transfer(os.pwritev, threads)

    def read(self, threads: int) -> float:
        return self._transfer(os.preadv, threads)

    def _transfer(self, call: Callable[[int, list[memoryview], int], int], threads: int) -> float:
        def move(offset: int) -> None:
            block, (place, drive) = self._contents[offset : offset + _BLOCK], divmod(offset // _BLOCK, len(files))
            if call(files[drive], [block.data], place * _BLOCK) != len(block):
                raise OSError(errno.EIO, "a transfer was cut short")

        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(path.open("r+b", buffering=0)).fileno() for path in self._paths]
            pool = stack.enter_context(ThreadPoolExecutor(threads))
            if False in list(map(bypass_cache, files)):
                self.name = f"the page cache (direct I/O is refused) on {self._where}"
            return rate(len(self._contents), lambda: list(pool.map(move, range(0, len(self._contents), _BLOCK))))


def affordable_size(folders: Sequence[Path], size: int) -> int:
    """As much of `size` as slow drives move in one short pass, so that the whole run stays under a minute."""
    files, threads = LargeFiles(folders, min(size, _PROBE_BYTES * len(folders))), 4 * len(folders)
    return min(size, max(int(max(files.write(threads), files.write(threads)) * 1e9 * _PASS_SECONDS), _PROBE_BYTES))


def disk_room(size: int, drives: int) -> int:
    """The free space that the hops need on each drive."""
    return _cap(size, drives) + size // drives


def disk_hops(work: Workload, folders: Sequence[Path], to_device: Hop, settings: dict[str, Any]) -> list[Hop]:
    """Time writes, reads and whole loads. The cap holds one sequence, so writes evict as in a full tier."""
    settings = {**settings, "disk": [folder / "tier" for folder in folders], "disk_size": _cap(work.size, len(folders))}
    file, threads = LargeFiles(folders, work.size), [count * len(folders) for count in _THREADS]
    writing, reading = ThreadSweep(file.write, threads), ThreadSweep(file.read, threads)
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
            with work.verifying():
                loads.append(rate(work.size, partial(work.load, store, keys)))
    read = reading.beside("disk_read", reads, file.name, 0.85)
    slower = min(read, to_device, key=lambda hop: hop.gb_s)
    whole = Hop("disk_to_device", loads, slower.rates, f"{slower.name}, its slower hop", 0.75)
    return [writing.beside("disk_write", writes, file.name, 0.8), read, whole]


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


def _cap(size: int, drives: int) -> int:
    """Records are dealt out whole, so one of several drives gets a little more than its share."""
    return size // drives + size // (16 if drives == 1 else 8) + _INDEX_BYTES
