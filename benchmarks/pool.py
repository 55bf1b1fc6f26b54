"""Valkey and Mooncake on loopback: reads, writes and a long lookup, each beside a bare client in the same run."""

import contextlib
import functools
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import redis
import torch
from common import spread

sys.path.insert(0, str(Path(__file__).parents[1]))

from kvkeep import Full, Group, Keys, Layout, Lease, Span, Store, TorchDevice
from kvkeep.bench.geometries import GEOMETRIES
from kvkeep.bench.pool import LARGEST_SIZE, pool_hops
from kvkeep.bench.workload import Workload
from kvkeep.settings import load_settings
from tests.support.servers import Mooncake, Valkey, ValkeyCluster, loopback_only

TOKENS, PAGE_TOKENS, CHUNK_TOKENS = 128_000, 16, 64


def transfers(label, url):
    for name in ("llama-3.1-8b", "smollm2-135m"):
        work = Workload(GEOMETRIES[name], LARGEST_SIZE, torch.device("cpu"), "auto")
        for hop in pool_hops(work, load_settings(pool=url).pool, {}):
            ours, bare = spread(hop.rates, 2), spread(hop.limits, 2)
            print(f"{label}, {name}, {hop.name}: {ours} GB/s beside {bare} ({hop.limit}): {hop.share:.0%}", flush=True)


def bare_valkey(client, pointers, records):
    if isinstance(client, redis.RedisCluster):
        first = client.pipeline()
        for name in pointers:
            first.get(name)
    else:
        first = client.pipeline(transaction=False)
        for at in range(0, len(pointers), 1024):
            first.mget(pointers[at : at + 1024])
    first.execute()
    second = client.pipeline(transaction=False)
    for name in records:
        second.exists(name)
    assert all(second.execute())


@functools.cache
def pointer_slots(client):
    memory = np.zeros((2048, 64), np.uint8)
    assert client.register_buffer(memory.ctypes.data, memory.nbytes) == 0
    return memory, [slot.ctypes.data for slot in memory]


def bare_mooncake(client, pointers, records):
    _, slots = pointer_slots(client)
    for at in range(0, len(pointers), len(slots)):
        batch = pointers[at : at + len(slots)]
        assert min(client.batch_get_into(batch, slots[: len(batch)], [64] * len(batch))) > 0
    assert all(code == 1 for code in client.batch_is_exist(records))


def spy(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def lookup(label, url, client, bare):
    """Pages are tiny, since their size is no part of a lookup. The keys are hashed before the clock starts."""
    layout, pages = Layout([Group(Full(), PAGE_TOKENS, [64])]), TOKENS // PAGE_TOKENS
    device, keys = TorchDevice(layout, {0: [torch.zeros(pages, 16)]}), Keys(layout, "lookup", np.arange(TOKENS + 1))
    with Store(ram=0, disk="off", pool=url, chunk_tokens=CHUNK_TOKENS, timeout=60) as store:
        store.save(keys, [Span(0, 0, range(pages))], fence=device.fence(), lease=Lease())
        store.flush()
        backend = store._worker.resources.tiers[0].tier.backend
        with spy(backend, "get_pointers") as pointers, spy(backend, "has") as records:
            store.lookup(keys)  # This shows which names the bare client is to ask for.
        ours, theirs = [], []
        for _ in range(15):
            start = time.perf_counter()
            assert store.lookup(keys) == TOKENS
            ours.append((middle := time.perf_counter()) - start)
            bare(client, *pointers.call_args.args, *records.call_args.args)
            theirs.append(time.perf_counter() - middle)
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    ours, theirs = (spread([seconds * 1000 for seconds in times], 0) for times in (ours, theirs))
    print(f"{label}, lookup of {TOKENS:,} tokens: {ours} ms beside {theirs}: {ratio:.2f} times", flush=True)


def main(kinds):
    if "valkey" in kinds:
        with Valkey() as server, redis.Redis("127.0.0.1", server.port) as client:
            transfers("Valkey", server.url)
            lookup("Valkey", server.url, client, bare_valkey)
    if "cluster" in kinds:
        with ValkeyCluster() as cluster, redis.RedisCluster("127.0.0.1", cluster.nodes[0].port) as client:
            lookup("Valkey cluster", cluster.url, client, bare_valkey)
    if "mooncake" in kinds:
        with loopback_only(), Mooncake(1 << 30) as server, contextlib.closing(server.client()) as client:
            transfers("Mooncake", server.url)
            lookup("Mooncake", server.url, client, bare_mooncake)


if __name__ == "__main__":
    main(sys.argv[1:] or ["valkey", "cluster", "mooncake"])
