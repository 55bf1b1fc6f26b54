"""The dashboard and the alert rules, against a real Prometheus that scrapes real stores."""

import contextlib
import errno
import itertools

import pytest
import yaml
from prometheus_client import CollectorRegistry, generate_latest

from kvkeep import Metrics, Store
from kvkeep.tiers.disk import tier
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import Stall, flip, records
from tests.support.prometheus import ALERTS, Prometheus, promtool

TOKENS = sequence(33)


def open_store(**settings):
    return Store(**{"ram": 0, "disk": "off", "chunk_tokens": 16, "timeout": 30, "policy": "lru", **settings})


@pytest.mark.slow
def test_a_sound_store_raises_no_alert_and_each_fault_raises_its_own(monkeypatch, tmp_path, valkey):
    engine, registry, seeds = Engine(FULL, pages=4096), CollectorRegistry(), itertools.count(1)
    stores = {
        "pooled": open_store(ram="1MiB", pool=valkey.url),
        "slow": open_store(disk=tmp_path / "slow"),
        "damaged": open_store(disk=tmp_path / "damaged"),
        "full": open_store(disk=tmp_path / "full"),
        "small": open_store(ram="8KiB"),
        "cold": open_store(ram="1MiB"),
    }
    registry.register(Metrics(**stores))

    def work():
        for store in stores.values():
            if store is not stores["cold"]:
                engine.save(store, TOKENS)
                assert engine.fetch(store, TOKENS) == 32

    def suffer():
        for _ in range(20):
            engine.fetch(stores["pooled"], tokens := sequence(33, next(seeds)))
            engine.fetch(stores["cold"], tokens)
            engine.save(stores["small"], tokens)
            engine.fetch(stores["small"], TOKENS)
        for _ in range(5):
            engine.save(stores["pooled"], sequence(33, next(seeds)))
        with monkeypatch.context() as patch:
            patch.setattr(tier, "write_all", write_to_a_full_disk)
            engine.save(stores["full"], tokens)
        with monkeypatch.context() as patch, Stall(patch, tier, "read_into"):
            load = engine.start_load(stores["slow"], TOKENS, 32).ticket
            load.started -= 3
        assert stores["slow"].wait(load)

    def write_to_a_full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with contextlib.ExitStack() as cleanup, Prometheus(registry) as prometheus:
        for store in stores.values():
            cleanup.enter_context(store)
        prometheus.wait_for_alerts(set(), meanwhile=work)
        valkey.kill()
        flip(records(tmp_path / "damaged")[0], -1)
        engine.fetch(stores["damaged"], TOKENS)
        (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
        prometheus.wait_for_alerts({rule["alert"] for rule in group["rules"]}, meanwhile=suffer)
        assert {(alert["alertname"], alert["store"]) for alert in prometheus.query("ALERTS")} >= {
            ("KvkeepTierDown", "pooled"),
            ("KvkeepFaultsCostHits", "pooled"),
            ("KvkeepDroppingSaves", "pooled"),
            ("KvkeepTierDegraded", "full"),
            ("KvkeepSlowLoads", "slow"),
            ("KvkeepDamagedRecords", "damaged"),
            ("KvkeepTooSmall", "small"),
            ("KvkeepNoHits", "cold"),
        }
        assert prometheus.empty_panels() == []
        promtool("check", "metrics", text=generate_latest(registry).decode())
