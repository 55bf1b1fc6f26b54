"""A full disk tier of 100,000 chunks beside one of 10,000: opening, lookups and saves, and lookups of long prompts.

Chunks have four pages and 4 KiB, so that the index's work is not hidden behind the bytes. The two tiers take turns.
`python benchmarks/disk_scale.py FOLDER` keeps the tiers there, which spares a later run the minutes that filling takes.
"""

import contextlib
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from kvkeep import Full, Group, Keys, Layout, Store
from kvkeep.host.memory import allocate
from kvkeep.settings import load_settings
from kvkeep.tiers.base import Pages
from kvkeep.tiers.disk.opening import open_disk
from kvkeep.tiers.record import Header

COUNTS, PROMPT_CHUNKS, ROUNDS = (10_000, 100_000), 32, 60
LAYOUT = Layout((Group(Full(), 16, (1024,)),))
CHUNK_TOKENS, CHUNK_COST = 64, 8800
PAYLOAD = allocate(4096)


def keys_of(seed, tokens=PROMPT_CHUNKS * CHUNK_TOKENS):
    return Keys(LAYOUT, "model", np.random.default_rng(seed).integers(0, 50_000, tokens + 1))


def save(tier, keys):
    """Returns the records that it evicted."""
    headers = [Header("0", tuple(keys.chain[at : at + 4]), 4096) for at in range(0, len(keys.chain), 4)]
    scores = tier.refresh(headers)
    return sum(
        tier.write(header, PAYLOAD, score).evicted for header, score in zip(headers, scores, strict=True) if score
    )


def records(folder):
    return len(os.listdir(folder / "kvkeep-records"))


def open_with_room(folder, count):
    return open_disk(load_settings(disk=folder, disk_size=count * CHUNK_COST + (12 << 20), policy="adaptive"))


def fill(folder, count):
    with contextlib.closing(open_with_room(folder, 2 * count)) as tier:
        for _ in range((count - records(folder)) // PROMPT_CHUNKS):
            save(tier, keys_of(random.getrandbits(64)))


def timed(work, *arguments):
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def spread(values, scale):
    low, median, high = (value * scale for value in statistics.quantiles(values))
    return f"{median:.1f} ({low:.1f}-{high:.1f})"


def compare(name, samples, scale=1e6 / PROMPT_CHUNKS, unit="us a chunk"):
    ratio = statistics.median(samples[1]) / statistics.median(samples[0])
    print(f"{name:20} {spread(samples[0], scale)} and {spread(samples[1], scale)} {unit}: {ratio:.2f} times")


def measure(folders):
    opens = [[], []]
    for _, at in itertools.product(range(5), (0, 1)):
        seconds, tier = timed(open_with_room, folders[at], 2 * COUNTS[at])
        opens[at].append(seconds)
        tier.close()
    print(f"At {records(folders[0]):,} and {records(folders[1]):,} chunks, median (quartiles)")
    compare("open", opens, 1e3, "ms")
    with contextlib.ExitStack() as stack:
        tiers = [
            stack.enter_context(contextlib.closing(open_with_room(f, 2 * n)))
            for f, n in zip(folders, COUNTS, strict=True)
        ]
        prompts = [keys_of(random.getrandbits(64)) for _ in range(20)]
        compare("save", in_turns(tiers, save, prompts))
        compare("lookup that hits", in_turns(tiers, look_up, prompts * 5))
        compare("lookup that misses", in_turns(tiers, look_up, map(keys_of, range(10 * ROUNDS))))
    with contextlib.ExitStack() as stack:
        tiers = [stack.enter_context(contextlib.closing(open_full(folder))) for folder in folders]
        for tier in tiers:  # Until the room that opening has made is used up.
            while not save(tier, keys_of(random.getrandbits(64))):
                pass
        compare("save that evicts", in_turns(tiers, evict, [keys_of(random.getrandbits(64)) for _ in range(ROUNDS)]))


def open_full(folder):
    used = sum(path.stat().st_size for path in folder.rglob("*"))
    return open_disk(load_settings(disk=folder, disk_size=used, policy="adaptive"))


def look_up(tier, keys):
    return tier.locate([Pages("0", keys.chain)])


def evict(tier, keys):
    assert save(tier, keys) > PROMPT_CHUNKS // 2


def in_turns(tiers, work, prompts):
    rounds = [[timed(work, tier, keys)[0] for tier in tiers] for keys in prompts]
    return list(zip(*rounds, strict=True))


def long_lookups(folder):
    with contextlib.closing(open_with_room(folder, 2 * COUNTS[1])) as tier:
        save(tier, keys_of(1 << 70, 1_000_000))
    with Store(ram=0, disk=folder, pool="off", chunk_tokens=CHUNK_TOKENS, timeout=60) as store:
        prompts, times = [keys_of(1 << 70, tokens) for tokens in (100_000, 1_000_000)], [[], []]
        for _, at in itertools.product(range(7), (0, 1)):
            seconds, found = timed(store.lookup, prompts[at])
            assert found == len(prompts[at]) - 1
            times[at].append(seconds)
    compare("100,000 and a million tokens", times, 1e3, "ms")


def main():
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=Path(__file__).parent) as scratch:
        folders = [Path(sys.argv[1] if sys.argv[1:] else scratch) / str(count) for count in COUNTS]
        for folder, count in zip(folders, COUNTS, strict=True):
            fill(folder, count)
        measure(folders)
        long_lookups(folders[1])


if __name__ == "__main__":
    main()
