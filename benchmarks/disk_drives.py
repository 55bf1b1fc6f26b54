"""One long save and one long hit on one throttled drive, and on two and four.

The drives are folders on one file system. Each gets a queue of its own: a transfer is really made, and then returns no
sooner than a drive of `RATE` that serves one transfer at a time would have ended it.
"""

import contextlib
import os
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch

from kvkeep.bench.geometries import GEOMETRIES
from kvkeep.bench.hop import rate
from kvkeep.bench.workload import Workload

RATE, SIZE, ROUNDS, COUNTS = 150e6, 256 << 20, 5, (1, 2, 4)


def throttle():
    lock, busy_until = threading.Lock(), defaultdict(float)

    def throttled(call, fd, buffers, offset):
        drive = Path(os.readlink(f"/proc/self/fd/{fd}")).parents[1]
        with lock:
            end = busy_until[drive] = max(busy_until[drive], time.monotonic()) + sum(map(len, buffers)) / RATE
        moved = call(fd, buffers, offset)
        time.sleep(max(end - time.monotonic(), 0))
        return moved

    os.preadv, os.pwritev = partial(throttled, os.preadv), partial(throttled, os.pwritev)


def main():
    throttle()
    work = Workload(GEOMETRIES["llama-3.1-8b"], SIZE, torch.device("cpu"), "auto")
    rates = defaultdict(list)
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix=".scratch-", dir=Path(__file__).parent))
        stores = {}
        for count in COUNTS:
            drives = [Path(scratch, f"{number} of {count}") for number in range(count)]
            cap = 5 * SIZE // 2 // count  # So that the later rounds evict.
            stores[count] = stack.enter_context(work.open_store(sequences=0, disk=drives, disk_size=cap, timeout=2))
        for _ in range(ROUNDS):
            for count, store in stores.items():
                keys = work.new_keys()
                rates["save", count].append(rate(SIZE, partial(work.save, store, keys)) * 1e3)
                with work.verifying():
                    rates["hit", count].append(rate(SIZE, partial(work.load, store, keys)) * 1e3)
    print(f"{SIZE >> 20} MiB, on drives of {RATE / 1e6:.0f} MB/s: median (least-most) of {ROUNDS} rounds")
    for (what, count), own in sorted(rates.items()):
        median, one = statistics.median(own), statistics.median(rates[what, 1])
        print(f"{what:4} on {count}: {median:4.0f} MB/s ({min(own):.0f}-{max(own):.0f}), {median / one:.2f} times one")


if __name__ == "__main__":
    main()
