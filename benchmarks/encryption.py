"""What a key costs: each tier's writes and reads with one, beside the slower of the plain tier and the bare cipher."""

import contextlib
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from common import scratch_folder, spread
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

sys.path.insert(0, str(Path(__file__).parents[1]))

from kvkeep import Lease
from kvkeep.bench.geometries import GEOMETRIES
from kvkeep.bench.hop import rate
from kvkeep.bench.workload import Workload, finish_saves, random_bytes
from kvkeep.tiers.sealed.key import write_key
from tests.support.servers import Valkey

SIZE, RECORD, ROUNDS = 256 << 20, 8 << 20, 7
DISK_SIZES = SIZE, 1 << 30


class BareCipher:
    """AES-256-GCM from one buffer to another, a record at a time, on all cores. Calls return their GB/s."""

    def __init__(self, threads):
        self._threads, self._aes, self._nonce = threads, AESGCM(os.urandom(32)), bytes(12)
        self._records = [
            (random_bytes(RECORD), random_bytes(RECORD + 16)[: RECORD + 16]) for _ in range(SIZE // RECORD)
        ]

    def write(self):
        return self._rate(lambda plain, sealed: self._aes.encrypt_into(self._nonce, plain.data, None, sealed.data))

    def read(self):
        return self._rate(lambda plain, sealed: self._aes.decrypt_into(self._nonce, sealed.data, None, plain.data))

    def _rate(self, work):
        return rate(SIZE, lambda: list(self._threads.map(work, *zip(*self._records, strict=True))))


def one_pass(work, empty, writer, reader):
    """The GB/s from the RAM tier to the tier, and from there into host memory, verified."""
    empty()
    keys, released = work.new_keys(), []
    work.start_save(writer, keys, Lease(lambda: released.append(time.perf_counter())))
    finish_saves(writer)
    written = work.size / (time.perf_counter() - released[0]) / 1e9
    read = rate(work.size, partial(work.load, reader, keys, to_device=False))
    with work.verifying():
        work.load(reader, keys)
    return written, read


def compare(label, size, cipher, key_file, settings, empty=lambda: None):
    """Plain and sealed passes take turns in one tier. The first round only warms it up."""
    work = Workload(GEOMETRIES["llama-3.1-8b"], size, torch.device("cpu"), "auto")
    with contextlib.ExitStack() as stack:
        stores = [
            [stack.enter_context(work.open_store(sequences=ram, key_file=key, **settings)) for ram in (1, 0)]
            for key in ("off", key_file)
        ]
        rounds = [
            (*(one_pass(work, empty, *pair) for pair in stores), (cipher.write(), cipher.read()))
            for _ in range(ROUNDS + 1)
        ]
    for at, direction in enumerate(("write", "read")):
        plain, sealed, bare = ([rates[kind][at] for rates in rounds[1:]] for kind in range(3))
        share = statistics.median(sealed) / min(map(statistics.median, (plain, bare)))
        figures = f"{spread(sealed, 2)} GB/s beside {spread(plain, 2)} plain and {spread(bare, 2)} for the cipher"
        print(f"{label}, {direction}: {figures}: {share:.0%}", flush=True)


def main(kinds):
    with scratch_folder() as folder, ThreadPoolExecutor(os.cpu_count()) as threads:
        write_key(key_file := Path(folder, "key"))
        measure = partial(compare, cipher=BareCipher(threads), key_file=key_file)
        if "disk" in kinds:
            for size in DISK_SIZES:
                settings = {"disk": Path(folder, f"disk-{size}"), "disk_size": size * 5 // 2, "policy": "lru"}
                measure(f"Disk, {size >> 20} MiB", size, settings=settings)
        if "valkey" in kinds:
            with Valkey() as server:
                measure("Valkey", SIZE, settings={"pool": server.url}, empty=partial(server.ask, "FLUSHALL", "SYNC"))


if __name__ == "__main__":
    main(sys.argv[1:] or ["disk", "valkey"])
