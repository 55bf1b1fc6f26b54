"""Run a trace through a real store, with a chunk of 4 KiB for each block, and compare its hits with the replay's.

python benchmarks/eviction_store.py TRACE ram|disk BLOCKS [REQUESTS]
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np

from kvkeep import Full, Group, Keys, Layout, Lease, Span, Store
from kvkeep.devices.simulated import SimulatedDevice
from kvkeep.planner import Trace, replay

BLOCK_BYTES = 4096
LAYOUT = Layout((Group(Full(), 2, (BLOCK_BYTES,)),))


def serve(store, requests):
    """The blocks that were loaded. Each is two tokens that spell its id, and a last token is left to compute."""
    device, hits = SimulatedDevice(LAYOUT, max(map(len, requests)), seed=0), 0
    for chain in requests:
        keys = Keys(LAYOUT, "model", np.append(np.array(chain, np.int64).view(np.uint32), np.uint32(0)))
        if found := store.lookup(keys) // 2:
            load = store.load(keys, [Span(0, 0, range(found))], fence=device.fence(), lease=Lease())
            hits += found * (store.wait(load) and load.complete)
        store.save(keys, [Span(0, 0, range(len(chain)))], fence=device.fence(), lease=Lease())
        store.flush()
    return hits


def compare(requests, tier, blocks, policy, folder):
    """The store's hit rate, the replay's, and the blocks that the tier held. On disk, they share it with the index."""
    sizes = {"ram": f"{blocks * BLOCK_BYTES}B", "disk": "off"}
    if tier == "disk":
        sizes = {"ram": 0, "disk": folder, "disk_size": blocks * 2 * BLOCK_BYTES * 9 // 8}
    with Store(policy=policy, chunk_tokens=2, pool="off", timeout=60, **sizes) as store:
        hits = serve(store, requests)
    held = len(list(Path(folder).glob("kvkeep-records/*"))) if tier == "disk" else blocks
    (outcome,) = replay(requests, [held], [policy])
    return hits / outcome.requested, outcome.hit_rate, held


def main(path, tier, blocks, count=None):
    with Trace(path) as trace:
        requests = list(itertools.islice(trace, count and int(count)))
    for policy in ("lru", "adaptive"):
        with tempfile.TemporaryDirectory(prefix=".scratch-", dir=Path(__file__).parent) as folder:
            real, replayed, held = compare(requests, tier, int(blocks), policy, folder)
        print(
            f"{policy}, {held:,} blocks in {tier}, {len(requests):,} requests: store {real:.4f}, replay {replayed:.4f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
