"""Each tier's use, cap and state, and the bytes in flight."""

import errno

import pytest

from kvkeep import Store
from kvkeep.tiers import health
from kvkeep.tiers.disk import tier
from tests.support.engine import LARGE, Engine, sequence
from tests.support.faults import Stall, eventually, folder_bytes
from tests.support.servers import Valkey, ValkeyCluster

MIB = 1 << 20
TOKENS = sequence(65)
"""Their whole pages take 1 MiB."""


def open_store(**settings):
    return Store(**{"ram": 0, "disk": "off", "chunk_tokens": 16, "timeout": 30, **settings})


@pytest.mark.parametrize("is_elaborate", [False, True])
def test_use_and_cap_of_every_tier(tmp_path, ram_folder, valkey, is_elaborate):
    (tmp_path / "key").touch(0o600)
    (tmp_path / "key").write_text("0123456789abcdef" * 4)
    drives = [tmp_path / f"drive {number}" for number in range(1 + is_elaborate)]
    more = {"ram_folder": ram_folder, "key_file": tmp_path / "key"} if is_elaborate else {}
    settings = {"ram": "4MiB", "disk": drives, "disk_size": "8MiB", "pool": valkey.url, **more}
    with open_store(**settings) as store:
        before = store.stats()
        Engine(LARGE).save(store, TOKENS)
        stats = store.stats()
        eventually(lambda: store.stats().tier_used_bytes["pool"] > before.tier_used_bytes["pool"] + MIB)
    assert stats.tier_state == {"ram": 0, "disk": 0, "pool": 0}
    assert (
        stats.tier_cap_bytes
        == before.tier_cap_bytes
        == {"ram": 4 * MIB, "disk": len(drives) * 8 * MIB, "pool": 1 << 30}
    )
    assert (before.tier_used_bytes["ram"], stats.tier_used_bytes["ram"]) == (0, MIB)
    assert MIB < sum(map(folder_bytes, drives)) <= stats.tier_used_bytes["disk"] <= stats.tier_cap_bytes["disk"]
    assert stats.tier_used_bytes["disk"] - before.tier_used_bytes["disk"] == pytest.approx(MIB, rel=0.1)
    assert store.stats().tier_cap_bytes["ram"] == 4 * MIB
    with open_store(**settings) as restarted:
        assert restarted.stats().tier_used_bytes["disk"] == pytest.approx(stats.tier_used_bytes["disk"], rel=0.05)


def test_what_a_tier_does_not_know_is_left_out(tmp_path):
    with open_store(pool=tmp_path.as_uri()) as store:
        stats = store.stats()
    assert (stats.tier_state, stats.tier_used_bytes, stats.tier_cap_bytes) == ({"pool": 0}, {}, {})
    with Valkey(maxmemory=0) as valkey, open_store(pool=valkey.url) as store:
        assert (list(store.stats().tier_used_bytes), store.stats().tier_cap_bytes) == (["pool"], {})


def test_bytes_are_in_flight_until_their_job_ends_and_a_stalled_disk_does_not_hold_up_stats(monkeypatch, disk):
    engine, idle = Engine(LARGE), {"load": 0, "save": 0, "prefetch": 0}
    with open_store(disk=disk) as store:
        with Stall(monkeypatch, tier, "write_all") as stall:
            engine.start_save(store, TOKENS)
            assert stall.reached.wait(30)
            assert store.stats().inflight_bytes == {**idle, "save": MIB}
        assert store.flush()
        with Stall(monkeypatch, tier, "read_into"):
            request = engine.start_load(store, TOKENS, 32)
            assert store.stats().inflight_bytes == {**idle, "load": MIB // 2}
        assert store.wait(request.ticket)
        assert store.stats().inflight_bytes == idle


@pytest.mark.parametrize(("call", "number", "state"), [("write_all", errno.ENOSPC, 1), ("read_into", errno.ENXIO, 2)])
def test_a_disk_is_degraded_if_writes_fail_and_down_if_reads_do(monkeypatch, disk, call, number, state):
    def fail(*_):
        raise OSError(number, "no")

    def state_after_use(seed):
        engine.save(store, sequence(65, seed))
        engine.fetch(store, TOKENS)
        return store.stats().tier_state["disk"]

    engine = Engine(LARGE)
    monkeypatch.setattr(health, "_FIRST_REST", 0.01)
    with open_store(disk=disk) as store:
        assert state_after_use(0) == 0
        with monkeypatch.context() as patch:
            patch.setattr(tier, call, fail)
            assert [state_after_use(1) for _ in range(3)][-1] == state
        eventually(lambda: state_after_use(1) == 0)


@pytest.mark.slow
def test_a_pool_is_degraded_without_a_node_and_down_without_all_with_no_request_made():
    with ValkeyCluster() as cluster, open_store(pool=cluster.url) as store:

        def gauges():
            return store.stats().tier_state["pool"], store.stats().tier_cap_bytes.get("pool")

        assert gauges() == (0, 3 << 30)
        cluster.nodes[1].kill()
        eventually(lambda: gauges() == (1, 2 << 30))
        for node in cluster.nodes:
            node.kill()
        eventually(lambda: gauges() == (2, None))
