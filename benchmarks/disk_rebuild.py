"""A folder of 200,000 records whose index is lost: the start, requests during the rebuild, and then `kvkeep status`.

`python benchmarks/disk_rebuild.py FOLDER` keeps the records there for a later run. With `--status`, it keeps the index
too, and times only `status`.
"""

import argparse
import contextlib
import logging
import queue
import statistics
import subprocess
import sys
import tempfile
import time
from logging.handlers import QueueHandler
from pathlib import Path

from disk_scale import CHUNK_TOKENS, LAYOUT, PAYLOAD, PROMPT_CHUNKS, keys_of, timed

from kvkeep import Lease, Span, Store
from kvkeep.devices.simulated import SimulatedDevice
from kvkeep.tiers.disk.folder import Folder, remove
from kvkeep.tiers.record import Header, encode

RECORDS, MODELS = 200_000, 4


def fill(folder):
    folder.create()
    for seed in range(len(folder.record_names()) // PROMPT_CHUNKS, RECORDS // PROMPT_CHUNKS):
        chain = keys_of(seed).chain
        for at in range(0, len(chain), 4):
            header = Header("0", tuple(chain[at : at + 4]), len(PAYLOAD), f"model {seed % MODELS}")
            Path(folder.record(header.name)).write_bytes(encode(header, PAYLOAD) + PAYLOAD.tobytes())


def request(store, device, seed):
    """Miss, save a chunk, and hit it."""
    keys = keys_of(seed, CHUNK_TOKENS)
    assert not store.lookup(keys)
    store.save(keys, [Span(0, 0, range(4))], fence=device.fence(), lease=Lease())
    assert store.flush()
    assert store.lookup(keys) == CHUNK_TOKENS


def rebuild(folder):
    for path in folder.index_files():
        remove(path)
    lines, log, device = queue.SimpleQueue(), logging.getLogger("kvkeep"), SimulatedDevice(LAYOUT, 4)
    log.setLevel(logging.INFO)
    log.addHandler(QueueHandler(lines))
    start, during = time.perf_counter(), []
    with Store(ram=0, disk=folder.root, disk_size="4GiB", pool="off", chunk_tokens=CHUNK_TOKENS) as store:
        print(f"The store opened in {time.perf_counter() - start:.2f} s")
        while True:
            with contextlib.suppress(queue.Empty):
                print(f"  log: {(line := lines.get(timeout=0.1).getMessage())}")
                if line.startswith("Rebuilt"):
                    break
            during.append(timed(request, store, device, time.time_ns())[0])
        after = [timed(request, store, device, time.time_ns())[0] for _ in range(100)]
        assert store.lookup(keys_of(0)) == PROMPT_CHUNKS * CHUNK_TOKENS
    for name, times in (("During the rebuild", during), ("After it", after)):
        median, longest = statistics.median(times) * 1e3, max(times) * 1e3
        print(f"{name}: {len(times)} requests, median {median:.1f} ms, longest {longest:.0f} ms")


def status(folder, empty):
    program = [sys.executable, "-m", "kvkeep", "status", "--disk"]
    commands = {
        "kvkeep status": [*program, folder.root],
        "kvkeep status, of an empty folder": [*program, empty],
        "ls -f, of the records": ["ls", "-f", folder.records],
    }
    for name, command in commands.items():
        times = [timed(subprocess.check_output, command)[0] for _ in range(7)]
        print(f"{name}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--status", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=Path(__file__).parent) as scratch:
        folder = Folder(arguments.folder or Path(scratch, "kv"))
        fill(folder)
        if not arguments.status:
            rebuild(folder)
        status(folder, Path(scratch, "empty"))


if __name__ == "__main__":
    main()
