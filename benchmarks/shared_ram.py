"""The shared RAM tier beside the private one: the time of a hit, the hit rate of four processes, and attaching.

python benchmarks/shared_ram.py hit
python benchmarks/shared_ram.py rate TRACE BLOCKS [POLICY]
python benchmarks/shared_ram.py attach
"""

import contextlib
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from eviction_store import BLOCK_BYTES, serve

from kvkeep import Full, Group, Keys, Layout, Lease, Span, Store
from kvkeep.devices.simulated import SimulatedDevice
from kvkeep.planner import Trace
from kvkeep.tiers.shared_ram.contents import survey

PROCESSES, CHUNKS = 4, 100_000
ALONE = {"disk": "off", "pool": "off", "trace": "off", "key_file": "off", "timeout": 60}
SMALL = Layout((Group(Full(), 16, (BLOCK_BYTES // 16,)),))
"""A chunk of 256 tokens has 16 pages, and takes 4 KiB."""

_store = None


def folder_in_memory():
    return tempfile.TemporaryDirectory(prefix="kvkeep-bench-", dir="/dev/shm")


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def hit():
    """A lookup and its load, in turns. Another store has filled the shared tier."""
    import torch

    from kvkeep.bench.geometries import GEOMETRIES
    from kvkeep.bench.workload import Workload

    for name, layout in GEOMETRIES.items():
        for tokens in (256, 2048):
            work = Workload(layout, tokens // 16 * layout.groups[0].page_bytes, torch.device("cpu"), "auto")
            keys, times = work.new_keys(), {"private": [], "shared": []}
            with contextlib.ExitStack() as stack:
                folders = ["off", *[stack.enter_context(folder_in_memory())] * 2]
                private, shared, other = (
                    stack.enter_context(work.open_store(sequences=1, ram_folder=f)) for f in folders
                )
                work.save(private, keys)
                work.save(other, keys)
                other.close()
                keys.extend([0])
                with work.verifying():
                    work.load(shared, keys)
                end = time.monotonic() + 3
                while time.monotonic() < end:
                    for case, store in random.sample([("private", private), ("shared", shared)], 2):
                        start = time.perf_counter()
                        assert store.lookup(keys) == tokens
                        work.load(store, keys)
                        times[case].append(time.perf_counter() - start)
            ours, theirs = (statistics.median(times[case]) * 1000 for case in ("shared", "private"))
            print(
                f"{name}, {tokens:,} tokens: shared {ours:.2f} ms, private {theirs:.2f} ms, ratio {ours / theirs:.3f}"
            )


def _open(settings):
    global _store
    _store = Store(chunk_tokens=2, **ALONE, **settings)


def _serve(chain):
    return serve(_store, [chain])


def _close():
    _store.close()


def hit_rate(requests, count, **settings):
    """Each request goes to a random one of `count` processes, when the one before it has ended."""
    deal = random.Random(0)
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(process()) for _ in range(count)]
        for opened in [engine.submit(_open, settings) for engine in engines]:
            opened.result()
        hits = sum(deal.choice(engines).submit(_serve, chain).result() for chain in requests)
        for engine in engines:
            engine.submit(_close).result()
    return hits / sum(map(len, requests))


def rate(path, blocks, policy="adaptive"):
    with Trace(path) as trace:
        requests, size = list(trace), int(blocks) * BLOCK_BYTES
    with folder_in_memory() as folder:
        shared = hit_rate(requests, PROCESSES, ram=f"{size}B", ram_folder=folder, policy=policy)
    one = hit_rate(requests, 1, ram=f"{size}B", ram_folder="off", policy=policy)
    quarters = hit_rate(requests, PROCESSES, ram=f"{size // PROCESSES}B", ram_folder="off", policy=policy)
    print(f"{policy}, {int(blocks):,} blocks, {len(requests):,} requests: one process {one:.4f}")
    print(f"  four that share {shared:.4f} ({shared / one:.1%})")
    print(f"  four private quarters {quarters:.4f} ({quarters / one:.1%})")


def _sequence(number, chunks=50):
    return Keys(SMALL, str(number), np.arange(chunks * 256 + 1)), [Span(0, 0, range(chunks * 16))]


def _attach(folder, number):
    """The seconds until a new store is open, has loaded its first hit, and has kept its first save."""
    device, times = SimulatedDevice(SMALL, 800, seed=0), []
    old, new, start = _sequence(CHUNKS // 50 - 1), _sequence(-number), time.perf_counter()
    with Store(ram_folder=folder, chunk_tokens=256, **ALONE) as store:
        times.append(time.perf_counter() - start)
        assert store.lookup(old[0]) == 50 * 256
        load = store.load(*old, fence=device.fence(), lease=Lease())
        assert store.wait(load)
        assert load.complete
        times.append(time.perf_counter() - start)
        store.save(*new, fence=device.fence(), lease=Lease())
        assert store.flush()
        assert store.stats().evictions["ram"] == 50
        return [*times, time.perf_counter() - start]


def attach():
    device = SimulatedDevice(SMALL, 800, seed=0)
    with folder_in_memory() as folder:
        with Store(ram=f"{CHUNKS * BLOCK_BYTES}B", ram_folder=folder, chunk_tokens=256, **ALONE) as store:
            for number in range(CHUNKS // 50):
                store.save(*_sequence(number), fence=device.fence(), lease=Lease())
                store.flush()
            assert len(survey(store.settings.ram_folder).chunks) == CHUNKS
        runs = []
        for number in range(1, 6):
            with process() as engine:
                runs.append(engine.submit(_attach, folder, number).result())
    for what, times in zip(("open", "first hit", "first save"), zip(*runs, strict=True), strict=True):
        print(f"{CHUNKS:,} chunks, {what}: median {statistics.median(times):.3f} s, most {max(times):.3f} s")


if __name__ == "__main__":
    {"hit": hit, "rate": rate, "attach": attach}[sys.argv[1]](*sys.argv[2:])
