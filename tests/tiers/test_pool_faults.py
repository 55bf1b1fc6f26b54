"""A pool that is down, slow, frozen, full or damaged costs one deadline at most, and then nothing."""

import contextlib
import os
import signal
import time

import pytest

from kvkeep import Store
from kvkeep.tiers.base import StrayTransferError
from kvkeep.tiers.remote.tier import PoolTier
from tests.support.engine import HYBRID, LARGE, Engine, sequence
from tests.support.faults import eventually
from tests.support.relay import Relay
from tests.support.servers import Mooncake, Valkey, ValkeyCluster, loopback_only

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_pauses")]

TOKENS = sequence(65)
TIMEOUT = 1.0
SLACK = 1.0
"""For a busy test machine. Without deadlines, the waits that these tests bound would be endless."""


def open_store(pool, **settings):
    return Store(**{"ram": 0, "disk": "off", "pool": pool, "chunk_tokens": 16, "timeout": TIMEOUT, **settings})


@pytest.fixture
def engine():
    return Engine(LARGE)


@pytest.fixture(params=["valkey", "mooncake"])
def server(request):
    return request.getfixturevalue(request.param)


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def timed_fetch(engine, store, tokens=TOKENS):
    start = time.monotonic()
    return engine.fetch(store, tokens), time.monotonic() - start


def hits_return(engine, store, tokens=TOKENS, seconds=10):
    def hit():
        engine.save(store, tokens)
        return engine.fetch(store, tokens) == len(tokens) - 1

    eventually(hit, seconds)


def costs_nothing(engine, store):
    """Following requests miss, with no deadline missed."""
    before = store.stats().faults
    assert store.lookup(keys := engine.keys(TOKENS)) == 0
    faults = store.stats().faults - before
    del faults["io_error"]  # An earlier save may fail meanwhile. The lookup's own error would be its `miss`.
    assert (faults, keys.miss) == ({"rested": 1}, "rested")


def test_a_pool_that_is_down_at_the_start_is_named_once_and_used_when_it_comes(server, engine, caplog):
    server.kill()
    with open_store(server.url) as store:
        engine.save(store, TOKENS)
        costs_nothing(engine, store)
        assert store.stats().dropped_saves == {"rested": 1}
        (message,) = caplog.messages
        assert f"cannot reach 127.0.0.1:{server.port} (Connection refused)" in message
        server.start()
        hits_return(engine, store)


def test_a_pool_that_is_frozen_at_the_start_holds_up_neither_the_start_nor_other_threads(server, engine):
    server.freeze()
    start = time.monotonic()
    with open_store(server.url) as store:
        assert time.monotonic() - start < 2 + 3 * SLACK
        assert engine.fetch(store, TOKENS) == 0
        server.thaw()
        hits_return(engine, store)


def test_hits_return_after_a_restart_under_traffic(server, engine):
    with open_store(server.url) as store:
        hits_return(engine, store)
        saves = [engine.start_save(store, sequence(65, seed)) for seed in range(1, 8)]
        server.kill()
        hit, seconds = timed_fetch(engine, store)
        assert (hit, seconds < TIMEOUT + SLACK) == (0, True)
        server.start()
        hits_return(engine, store)
        eventually(lambda: store.stats().leases == 0)
        assert all(save.releases == [True] for save in saves)


def test_a_frozen_pool_costs_one_deadline_and_leaves_the_disk_alone(server, engine, disk):
    with open_store(server.url) as writer:
        hits_return(engine, writer)
    with open_store(server.url, disk=disk) as store:
        server.freeze()
        hit, seconds = timed_fetch(engine, store)
        assert (hit, seconds < TIMEOUT + SLACK) == (0, True)
        local = [sequence(65, seed) for seed in (1, 2, 3)]
        for tokens in local:
            engine.start_save(store, tokens)
        for tokens in local:
            eventually(lambda tokens=tokens: engine.fetch(store, tokens) == 64)
        for _ in range(30):  # Samples across the ends of the tier's rests, and the monitor's first failed check.
            costs_nothing(engine, store)
            time.sleep(0.1)
        server.thaw()
        eventually(lambda: engine.fetch(store, TOKENS) == 64, 10)


