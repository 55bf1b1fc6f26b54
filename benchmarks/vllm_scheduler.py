"""The scheduler's work for each block, beside vLLM's CPUOffloadingManager.

A round takes one new prompt through a full cache: a lookup that misses, a save that evicts, a lookup that hits, and a
load. Both sides get their keys ready-made, keep chunks of the same size, and learn at once that each copy has ended.
"""

import gc
import time

import numpy as np
import vllm_common  # noqa: F401
from common import spread
from vllm.v1.kv_offload.base import LookupResult, ReqContext, StoreTrigger, make_offload_key
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager

from kvkeep import Full, Group, Keys, Layout, Span
from kvkeep.eviction import DEFAULT_POLICY, POLICIES
from kvkeep.store.jobs import Ended, Filled, Loaded, Released
from kvkeep.store.metrics.stats import Tally
from kvkeep.store.planning.manager import Manager

BLOCK_TOKENS, BLOCK_BYTES, BLOCKS, ROUNDS = 16, 2 << 20, 256, 300
LAYOUT = Layout((Group(Full(), BLOCK_TOKENS, (BLOCK_BYTES,)),))


def kvkeep_side(capacity, per_chunk):
    manager = Manager(
        ram=capacity * BLOCK_BYTES,
        policy=POLICIES[DEFAULT_POLICY],
        tiers=(),
        timeout=2,
        chunk_tokens=per_chunk * BLOCK_TOKENS,
    )
    table, tally = tuple(range(1, BLOCKS + 1)), Tally()

    def run(keys, _):
        assert manager.lookup(keys)[0].tokens == 0
        job = manager.save(keys, [Span(0, 0, table)])[0].id
        for result in (Filled(job, True), Released(job), Ended(job, tally)):
            manager.receive(result)
        assert manager.lookup(keys)[0].tokens == BLOCKS * BLOCK_TOKENS
        job = manager.load(keys, [Span(0, 0, table)])[0].id
        manager.receive(Loaded(job, ((0, range(BLOCKS)),), True, tally))

    return run


def vllm_side(capacity, per_chunk):
    manager = CPUOffloadingManager(capacity // per_chunk)

    def run(_, keys):
        first, second = ReqContext("first"), ReqContext("second")
        manager.on_new_request(first)
        assert manager.lookup(keys[0], first) is LookupResult.MISS
        new = manager.prepare_store(keys, first, trigger=StoreTrigger.ON_COMPUTE).keys_to_store
        manager.complete_store(new, first, trigger=StoreTrigger.ON_COMPUTE)
        manager.on_request_finished(first)
        manager.on_new_request(second)
        assert all(manager.lookup(key, second) is LookupResult.HIT for key in keys)
        manager.prepare_load(keys, second)
        manager.complete_load(keys, second)
        manager.on_request_finished(second)

    return run


def measure(capacity, per_chunk):
    sides = {"kvkeep": kvkeep_side(capacity, per_chunk), "vllm": vllm_side(capacity, per_chunk)}
    micros, filling = {name: [] for name in sides}, capacity // BLOCKS + 1
    for round_ in range(filling + ROUNDS):
        keys = Keys(LAYOUT, "model", np.random.default_rng(round_).integers(0, 50_000, BLOCKS * BLOCK_TOKENS + 1))
        theirs = [make_offload_key(key, 0) for key in keys.chain[per_chunk - 1 :: per_chunk]]
        for name in list(sides)[:: 1 if round_ % 2 else -1]:
            start = time.perf_counter()
            sides[name](keys, theirs)
            micros[name] += [(time.perf_counter() - start) * 1e6 / BLOCKS] * (round_ >= filling)
    return micros


def main():
    gc.freeze()  # As vLLM does after its start.
    print(
        f"Microseconds for each {BLOCK_TOKENS}-token block, median (least-most) of {ROUNDS} prompts of {BLOCKS} blocks"
    )
    for per_chunk in (1, 4):
        for capacity in (10_000, 100_000, 1_000_000):
            ours, theirs = measure(capacity, per_chunk).values()
            print(
                f"  {per_chunk} a chunk, room for {capacity:>9,}: kvkeep {spread(ours, 1)}, vLLM {spread(theirs, 1)}, "
                f"ratio {np.median(ours) / np.median(theirs):.2f}"
            )


if __name__ == "__main__":
    main()
