import time

import pytest

from kvkeep import Full, Group, Layout, State
from kvkeep.tiers.disk.tier import DiskTier
from tests.support.engine import FULL, HYBRID, sequence
from tests.support.faults import Stall, eventually, records
from tests.support.paged import COMPRESSED, ONE_TOKEN_WINDOW, RECURRENT, WINDOWED, CheckingEngine

TOKENS = sequence(41)


def evict_all(engine):
    for seed in range(100, 100 + engine.cache.allocator.geometry.slabs):
        engine.serve(sequence(24, seed), priority=100)


@pytest.mark.parametrize("layout", [FULL, WINDOWED, COMPRESSED, ONE_TOKEN_WINDOW])
def test_on_the_device_a_hit_ends_at_the_first_token_that_differs(layout):
    with CheckingEngine(layout, 200) as engine:
        engine.serve(TOKENS)
        for shared in (1, 3, 4, 5, 16, 18, 31, 33, 40, 41):
            prompt = TOKENS[:shared] + sequence(6, shared)
            assert engine.cache.probe(prompt) == engine.serve(prompt) == shared
        assert engine.serve(TOKENS) == 40
        assert engine.serve(TOKENS[:32]) == 31


@pytest.mark.parametrize(("layout", "options"), [(FULL, {"partial_pages": False}), (HYBRID, {}), (RECURRENT, {})])
def test_hits_are_whole_pages_by_setting_or_with_a_recurrent_state(layout, options):
    with CheckingEngine(layout, **options) as engine:
        engine.serve(TOKENS[:19])
        assert engine.serve(TOKENS) == 16


@pytest.mark.parametrize("other", [{"salt": "b"}, {"adapter": "lora"}, {"media": {1: b"dog"}}])
@pytest.mark.parametrize("first", [{}, {"media": {1: b"cat"}}])
def test_equal_tokens_under_other_keys_share_not_even_part_of_a_page(first, other):
    with CheckingEngine(FULL) as engine:
        with engine.cache.open(engine.cache.prompt(TOKENS, **first)) as ours:
            engine.run(ours, TOKENS)
        assert engine.cache.probe(engine.cache.prompt(TOKENS, **first)) == 40
        assert engine.cache.probe(engine.cache.prompt(TOKENS, **other)) == 0


def test_sequences_that_start_from_one_prompt_go_their_own_ways():
    with CheckingEngine(FULL) as engine:
        prompt = engine.cache.prompt(TOKENS[:6])
        for seed in (1, 2):
            with engine.cache.open(prompt) as ours:
                engine.run(ours, TOKENS[:6] + sequence(10, seed))
        assert [engine.serve(TOKENS[:6] + sequence(11, seed)) for seed in (1, 2)] == [16, 16]


@pytest.mark.parametrize("layout", [FULL, COMPRESSED, HYBRID])
@pytest.mark.parametrize("save", ["eager", "on_eviction"])
def test_an_evicted_prefix_returns_from_ram(layout, save):
    with CheckingEngine(layout, 20, ram="4MiB", save=save) as engine:
        engine.serve(TOKENS[:35])
        assert engine.cache.store.flush()
        assert bool(engine.cache.store.stats().saved_bytes) == (save == "eager")
        evict_all(engine)
        assert engine.serve(TOKENS) == 32
        assert engine.cache.store.stats().loaded_bytes["ram"] > 0


@pytest.mark.parametrize("save", ["eager", "on_eviction"])
def test_a_new_cache_finds_it_on_disk(save, disk):
    for hit in (0, 40):
        with CheckingEngine(HYBRID, disk=disk, save=save) as engine:
            assert engine.serve(TOKENS) == hit


def test_an_eager_cache_saves_each_chunk_as_it_fills():
    with CheckingEngine(FULL, ram="1MiB", chunk_tokens=16) as engine, engine.cache.open() as ours:
        for stop, pages in ((15, 0), (17, 4), (31, 4), (33, 8)):
            engine.run(ours, TOKENS, stop)
            assert engine.cache.store.flush()
            assert engine.cache.store.stats().saved_bytes["ram"] == pages * FULL.groups[0].page_bytes


