"""Hits of waiting requests, brought into RAM before their turn."""

import random
import threading

import pytest

from kvkeep import Store
from kvkeep.store.planning import prefetch
from kvkeep.store.transfer.prefetch import PrefetchTask
from kvkeep.tiers.disk.tier import DiskTier
from tests.support.cluster import Cluster
from tests.support.engine import FULL, HYBRID, LARGE, Engine, sequence
from tests.support.faults import Stall, eventually, flip, records

CHUNK = 4096
"""What a chunk of `FULL` takes in RAM. It has `PAYLOAD` bytes."""
PAYLOAD = 4 * FULL.groups[0].page_bytes


def stored(folder, engine, *prompts, **options):
    """A folder for each rank, with these prompts."""
    disks = [folder / str(rank) for rank in range(len(engine.devices))]
    with Cluster(engine, ram=0, disks=disks, **options) as cluster:
        for tokens in prompts:
            cluster.save(tokens)
    return disks


def take_turn(cluster, keys, tokens, held=0):
    """Look up, load and check a request under the keys that it has waited with. Returns the length and the load."""
    length = cluster.lookup(tokens) if not held else len(tokens) - 1
    request = cluster.engine.prepare_load(tokens, length, held)
    request.ticket, job = cluster.manager.load(keys, request.spans)
    cluster.manager.prefetches.end(keys)
    cluster._dispatch(job, request.lease)
    cluster.send_prefetches()
    cluster.settle()
    assert request.ticket.complete
    assert not cluster.engine.wrong_pages(request)
    cluster.engine.release(request)
    return length, request.ticket


def prefetched(cluster, tokens, **options):
    keys = cluster.start_prefetch(tokens, **options)
    cluster.settle()
    return keys


@pytest.fixture
def reads(monkeypatch):
    """The names of the records that are read from a disk."""
    names, read = [], DiskTier.read
    monkeypatch.setattr(DiskTier, "read", lambda self, ref, buffer: names.append(ref.name) or read(self, ref, buffer))
    return names


@pytest.mark.parametrize(("theirs", "ours"), [(16, 16), (8, 32), (48, 16), (24, 16)])
@pytest.mark.parametrize("layout", [FULL, HYBRID])
def test_a_prefetched_hit_loads_from_ram_however_its_records_are_cut(tmp_path, reads, layout, theirs, ours):
    engine, tokens = Engine(layout, ranks=2), sequence(107)
    disks = stored(tmp_path, engine, tokens, chunk_tokens=theirs)
    with Cluster(engine, ram=1 << 20, disks=disks, chunk_tokens=ours) as cluster:
        keys = prefetched(cluster, tokens)
        before = cluster.manager.stats()
        assert (before.lookups, before.hit_tokens, before.loaded_bytes) == (0, {}, {})
        reads.clear()
        length, load = take_turn(cluster, keys, tokens)
        assert (length, load.ram_share, load.tiers, reads) == (104, 1, ("disk",), [])
        after = cluster.manager.stats()
        assert (after.lookups, after.hit_tokens, after.loaded_bytes) == (1, {"disk": 104}, before.prefetched_bytes)
        assert (after.leases, after.jobs, after.faults) == (0, 0, {})
        assert take_turn(cluster, engine.keys(tokens), tokens)[1].tiers == ("ram",)


def test_only_what_ram_and_the_device_lack_is_fetched_and_a_short_tail_is_replaced(tmp_path):
    engine, tokens = Engine(FULL), sequence(97)
    with Cluster(engine, ram=1 << 20, disks=stored(tmp_path, engine, tokens)) as cluster:
        cluster.save(tokens[:40])
        load = take_turn(cluster, prefetched(cluster, tokens), tokens)[1]
        stats = cluster.manager.stats()
        assert (stats.prefetched_bytes, stats.ram_bytes) == ({"disk": 4 * PAYLOAD}, 6 * CHUNK)
        assert (load.tiers, stats.hit_tokens) == (("ram", "disk"), {"ram": 32, "disk": 64})
        cluster.manager.clear_ram()
        assert take_turn(cluster, prefetched(cluster, tokens, held=68), tokens, held=68)[1].ram_share == 1
        assert cluster.manager.stats().prefetched_bytes == {"disk": 6 * PAYLOAD}


def test_a_chunk_that_one_rank_fails_to_read_is_a_hit_on_none(tmp_path):
    engine, tokens = Engine(FULL, ranks=2), sequence(65)
    disks = stored(tmp_path, engine, tokens[:48])
    before = set(records(disks[1]))
    stored(tmp_path, engine, tokens)
    flip(*set(records(disks[1])) - before, -4000)
    with Cluster(engine, ram=1 << 20, disks=disks) as cluster:
        keys = prefetched(cluster, tokens)
        assert take_turn(cluster, keys, tokens)[0] == 48
        stats = cluster.manager.stats()
        assert (stats.faults, stats.misses, stats.ram_bytes) == ({"damaged": 1}, {"damaged": 1}, 3 * CHUNK)


