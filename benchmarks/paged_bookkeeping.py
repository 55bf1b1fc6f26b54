"""Match, allocate and free: `PagedCache` beside vLLM's `KVCacheManager`. Run it with `.venv-vllm/bin/python`.

Both pools are full before the clock starts, so each new block evicts an old one. Half of each request is the prefix
of an earlier one. Prompts are hashed beforehand, and neither side has a tier below the device.
"""

import gc
import os
import statistics
import time

import numpy as np

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_LOGGING_LEVEL="ERROR")

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.request import Request

import kvkeep

PAGE = 16
ROUNDS, ROUND_BLOCKS = 9, 1 << 15
FILL_BLOCKS = 1024


class Ours:
    def __init__(self, pages):
        layout = kvkeep.Layout((kvkeep.Group(kvkeep.Full(), PAGE, (64,)),))
        self.cache = kvkeep.PagedCache(layout, "benchmark", device_size=f"{64 * pages}B", ram=0, disk="off")

    def hashed(self, tokens):
        return self.cache.prompt(tokens)

    def serve(self, prompt):
        sequence = self.cache.open(prompt)
        hit = sequence.history
        sequence.resize(len(prompt))
        sequence.table()
        sequence.advance(len(prompt))
        sequence.commit(prompt.tokens[hit:])
        sequence.close()
        return hit


class Theirs:
    def __init__(self, pages):
        init_none_hash(sha256)
        spec = FullAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=1, dtype=torch.float16)
        config = KVCacheConfig(pages + 1, [], [KVCacheGroupSpec(["layer"], spec)])  # One block is reserved.
        self.manager = KVCacheManager(config, 1 << 20, PAGE, PAGE)
        self.hasher, self.sampling = get_request_block_hasher(PAGE, sha256), SamplingParams()

    def hashed(self, tokens):
        return Request("request", tokens.tolist(), self.sampling, None, block_hasher=self.hasher)

    def serve(self, request):
        blocks, hit, _ = self.manager.get_computed_blocks(request)
        self.manager.allocate_slots(request, request.num_tokens - hit, hit, blocks)
        self.manager.get_block_ids(request.request_id)
        self.manager.free(request)
        return hit


def workload(random, blocks):
    """Requests in groups of eight that start alike."""
    half = blocks * PAGE // 2
    prefixes = random.integers(0, 50_000, (ROUND_BLOCKS // blocks // 8, half))
    return [np.concatenate([prefix, random.integers(0, 50_000, half)]) for prefix in prefixes for _ in range(8)]


def timed(side, requests):
    hashed = [side.hashed(tokens) for tokens in requests]
    start = time.perf_counter()
    hits = [side.serve(request) for request in hashed]
    return (time.perf_counter() - start) / ROUND_BLOCKS * 1e6, sum(hit // PAGE for hit in hits)


def decode_step(cache, history):
    """Microseconds for one token that completes no page."""
    times = []
    with cache.open() as sequence:
        sequence.resize(history)
        sequence.advance(history)
        sequence.commit([1] * history)
        for length in range(history + 1, history + 4001):
            start = time.perf_counter()
            sequence.resize(length)
            sequence.table()
            sequence.advance(length)
            sequence.commit([2])
            if length % PAGE > 1:
                times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main():
    random = np.random.default_rng(0)
    print(f"Microseconds a block: medians of {ROUNDS} alternating rounds")
    print(f"{'pages':>10} {'request':>8} {'kvkeep':>7} {'vLLM':>7} {'ratio':>6}")
    for pages in (10_000, 100_000, 1_000_000):
        sides = Ours(pages), Theirs(pages)
        for _ in range(pages // FILL_BLOCKS + 1):
            tokens = random.integers(0, 50_000, FILL_BLOCKS * PAGE)
            for side in sides:
                side.serve(side.hashed(tokens))
        gc.collect()
        for blocks in (16, 64, 256):
            times = [], []
            for _ in range(ROUNDS):
                requests = workload(random, blocks)
                results = [timed(side, requests) for side in sides]
                assert results[0][1] == results[1][1] > 0, "both sides must reuse the same blocks"
                for ours_or_theirs, (microseconds, _) in zip(times, results, strict=True):
                    ours_or_theirs.append(microseconds)
            ours, theirs = map(statistics.median, times)
            print(f"{pages:>10,} {blocks:>8} {ours:>7.2f} {theirs:>7.2f} {ours / theirs:>6.2f}", flush=True)
    for history in (1_000, 1_000_000):
        print(f"A decode step within a page, after {history:,} tokens: {decode_step(sides[0].cache, history):.1f} us")


if __name__ == "__main__":
    main()
