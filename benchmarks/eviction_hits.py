"""Hit rates of the policies on the given traces and their halves, or with none, on generated traffic.

python benchmarks/eviction_hits.py [TRACE...]
"""

import math
import sys
from pathlib import Path

from traffic import SHAPES

from kvkeep.planner import Trace, replay

SIZES, GENERATED_SIZES = (1000, 2000, 5000, 10_000, 20_000), (200, 500, 1000, 2000, 5000)


def report(name, requests, sizes):
    rates = {}
    for outcome in replay(requests, sizes):
        rates.setdefault(outcome.policy, []).append(outcome.hit_rate)
    rival = list(map(max, rates["lru"], rates["arc"]))
    ahead = [100 * (ours - theirs) for ours, theirs in zip(rates["adaptive"], rival, strict=True)]
    gain = sum(rates["adaptive"][:3]) / sum(rival[:3]) if sum(rival[:3]) else math.inf
    print(f"{name}, at {', '.join(map(str, sizes))} blocks")
    for policy, row in rates.items():
        print(f"  {policy:9}", *(f"{rate:.4f}" for rate in row))
    print(
        f"  Against the better of lru and arc: {gain:.2f} times at the first three, {min(ahead):+.1f} points at worst"
    )


def main():
    for path in map(Path, sys.argv[1:]):
        with Trace(path) as trace:
            requests = list(trace)
        half = len(requests) // 2
        for part, chosen in (("", requests), (", first half", requests[:half]), (", second half", requests[half:])):
            report(path.name + part, chosen, SIZES)
    for name, shape in () if sys.argv[1:] else SHAPES.items():
        report(name, shape(6000), GENERATED_SIZES)


if __name__ == "__main__":
    main()