def test_nothing_is_visible_or_reused_until_the_slowest_rank_has_reported(tmp_path):
    engine, tokens = Engine(FULL, ranks=2), sequence(65)
    with Cluster(engine, ram=8 * CHUNK, disks=stored(tmp_path, engine, tokens)) as cluster:
        manager, keys = cluster.manager, cluster.start_prefetch(tokens)
        while not manager.prefetches.open:
            cluster.step()
        cluster.settle(ranks=[0])
        assert manager.prefetches.hit(keys) is None
        assert not any(held.entries for held in manager.ram.cover(keys, 0, range(16), 4))
        manager.clear_ram()
        assert manager.stats().ram_bytes == 4 * CHUNK
        cluster.send_prefetches()
        cluster.settle()
        stats = manager.stats()
        assert (stats.ram_bytes, stats.leases, stats.jobs, stats.faults) == (0, 0, 0, {"cancelled": 1})


def test_hits_are_held_in_their_order_within_half_of_ram_and_nothing_evicts_them(tmp_path):
    engine, prompts = Engine(FULL), [sequence(65, seed) for seed in range(5)]
    with Cluster(engine, ram=16 * CHUNK, disks=stored(tmp_path, engine, *prompts)) as cluster:
        cluster.save(prompts[0])
        waiting = [prefetched(cluster, tokens) for tokens in prompts]
        for turn, (keys, tokens) in enumerate(zip(waiting, prompts, strict=True)):
            assert cluster.manager.stats().leases == 4 * min(2, 5 - turn)
            for seed in range(4):
                cluster.save(sequence(65, 100 + 4 * turn + seed))
            assert take_turn(cluster, keys, tokens)[1].ram_share == 1
        stats = cluster.manager.stats()
        assert (stats.leases, stats.prefetched_bytes) == (0, {"disk": 16 * PAYLOAD})


def test_of_a_hit_larger_than_the_budget_the_start_is_fetched(tmp_path):
    engine, tokens = Engine(FULL), sequence(129)
    with Cluster(engine, ram=4 * CHUNK, disks=stored(tmp_path, engine, tokens)) as cluster:
        length, load = take_turn(cluster, prefetched(cluster, tokens), tokens)
        assert (length, load.ram_share, cluster.manager.stats().hit_tokens) == (128, 1 / 4, {"disk": 128})


def test_a_prefix_is_read_and_budgeted_once_even_if_the_first_to_want_it_leaves(tmp_path, reads):
    engine, tokens = Engine(FULL), sequence(65)
    with Cluster(engine, ram=8 * CHUNK, disks=stored(tmp_path, engine, tokens)) as cluster:
        planner, (first, *others) = cluster.manager.prefetches, [cluster.start_prefetch(tokens) for _ in range(3)]
        while planner.room < prefetch._MAX_LINE:
            cluster.step()
        planner.end(first)
        cluster.send_prefetches()
        cluster.settle()
        assert [take_turn(cluster, keys, tokens)[1].ram_share for keys in others] == [1, 1]
        assert (len(reads), cluster.manager.stats().leases) == (4, 0)


@pytest.mark.parametrize(("hints", "share"), [({}, 1), ({"keep_for": 600}, 0), ({"priority": 90}, 0)])
def test_it_finds_room_among_popular_chunks_but_not_among_those_that_hints_protect(tmp_path, hints, share):
    engine, tokens, popular = Engine(FULL), sequence(33), sequence(65, 1)
    with Cluster(engine, ram=4 * CHUNK, disks=stored(tmp_path, engine, tokens)) as cluster:
        for _ in range(5):
            request = engine.compute(popular, hints=hints)
            cluster._dispatch(cluster.manager.save(request.keys, request.spans)[1], request.lease)
            cluster.settle()
        assert take_turn(cluster, prefetched(cluster, tokens), tokens)[1].ram_share == share


def test_a_request_that_is_not_to_be_stored_leaves_nothing_in_ram(tmp_path):
    engine, tokens = Engine(FULL), sequence(65)
    with Cluster(engine, ram=1 << 20, disks=stored(tmp_path, engine, tokens)) as cluster:
        assert take_turn(cluster, prefetched(cluster, tokens, hints={"save": False}), tokens)[1].ram_share == 1
        assert cluster.manager.stats().ram_bytes == 0


