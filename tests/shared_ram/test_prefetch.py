"""Hits of waiting requests, brought into the shared RAM tier."""

import pytest

from kvkeep import Scheduler
from tests.support.engine import FULL, HYBRID, LARGE, Engine, sequence
from tests.support.faults import eventually, flip, records
from tests.support.paged import RECURRENT, CheckingEngine

TOKENS = sequence(65)
CHUNK = 4 * LARGE.groups[0].page_bytes


@pytest.fixture
def stored(open_store, disk):
    """Puts prompts on the disk alone."""

    def store_prompts(engine, *prompts, **settings):
        with open_store(ram=0, disk=disk, **settings) as store:
            for tokens in prompts:
                engine.save(store, tokens)

    return store_prompts


def prefetched(store, keys):
    assert store.prefetcher.add(keys)
    eventually(lambda: not store.stats().jobs)
    return keys


@pytest.mark.parametrize("layout", [HYBRID, RECURRENT])
def test_a_queues_hits_need_the_disk_no_more_at_their_turn(open_store, disk, layout):
    prompts = [TOKENS, sequence(65, 1), TOKENS[:40] + sequence(25, 2)]
    with CheckingEngine(layout, 256, store=open_store(ram=0, disk=disk)) as engine:
        scheduler = Scheduler(engine.cache)
        for tokens in prompts:
            scheduler.add(tokens, 1)
        engine.drain(scheduler)
    with CheckingEngine(layout, 256, store=(store := open_store(disk=disk))) as engine:
        scheduler = Scheduler(engine.cache, max_batch_size=1)
        first, *waiting = (scheduler.add(tokens, 2) for tokens in (sequence(3, 9), *prompts))
        scheduler.step()
        eventually(lambda: not store.stats().jobs)
        for record in records(disk):
            record.unlink()
        scheduler.finish(first)
        engine.drain(scheduler)
        assert [request.cached_tokens for request in waiting] == [64] * 3
        assert store.stats().hit_tokens["disk"] > 128


@pytest.mark.parametrize("theirs", [8, 16, 48])
def test_other_engines_hit_it_however_its_records_are_cut_and_fetch_nothing_again(open_store, stored, disk, theirs):
    stored(engine := Engine(FULL), TOKENS, chunk_tokens=theirs)
    first, second = open_store(disk=disk), open_store(disk=disk)
    for store in (first, second):
        prefetched(store, engine.keys(TOKENS))
    assert [store.stats().prefetched_bytes.total() for store in (first, second)] == [16 * FULL.groups[0].page_bytes, 0]
    assert engine.fetch(open_store(), TOKENS) == 64


def test_a_chunk_that_is_damaged_in_part_stays_out(open_store, stored, disk):
    stored(engine := Engine(FULL), TOKENS[:56], chunk_tokens=8)
    before = set(records(disk))
    stored(engine, TOKENS, chunk_tokens=8)
    flip(*set(records(disk)) - before, -4000)
    prefetched(open_store(disk=disk), engine.keys(TOKENS))
    assert engine.fetch(open_store(), TOKENS) == 48


def test_no_engine_evicts_it_until_its_request_has_left_the_queue(open_store, stored, disk):
    engine, settings = Engine(LARGE), {"ram": f"{8 * CHUNK}B", "policy": "lru"}
    stored(engine, TOKENS[:33], later := sequence(33, 1))
    store, other = open_store(disk=disk, **settings), open_store(**settings)

    def hit_after_a_flood(tokens, seed):
        for number in range(3):
            engine.save(other, sequence(65, seed + number))
        return other.lookup(engine.keys(tokens))

    keys = prefetched(store, engine.keys(TOKENS[:33]))
    prefetched(store, engine.keys(later))
    assert (hit_after_a_flood(TOKENS[:33], 10), store.stats().prefetched_bytes) == (32, {"disk": 2 * CHUNK})
    store.prefetcher.end(keys)
    eventually(lambda: not store.stats().jobs)
    assert (hit_after_a_flood(TOKENS[:33], 20), other.lookup(engine.keys(later))) == (0, 32)


@pytest.mark.parametrize(("hints", "hit"), [({}, 32), ({"keep_for": 600}, 0), ({"priority": 90}, 0)])
def test_it_finds_room_among_popular_chunks_but_not_among_those_that_hints_protect(
    open_store, stored, disk, hints, hit
):
    stored(engine := Engine(LARGE), TOKENS[:33])
    store, other = open_store(ram=f"{8 * CHUNK}B", disk=disk), open_store(ram=f"{8 * CHUNK}B")
    for _ in range(5):
        engine.save(other, sequence(129, 1), hints=hints)
    prefetched(store, engine.keys(TOKENS[:33]))
    assert other.lookup(engine.keys(TOKENS[:33])) == hit


def test_a_request_that_is_not_to_be_stored_leaves_nothing_there(open_store, stored, disk):
    stored(engine := Engine(FULL), TOKENS)
    prefetched(store := open_store(disk=disk), engine.keys(TOKENS, hints={"save": False}))
    assert (store.stats().ram_bytes, store.stats().prefetched_bytes) == (0, {})
