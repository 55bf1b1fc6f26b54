"""Events for routers, the log line and the gauges."""

import itertools
from functools import partial

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging

from kvkeep.core.keys import split_keys
from kvkeep.integrations.vllm.connector import KVKeepConnector
from kvkeep.tiers.registry import TIERS
from tests.support.faults import eventually
from tests.support.prometheus import Prometheus
from tests.vllm_front.engines import prompt
from tests.vllm_front.rig import GROUPS, Rig


def publish(config):
    config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")


def routers_view(rig):
    """The blocks in RAM, by the events. None may be stored twice, or removed when it is not there."""
    blocks = set()
    for event in rig.events:
        if getattr(event, "medium", None) == "CPU":
            named = {(event.group_idx, block) for block in event.block_hashes}
            assert named <= blocks if isinstance(event, BlockRemoved) else named.isdisjoint(blocks)
            blocks ^= named
    return blocks


def described(rig, medium):
    return [
        (
            block,
            [event.parent_block_hash, *event.block_hashes][at],
            event.token_ids[at * 16 :][:16],
            event.extra_keys[at],
        )
        for event in rig.events
        if isinstance(event, BlockStored) and event.medium == medium
        for at, block in enumerate(event.block_hashes)
    ]


def test_stored_events_describe_blocks_as_vllms_own_do(config):
    with Rig(config, change=publish) as rig:
        rig.ask(prompt(100), new=50, cache_salt="tenant")
        assert len(described(rig, "CPU")) == 9
        assert described(rig, "CPU") == described(rig, "GPU")


@pytest.mark.parametrize("groups", GROUPS)
def test_events_follow_ram_through_branches_evictions_and_a_reset(config, groups):
    with Rig(config, groups, change=publish, ram="48KiB") as rig:
        for seed in range(8):
            rig.ask(prompt(90) + prompt(30, seed), new=30)
            ram = rig.scheduler.connector._scheduler._manager.ram
            in_ram = {(ram._group[at], key) for at in ram.entries() for key in split_keys(ram.keys(at))}
            assert len(routers_view(rig)) == len(in_ram) > 0
        assert rig.counts["evictions/ram"]
        rig.scheduler.reset_prefix_cache(reset_connector=True)
        rig.step()
        assert not routers_view(rig)


def test_the_log_line_sums_its_interval(config, disk):
    with Rig(config, disk=disk) as rig:
        logger, lines = KVConnectorLogging(rig.config.kv_transfer_config), []
        rig.on_stats = logger.observe
        for _ in range(3):
            rig.forget()
            rig.ask(prompt(100))
        logger.log(lambda text, *values: lines.append(text % values))
    for part in (
        "lookups=3",
        "hit_tokens_ram=192",
        "saved_bytes_disk=768",
        "loaded_bytes_ram=1536",
        "load_ms=",
        "leases=0",
        "tier_state_disk=0",
    ):
        assert f"kvkeep_{part}" in lines[0]


def test_gauges_sum_ram_over_the_ranks_and_show_a_pool_that_has_gone(config, disk, valkey):
    gauges, flying = {}, []

    def note(data):
        gauges.update(data["gauges"])
        flying.append(gauges["inflight_bytes/save"])

    with Rig(config, tp=2, ram="2MiB", disk=disk, disk_size="8MiB", pool=valkey.url) as rig:
        rig.on_stats = note
        rig.ask(prompt(100))
        assert (max(flying), flying[-1]) == (rig.counts["saved_bytes/ram"], 0)
        assert gauges["tier_used_bytes/ram"] == 2 * gauges["ram_bytes"] > 0
        assert gauges["tier_used_bytes/disk"] > rig.counts["saved_bytes/disk"]
        assert [gauges[f"tier_cap_bytes/{tier}"] for tier in TIERS] == [2 << 20, 8 << 20, 1 << 30]
        assert [gauges[f"tier_state/{tier}"] for tier in TIERS] == [0, 0, 0]
        valkey.kill()
        eventually(lambda: rig.ask(prompt(100)) and gauges["tier_state/pool"] == 2)


@pytest.mark.slow
@pytest.mark.vllm(until=33)
def test_the_dashboard_and_the_alerts_read_vllms_metrics(config, disk, valkey):
    registry, seeds = CollectorRegistry(), itertools.count()
    types = {kind: partial(kind, registry=registry) for kind in (Gauge, Counter, Histogram)}
    with Rig(config, ram="16KiB", disk=disk, pool=valkey.url) as rig, Prometheus(registry) as prometheus:
        exporter = KVKeepConnector.build_prom_metrics(rig.config, types, ["model_name", "engine"], {0: ["a/b", "0"]})
        rig.on_stats = exporter.observe

        def ask():
            for tokens in (prompt(100), prompt(100, next(seeds))):
                rig.forget()
                rig.ask(tokens)

        prometheus.wait_for_alerts(set(), meanwhile=ask)
        valkey.kill()
        prometheus.wait_for_alerts({"KvkeepTierDown", "KvkeepDroppingSaves", "KvkeepFaultsCostHits"}, meanwhile=ask)
        assert prometheus.empty_panels() == []