def test_one_hit_may_take_one_group_from_the_device_and_another_from_a_tier():
    layout = Layout((Group(Full(), 4, (64,)), Group(State(), 4, (64,))))
    with CheckingEngine(layout, 8, ram="1MiB", save="on_eviction") as engine, engine.cache.open() as first:
        engine.run(first, TOKENS, 8)
        first.resize(28)  # This evicts the snapshot, which is all that the store gets.
        first.resize(8)
        assert engine.serve(TOKENS[:9]) == 8
        assert engine.cache.store.stats().loaded_bytes == {"ram": 64}


def test_only_the_missing_pages_are_loaded():
    with CheckingEngine(FULL, 12, ram="1MiB") as engine:
        engine.serve(TOKENS[:40])
        engine.serve(sequence(20, 1))
        assert engine.serve(TOKENS) == 40
        assert engine.cache.store.stats().loaded_bytes["ram"] == 3 * FULL.groups[0].page_bytes


def test_low_priorities_go_first_then_the_least_recently_used_and_tails_before_prefixes():
    prompts = [sequence(17, seed) for seed in range(3)]
    with CheckingEngine(FULL, 12) as engine:
        for prompt, priority in zip(prompts, (90, 50, 10), strict=True):
            engine.serve(prompt[:16], priority=priority)
        engine.cache.probe(prompts[1])
        engine.serve(sequence(24, 9))
        assert [engine.cache.probe(prompt) for prompt in prompts] == [16, 8, 0]
        with pytest.raises(ValueError, match="priority"):
            engine.cache.open(priority=101)


def test_a_probe_loads_nothing_and_a_prefetch_loads_ahead():
    with CheckingEngine(FULL, 12, ram="1MiB") as engine:
        engine.serve(TOKENS)
        evict_all(engine)
        stats, order = engine.cache.store.stats, [list(queue) for queue in engine.cache.allocator.queues.values()]
        assert engine.cache.probe(TOKENS) == 40
        assert (stats().loaded_bytes, [list(queue) for queue in engine.cache.allocator.queues.values()]) == ({}, order)
        engine.cache.prefetch(TOKENS, priority=100)
        engine.cache.check()
        eventually(lambda: stats().loaded_bytes)
        assert engine.serve(TOKENS) == 40
        assert stats().loaded_bytes["ram"] == 10 * FULL.groups[0].page_bytes


def test_a_record_that_is_cut_short_leaves_the_hit_before_it(disk):
    layout = Layout((Group(Full(), 4, (1024,)),))
    with CheckingEngine(layout, disk=disk, chunk_tokens=32) as engine:
        engine.serve(TOKENS)
    min(records(disk), key=lambda path: path.stat().st_size).write_bytes(b"")
    with CheckingEngine(layout, disk=disk, chunk_tokens=32) as engine:
        assert engine.serve(TOKENS) == 32


@pytest.mark.usefixtures("short_pauses")
@pytest.mark.parametrize("method", ["write", "read"])
def test_a_stalled_disk_costs_a_bounded_wait_and_no_wrong_byte(method, disk, monkeypatch):
    with CheckingEngine(FULL, disk=disk) as engine:
        engine.serve(TOKENS)
    with CheckingEngine(FULL, 12, disk=disk, timeout=1) as engine, Stall(monkeypatch, DiskTier, method) as stall:
        start = time.monotonic()
        hits = [engine.serve(sequence(41, seed)) for seed in (0, 1, 2)]
        assert time.monotonic() - start < 30
        assert (stall.reached.wait(30), hits) == (True, [40 * (method == "write"), 0, 0])


def test_a_hung_copy_is_an_error_and_its_pages_are_not_reused(monkeypatch):
    with CheckingEngine(FULL, 4, ram="1MiB", timeout=0.02) as engine, engine.cache.open() as ours:
        with Stall(monkeypatch, engine.arena, "to_host") as stall:
            engine.serve(TOKENS[:16])
            assert stall.reached.wait(30)
            with pytest.raises(TimeoutError, match="hung"):
                ours.resize(4)
            engine.cache.check()
        eventually(lambda: not engine.cache.store.stats().jobs)
        engine.run(ours, TOKENS, 16)
