"""Why a request missed, and the same counts in `stats()` and in Prometheus."""

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from kvkeep import Metrics, Store
from kvkeep.store.metrics import miss_reasons
from kvkeep.store.metrics.stats import Tally
from kvkeep.store.planning import save as save_plans
from kvkeep.tiers.disk import tier
from tests.support.engine import FULL, HYBRID, LARGE, Engine, sequence
from tests.support.faults import Stall, flip, records

TOKENS = sequence(65)


def open_store(**settings):
    return Store(**{"ram": 0, "disk": "off", "chunk_tokens": 16, "timeout": 30, "policy": "lru", **settings})


def ask(store, engine, tokens=TOKENS):
    keys = engine.keys(tokens)
    return store.lookup(keys), keys.miss


def test_new_text_and_evicted_text_are_told_apart():
    engine = Engine(LARGE)
    with open_store(ram="1MiB") as store:
        assert ask(store, engine) == (0, "new")
        engine.save(store, TOKENS)
        assert ask(store, engine) == (64, None)
        assert ask(store, engine, TOKENS[:40] + sequence(25, 1)) == (40, "new")
        engine.save(store, sequence(32, 2))
        assert ask(store, engine) == (32, "evicted")
        stats = store.stats()
    assert (stats.misses, stats.missed_tokens) == ({"new": 2, "evicted": 1}, {"new": 64 + 24, "evicted": 32})


def test_a_prefix_that_is_there_but_for_its_state_says_so():
    engine = Engine(HYBRID)
    with open_store(ram="1MiB") as store:
        engine.save(store, TOKENS)
        assert ask(store, engine, TOKENS[:41]) == (0, "no_resume_point")


def test_a_save_that_was_declined_dropped_or_is_late_is_named(disk, monkeypatch):
    engine = Engine(FULL)
    with open_store(disk=disk) as store:
        engine.save(store, TOKENS, hints={"save": False})
        assert ask(store, engine) == (0, "not_saved")
        monkeypatch.setattr(save_plans, "MAX_SAVES", 0)
        engine.save(store, sequence(65, 1))
        assert ask(store, engine, sequence(65, 1)) == (0, "save_dropped")
    monkeypatch.undo()
    with open_store(disk=disk, timeout=2) as store, Stall(monkeypatch, tier, "write_all"):
        engine.start_save(store, TOKENS)
        assert ask(store, engine) == (0, "still_saving")


def test_a_failed_load_names_its_fault_and_counts_the_tokens_before_it(disk):
    engine = Engine(FULL)
    with open_store(disk=disk) as store:
        engine.save(store, TOKENS[:48])
        earlier = set(records(disk))
        engine.save(store, TOKENS)
        flip((set(records(disk)) - earlier).pop(), -1)
        request = engine.start_load(store, TOKENS, 64)
        store.wait(request.ticket)
        stats = store.stats()
    assert (request.keys.miss, stats.missed_tokens, stats.hit_tokens) == ("damaged", {"damaged": 16}, {"disk": 48})


def test_the_history_of_saves_is_bounded(monkeypatch):
    monkeypatch.setattr(miss_reasons, "_REMEMBERED_CHUNKS", 8)
    engine = Engine(LARGE)
    with open_store(ram="1MiB") as store:
        for seed in range(6):
            engine.save(store, sequence(65, seed))
        assert [ask(store, engine, sequence(65, seed))[1] for seed in (0, 4)] == ["new", "evicted"]


@pytest.mark.parametrize("layout", [FULL, HYBRID])
def test_prometheus_shows_what_stats_does(disk, layout):
    engine, registry, name = Engine(layout), CollectorRegistry(), 'a "store"\n'
    with open_store(ram="1MiB", disk=disk) as near, open_store(disk=disk) as far:
        registry.register(Metrics(near=near, **{name: far}))
        engine.save(near, TOKENS)
        assert [engine.fetch(store, TOKENS) for store in (near, near, far)] == [64] * 3
        assert ask(far, engine, sequence(65, 1)) == (0, "new")
        families = text_string_to_metric_families(generate_latest(registry).decode())
        shown = {(s.name, *map(s.labels.get, sorted(s.labels))): s.value for f in families for s in f.samples}
        stats = near.stats()
    assert shown["kvkeep_hit_tokens_total", "near", "ram"] == stats.hit_tokens["ram"] == 128
    assert shown["kvkeep_hit_tokens_total", name, "disk"] == 64
    assert shown["kvkeep_misses_total", "new", name] == 1
    assert shown["kvkeep_ram_bytes", "near"] == stats.ram_bytes > 0
    assert shown["kvkeep_job_seconds_bucket", "load", "+Inf", "near"] == stats.job_seconds["load"].count == 2
    assert shown["kvkeep_job_seconds_sum", "load", "near"] == stats.job_seconds["load"].seconds > 0


def test_a_job_counts_once_however_many_ranks_it_has_and_its_bytes_are_summed():
    book, common = miss_reasons.Counters(), {("rested", "pool"): 1, ("saved_bytes", "ram"): 5}
    book.add([Tally({**common, ("dropped_saves", reason): 1}) for reason in ("fault", "rested")])
    assert (book.stats.dropped_saves, book.stats.rested, book.stats.saved_bytes) == (
        {"fault": 1},
        {"pool": 1},
        {"ram": 10},
    )