def test_what_was_prefetched_goes_on_to_other_tiers_with_clean_padding(tmp_path):
    engine, tokens = Engine(FULL), sequence(33)
    with Cluster(engine, ram=4 * CHUNK, disks=stored(tmp_path, engine, tokens)) as cluster:
        memory = cluster.workers[0].resources.ram.view(0, 4 * CHUNK, None)
        memory[:] = 0xAB
        prefetched(cluster, tokens)
        assert not memory.reshape(4, CHUNK)[:2, PAYLOAD:].any()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_any_order_of_events_gives_right_bytes_and_leaves_no_lease(tmp_path, seed):
    chance, engine = random.Random(seed), Engine([FULL, HYBRID][seed % 2], pages=1024, ranks=2)
    prompts = [
        sequence(40, at % 2)[: chance.randrange(41)] + sequence(chance.randrange(9, 50), at + 2) for at in range(6)
    ]
    disks = stored(tmp_path, engine, *prompts, chunk_tokens=chance.choice([8, 16, 24]))
    with Cluster(engine, ram=chance.choice([8, 24, 64]) * CHUNK, disks=disks, seed=seed) as cluster:
        planner, waiting = cluster.manager.prefetches, []
        for _ in range(60):
            action, tokens = chance.random(), chance.choice(prompts)
            if action < 0.45 and planner.room:
                waiting.append((cluster.start_prefetch(tokens), tokens))
            elif action < 0.6:
                cluster.start_save(tokens[: chance.randrange(len(tokens))])
            elif action < 0.65:
                cluster.manager.clear_ram()
            elif action < 0.8 and waiting:
                planner.end(waiting.pop(chance.randrange(len(waiting)))[0])
            elif waiting:
                take_turn(cluster, *waiting.pop(0))
            cluster.send_prefetches()
            for _ in range(chance.randrange(20)):
                cluster.step()
        for keys, tokens in waiting:
            take_turn(cluster, keys, tokens)
        cluster.settle()
        stats = cluster.manager.stats()
        assert (stats.leases, stats.jobs, planner._used) == (0, 0, 0)
        assert stats.prefetched_bytes["disk"] > 0
        cluster.manager.clear_ram()
        assert cluster.manager.stats().ram_bytes == 0


def on_disk(disk, engine, *prompts):
    with Store(ram=0, disk=disk, chunk_tokens=16, timeout=30) as store:
        for tokens in prompts:
            engine.save(store, tokens)


@pytest.mark.parametrize("is_its_own", [True, False])
def test_a_turn_that_comes_in_mid_prefetch_waits_and_reads_nothing_twice(disk, monkeypatch, reads, is_its_own):
    engine, tokens, found = Engine(LARGE), sequence(65), []
    on_disk(disk, engine, tokens)
    with Store(ram="64MiB", disk=disk, chunk_tokens=16, timeout=30) as store:
        keys = engine.keys(tokens)
        with Stall(monkeypatch, DiskTier, "read") as stall:
            store.prefetcher.add(keys)
            assert stall.reached.wait(30)
            asker = keys if is_its_own else engine.keys(tokens)
            turn = threading.Thread(target=lambda: found.append(store.lookup(asker)))
            turn.start()
            eventually(lambda: store._waiters)
            assert not found
        turn.join()
        assert (found, engine.load(store, tokens, 64).ram_share, len(reads)) == ([64], 1, 4)


def test_a_turn_gives_up_on_a_frozen_prefetch_long_before_its_own_deadline(disk, monkeypatch):
    engine, tokens = Engine(FULL), sequence(65)
    on_disk(disk, engine, tokens)
    monkeypatch.setattr(prefetch, "_PATIENCE", 1000)
    with Store(ram="1MiB", disk=disk, chunk_tokens=16, timeout=30) as store:
        keys = engine.keys(tokens)
        with Stall(monkeypatch, DiskTier, "read") as stall:
            store.prefetcher.add(keys)
            assert stall.reached.wait(30)
            store._manager.timeout = 0.02
            store.lookup(keys)
            store.prefetcher.end(keys)
            stats = store.stats()
            assert (stats.faults["timeout"], stats.leases, stats.ram_bytes) == (1, 0, 0)


def test_other_requests_pass_a_long_prefetch(disk, monkeypatch):
    engine, long, short = Engine(FULL, pages=1024), sequence(1025), sequence(17, 1)
    on_disk(disk, engine, long, short)
    stall = Stall(monkeypatch, PrefetchTask, "_from_tier")
    with Store(ram="1MiB", disk=disk, chunk_tokens=16, timeout=30) as store, stall:
        store.prefetcher.add(engine.keys(long))
        assert stall.reached.wait(30)
        assert engine.fetch(store, short) == 16
        assert store.stats().jobs == 1


def test_closing_in_mid_prefetch_cancels_it_and_starts_no_other(disk, monkeypatch):
    engine, prompts = Engine(FULL), [sequence(65, seed) for seed in range(2)]
    on_disk(disk, engine, *prompts)
    store = Store(ram=f"{8 * CHUNK}B", disk=disk, chunk_tokens=16, timeout=30)
    with Stall(monkeypatch, DiskTier, "read") as stall:
        for tokens in prompts:
            store.prefetcher.add(engine.keys(tokens))
        assert stall.reached.wait(30)
        closing = threading.Thread(target=store.close)
        closing.start()
        eventually(lambda: not store.stats().jobs)
    closing.join()
    stats = store.stats()
    assert (stats.leases, stats.ram_bytes, stats.prefetched_bytes) == (0, 0, {})


def test_with_no_ram_or_no_tier_below_it_nothing_is_taken_on(disk):
    for settings in {"ram": 0, "disk": disk}, {"ram": "1MiB", "disk": "off"}:
        with Store(**settings) as store:
            assert not store.prefetcher.add(Engine(FULL).keys(sequence(65)))