def test_a_frozen_lender_costs_a_load_one_deadline(mooncake, engine):
    with open_store(mooncake.url) as store:
        hits_return(engine, store)
        freeze(mooncake.lenders[0])
        hit, seconds = timed_fetch(engine, store)
        assert (hit, seconds < 2 * TIMEOUT + SLACK) == (0, True)
        mooncake.lenders[0].send_signal(signal.SIGCONT)
        hits_return(engine, store)


def test_hits_return_from_the_other_lenders_while_one_stays_frozen(mooncake, engine):
    with open_store(mooncake.url) as store:
        hits_return(engine, store)
        mooncake.add_lender()
        freeze(mooncake.lenders[0])
        engine.start_save(store, sequence(65, 1))
        assert engine.fetch(store, TOKENS) == 0
        hits_return(engine, store, seconds=10 + 25)  # The master takes 10 s to give it up, and the client 60.
        mooncake.lenders[0].kill()


def test_hits_return_soon_after_all_connections_have_gone_silent(valkey, engine):
    tokens = sequence(513)
    with Relay(valkey.port) as relay, open_store(relay.url, timeout=3) as store:
        hits_return(engine, store, tokens)
        relay.silence()
        assert engine.fetch(store, tokens) == 0
        hits_return(engine, store, tokens)


@pytest.mark.parametrize("delay", [0.45, 0.12], ids=["lookup", "load"])
def test_a_slow_pool_is_rested_though_each_reply_comes_in_time(valkey, engine, delay):
    tokens = sequence(257)
    with Relay(valkey.port) as relay, open_store(relay.url) as store:
        hits_return(engine, store, tokens)
        relay.delay = delay
        assert engine.fetch(store, tokens) == 0
        assert store.stats().faults["timeout"] == 1
        costs_nothing(engine, store)
        relay.delay = 0
        eventually(lambda: engine.fetch(store, tokens) == 256, 10)


def test_a_full_pool_that_evicts_nothing_still_serves_and_saving_resumes(engine, caplog):
    with Valkey(maxmemory="8mb", maxmemory_policy="noeviction") as server, open_store(server.url) as store:
        assert "has maxmemory-policy noeviction" in caplog.text
        hits_return(engine, store)
        for seed in range(1, 16):
            engine.save(store, sequence(65, seed))
        assert engine.fetch(store, TOKENS) == 64
        assert store.stats().dropped_saves["rested"]
        assert caplog.text.count("the pool is full and evicts nothing") == 1
        server.ask("CONFIG", "SET", "maxmemory", "1gb")
        hits_return(engine, store, sequence(65, 99))


@pytest.mark.parametrize("kind", ["valkey", "mooncake"])
def test_the_servers_own_eviction_bounds_the_pool(engine, kind):
    with contextlib.ExitStack() as stack:
        if kind == "mooncake":
            stack.enter_context(loopback_only())
        server = Valkey(maxmemory="16mb") if kind == "valkey" else Mooncake(16 << 20, lease="200ms")
        store = stack.enter_context(open_store(stack.enter_context(server).url))
        prompts = [sequence(65, seed) for seed in range(40)]
        for tokens in prompts:
            engine.save(store, tokens)
        assert 0 < sum(engine.fetch(store, tokens) for tokens in prompts) <= 16 * 64
        hits_return(engine, store, sequence(65, 99))


def test_a_mooncake_pool_with_no_memory_says_so(engine, caplog):
    with loopback_only(), Mooncake(size=0) as server:
        with open_store(server.url) as store:
            engine.save(store, TOKENS)
        assert "no client lends it memory" in caplog.text
        with open_store(f"{server.url}?segment_size=32MiB") as store:
            hits_return(engine, store)


