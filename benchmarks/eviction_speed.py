"""The processor time of a replay beside a bare OrderedDict LRU, and at ten times the length.

python benchmarks/eviction_speed.py TRACE
"""

import gc
import gzip
import json
import statistics
import sys
import time
from collections import OrderedDict
from functools import partial

from kvkeep.planner import Trace, replay

BLOCKS, ROUNDS = 5000, 5


def bare(requests):
    cache, hits = OrderedDict(), 0
    for chain in requests:
        for block in chain:
            if block not in cache:
                break
            hits += 1
        for block in reversed(chain):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > BLOCKS:
            cache.popitem(last=False)
    return hits


def bare_from_file(path):
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as lines:
        return bare(row["hash_ids"][: row["input_length"] // 512] for row in map(json.loads, lines))


def from_file(path):
    with Trace(path) as trace:
        return replay(trace, [BLOCKS], ["lru"])


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def main(path):
    with Trace(path) as trace:
        requests = list(trace)
    longer = [[block + (copy << 40) for block in chain] for copy in range(10) for chain in requests]
    gc.freeze()
    cases = {"bare": partial(bare, requests), "bare, from the file": partial(bare_from_file, path)}
    cases["lru, from the file"] = partial(from_file, path)
    cases |= {name: partial(replay, requests, [BLOCKS], [name]) for name in ("lru", "arc", "adaptive", "optimal")}
    rounds = [{name: seconds(work) for name, work in cases.items()} for _ in range(ROUNDS)]
    medians, count = {}, sum(map(len, requests))
    for name in cases:
        times = [each[name] for each in rounds]
        medians[name] = median = statistics.median(times)
        ratio = median / medians["bare, from the file" if "file" in name else "bare"]
        whole = f"{median:.3f} s ({min(times):.3f}-{max(times):.3f})"
        print(f"{name:20} {whole}, {median / count * 1e6:.2f} us a block, {ratio:.1f} times bare")
    for name in ("lru", "adaptive"):
        ratio = seconds(partial(replay, longer, [BLOCKS], [name])) / medians[name]
        print(f"{name} at ten times the length: {ratio:.1f} times as long")


if __name__ == "__main__":
    main(sys.argv[1])
