"""Time to first token of requests that wait behind a full batch, with their hits in a slow pool and in RAM.

    python benchmarks/prefetch.py [vllm]

It runs `Engine`, or vLLM from its environment, on SmolLM2-135M in fp32. The pool is Valkey, behind a relay in another
process that holds each 64 KiB of a reply back. The cases take turns on one engine, whose pages are emptied each time.
"""

import contextlib
import multiprocessing
import sys
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

from common import MODEL, load_model, spread, tokens

import kvkeep
from kvkeep.store.planning import prefetch
from tests.support.relay import Relay
from tests.support.servers import Valkey

PREFIX, NEW, ROUNDS = 1024, 24, 5
BATCH, BUSY_TOKENS, DELAY = 2, 24, 0.004
TOKEN_BYTES, DEVICE_TOKENS = 46_080, 2304
CASES = "RAM", "pool, prefetched", "pool, without"


class OurEngine:
    def __init__(self, settings):
        size = DEVICE_TOKENS * TOKEN_BYTES
        self._engine = kvkeep.Engine(load_model(), device_size=size, max_batch_size=BATCH, **settings)
        self.manager, self.close = self._engine._store._manager, self._engine.close

    def submit(self, ids, new):
        return self._engine.submit(ids, new, stop_token_ids=[])

    def step(self):
        """Returns the requests that have finished."""
        return {done for done in self._engine.step() if done.finish_reason}

    def empty_device(self):
        with self._engine._cache.open() as filler:
            filler.resize(DEVICE_TOKENS)
        self._engine.flush()


class Vllm:
    def __init__(self, settings):
        from vllm_common import ENGINE  # isort: skip
        from vllm import LLM, SamplingParams
        from vllm.config import KVTransferConfig

        from kvkeep.integrations.vllm.config import transfer_config

        options = {**ENGINE, "max_num_seqs": BATCH, "max_model_len": DEVICE_TOKENS, "kv_cache_memory_bytes": 1 << 28}
        self._engine = LLM(
            MODEL, kv_transfer_config=KVTransferConfig(**transfer_config(**settings)), **options
        ).llm_engine
        self._scheduler, self._sampling, self._count = self._engine.engine_core.engine_core.scheduler, SamplingParams, 0
        self.manager, self.close = self._scheduler.connector._scheduler._manager, self._engine.engine_core.shutdown

    def submit(self, ids, new):
        self._count += 1
        sampling = self._sampling(max_tokens=new, temperature=0, ignore_eos=True)
        self._engine.add_request(str(self._count), {"prompt_token_ids": ids}, sampling)
        return str(self._count)

    def step(self):
        return {done.request_id for done in self._engine.step() if done.finished}

    def empty_device(self):
        while self._scheduler.has_requests():
            self._engine.step()
        assert self._engine.reset_prefix_cache()


def relay(port, pipe):
    with Relay(port) as link:
        link.delay = DELAY
        pipe.send(link.url)
        pipe.recv()


@contextlib.contextmanager
def slow_pool():
    ours, theirs = multiprocessing.Pipe()
    with Valkey() as server:
        process = multiprocessing.get_context("fork").Process(target=relay, args=(server.port, theirs), daemon=True)
        process.start()
        yield ours.recv()
        ours.send(None)
        process.join()


def first_tokens(engine, prefixes, seed):
    """Seconds until all of these have their first token: from their arrival, and from the end of the batch before."""
    busy = {engine.submit(tokens(8, seed * 10 + at)[0].tolist(), BUSY_TOKENS) for at in range(BATCH)}
    engine.step()
    waiting = {engine.submit(prefix + tokens(NEW, seed)[0].tolist(), 1) for prefix in prefixes}
    arrived = time.perf_counter()
    while waiting:
        finished = engine.step()
        if busy and not (busy := busy - finished):
            turn = time.perf_counter()
        waiting -= finished
    return time.perf_counter() - arrived, time.perf_counter() - turn


def measure(engine):
    prefixes = [tokens(PREFIX, seed)[0].tolist() for seed in range(BATCH)]
    first_tokens(engine, prefixes, 10)
    seconds = {case: [] for case in CASES}
    for seed, case in enumerate(CASES * ROUNDS, 11):
        engine.empty_device()
        if case != "RAM":
            engine.manager.clear_ram()
        before = engine.manager.stats().hit_tokens
        with mock.patch.object(prefetch, "MAX_WAITING", 0) if case == CASES[-1] else contextlib.nullcontext():
            seconds[case].append(first_tokens(engine, prefixes, seed))
        stats = engine.manager.stats()
        assert stats.hit_tokens - before == {case.partition(",")[0].lower(): BATCH * PREFIX}, (case, stats)
    return seconds


def main():
    kind = Vllm if sys.argv[1:] == ["vllm"] else OurEngine
    settings = {"ram": "1GiB", "disk": "off", "timeout": 10}  # With less, the loads that start at their turn may miss.
    with slow_pool() as url, contextlib.closing(kind({**settings, "pool": url})) as engine:
        seconds = measure(engine)
    print(f"First tokens of {BATCH} waiting requests with hits of {PREFIX * TOKEN_BYTES / 1e6:.0f} MB each")
    print(f"Median (least-most) of {ROUNDS} rounds, and the ratio to the same round's RAM hit")
    for at, start in enumerate(["their arrival", "their turn"]):
        print(f"  from {start}")
        for case, rounds in seconds.items():
            ratios = [ours[at] / ram[at] for ours, ram in zip(rounds, seconds["RAM"], strict=True)]
            print(f"    {case:18} {spread([ours[at] for ours in rounds])} s, {spread(ratios, 2)}")


if __name__ == "__main__":
    main()