def test_an_eviction_between_lookup_and_load_is_a_recompute(valkey, engine):
    with open_store(valkey.url) as store:
        engine.save(store, TOKENS)
        assert store.lookup(engine.keys(TOKENS)) == 64
        valkey.ask("DEL", valkey.ask("KEYS", "*:r:*")[0])
        load = engine.load(store, TOKENS, 64)
        assert (load.complete, load.present[0].sum(), store.stats().faults) == (False, 12, {"missing": 1})
        assert engine.fetch(store, TOKENS) < 64
        engine.save(store, TOKENS)
        assert engine.fetch(store, TOKENS) == 64


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*:r:*", [("SETRANGE", 5000, "damage")]),
        ("*:r:*", [("DEL",), ("RPUSH", "a list")]),
        ("*:p:*", [("SETRANGE", 20, "\x7f")]),
        ("*:p:*", [("SET", "")]),
        ("*", [("DEL",), ("RPUSH", "a list")]),
    ],
)
def test_damaged_values_are_misses_that_the_next_saves_repair(valkey, engine, caplog, pattern, damage):
    with open_store(valkey.url) as store:
        engine.save(store, TOKENS)
        for name in valkey.ask("KEYS", pattern):
            for verb, *rest in damage:
                valkey.ask(verb, name, *rest)
        assert engine.fetch(store, TOKENS) == 0
        eventually(lambda: engine.fetch(store, TOKENS) == 64 or engine.save(store, TOKENS), 10)
        assert len(caplog.messages) <= 1


def test_a_buffer_that_a_failed_transfer_may_still_write_to_is_never_used_again(valkey, engine, monkeypatch):
    strays, read = [], PoolTier.read

    def stray_once(self, ref, buffer):
        if not strays:
            strays.append(buffer)
            raise StrayTransferError("given up")
        result = read(self, ref, buffer)
        strays[0][:] = 0  # It lands after the checksum has been verified.
        return result

    with open_store(valkey.url) as store:
        engine.save(store, TOKENS[:17])
        monkeypatch.setattr(PoolTier, "read", stray_once)
        assert [engine.fetch(store, TOKENS[:17]) for _ in range(2)] == [0, 16]


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_cluster_that_loses_a_node_under_traffic_serves_from_the_others(fault):
    engine, prompts = Engine(HYBRID), [sequence(9, seed) for seed in range(200)]
    with ValkeyCluster(cluster_require_full_coverage="no") as cluster, open_store(cluster.url) as store:
        for tokens in prompts:
            engine.start_save(store, tokens)
            store.flush()
        assert all(node.ask("DBSIZE") for node in cluster.nodes)
        assert all(engine.fetch(store, tokens) == 8 for tokens in prompts)
        saves = [engine.start_save(store, sequence(65, seed)) for seed in range(1000, 1005)]
        getattr(cluster.nodes[0], fault)()  # The one that the URL names.
        assert max(timed_fetch(engine, store, tokens)[1] for tokens in prompts) < TIMEOUT + SLACK
        single = Engine(LARGE)
        survivors = [sequence(5, seed) for seed in range(30)]

        def some_hit():
            for tokens in survivors:
                single.save(store, tokens)
            return any(single.fetch(store, tokens) == 4 for tokens in survivors)

        eventually(some_hit, 15)
        eventually(lambda: not store.lookup(keys := single.keys(sequence(65, 999))) and keys.miss == "rested")
        assert store.stats().faults["timeout"] <= 1
        getattr(cluster.nodes[0], "start" if fault == "kill" else "thaw")()
        eventually(lambda: all(b"cluster_state:ok" in node.ask("CLUSTER", "INFO") for node in cluster.nodes))
        hits_return(engine, store, sequence(129))
        assert all(save.releases == [True] for save in saves)


def test_hits_follow_a_clusters_failover(engine):
    with ValkeyCluster(replica=True) as cluster, open_store(cluster.url) as store:
        tokens, (primary, *_, replica) = sequence(513), cluster.nodes
        hits_return(engine, store, tokens)
        eventually(lambda: replica.ask("DBSIZE") == primary.ask("DBSIZE") > 0)
        primary.kill()
        assert engine.fetch(store, tokens) < 512
        eventually(lambda: replica.ask("ROLE")[0] == b"master")
        eventually(lambda: engine.fetch(store, tokens) == 512, 10)
