"""S3 and a shared folder: reads and writes beside their bare clients, and a hit with 30 ms added to each request."""

import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from common import scratch_folder, spread
from pool import transfers

sys.path.insert(0, str(Path(__file__).parents[1]))

from kvkeep.bench.geometries import GEOMETRIES
from kvkeep.bench.workload import Workload, finish_saves
from kvkeep.tiers.objects.storage import ROOT
from tests.support.seaweed import Seaweed, s3_url, use_dummy_account

SIZE, DELAY, ROUNDS = 256_000_000, 0.03, 7
PROXY = """
import sys
from tests.support.s3_proxy import Proxy
proxy = Proxy(int(sys.argv[1]), "")
proxy.delay = float(sys.argv[2])
print(proxy.port, flush=True)
sys.stdin.read()
"""


@contextmanager
def proxy(server, delay):
    """Its port. It has a process of its own, so that it does not compete for the GIL."""
    command, pipes = [sys.executable, "-c", PROXY, str(server.port), str(delay)], dict.fromkeys(["stdin", "stdout"], -1)
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as process:
        yield int(process.stdout.readline())


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def bare_read(threads, client, paths):
    return timed(lambda: list(threads.map(lambda path: len(client.get(path).bytes()), paths)))


def distant_hit(server, name):
    """The bytes' time is the bare client's for the same objects, through the same proxy with no delay."""
    work = Workload(GEOMETRIES[name], SIZE, torch.device("cpu"), "auto")
    keys = work.new_keys()
    with work.open_store(sequences=1, pool=s3_url(server.port, name)) as writer:
        writer.wait(work.start_save(writer, keys))
        finish_saves(writer)
    with (
        proxy(server, 0) as near,
        proxy(server, DELAY) as far,
        work.open_store(sequences=0, pool=s3_url(far, name)) as reader,
        ThreadPoolExecutor(4) as few,
        ThreadPoolExecutor(32) as many,
    ):
        client = server.client(f"{name}/{ROOT}", near)
        paths = [each["path"] for each in client.list().collect()]
        hits, bare = [], []
        for _ in range(ROUNDS + 1):
            bare.append([bare_read(threads, client, paths) for threads in (few, many)])
            hits.append(timed(partial(work.load, reader, keys, to_device=False)))
        with work.verifying():
            work.load(reader, keys)
    hits, bare = hits[1:], min(zip(*bare[1:], strict=True), key=statistics.median)
    ratio = statistics.median(hit / (1.3 * seconds + 4 * DELAY) for hit, seconds in zip(hits, bare, strict=True))
    hits, bare = (spread([seconds * 1000 for seconds in times], 0) for times in (hits, bare))
    print(f"S3 at 30 ms, {name}, {len(paths)} records: {hits} ms beside {bare}: {ratio:.0%} of the limit", flush=True)


def main(kinds):
    if "file" in kinds:
        with scratch_folder() as folder:
            transfers("Folder", Path(folder).resolve().as_uri())
    if {"s3", "distant"} & set(kinds):
        use_dummy_account(pytest.MonkeyPatch())
        with Seaweed() as server:
            if "s3" in kinds:
                transfers("S3", s3_url(server.port, "rates"))
            for name in ("llama-3.1-8b", "smollm2-135m") if "distant" in kinds else ():
                distant_hit(server, name)


if __name__ == "__main__":
    main(sys.argv[1:] or ["file", "s3", "distant"])
