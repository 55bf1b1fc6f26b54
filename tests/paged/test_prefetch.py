"""The scheduler has the hits of waiting requests brought into RAM."""

import pytest

from kvkeep import Scheduler, Store
from tests.support.engine import FULL, HYBRID, sequence
from tests.support.faults import eventually
from tests.support.paged import COMPRESSED, RECURRENT, WINDOWED, CheckingEngine

PROMPTS = [sequence(65, seed) for seed in range(4)]


def store_prompts(layout, disk):
    with CheckingEngine(layout, 256, disk=disk, chunk_tokens=16, timeout=30) as engine:
        scheduler = Scheduler(engine.cache)
        for tokens in PROMPTS:
            scheduler.add(tokens, 1)
        engine.drain(scheduler)


def queue_behind_a_long_request(engine):
    """Returns when the store has nothing more to do for those that wait."""
    scheduler = Scheduler(engine.cache, max_batch_size=1)
    first = scheduler.add(sequence(3, 9), 20)
    waiting = [scheduler.add(tokens, 2) for tokens in PROMPTS]
    assert len(scheduler.step()) == 1
    eventually(lambda: not engine.cache.store.stats().jobs)
    return scheduler, first, waiting


@pytest.mark.parametrize("layout", [FULL, HYBRID, COMPRESSED, RECURRENT, WINDOWED])
def test_hits_reach_ram_while_their_requests_wait_and_need_the_disk_no_more(disk, layout):
    store_prompts(layout, disk)
    with CheckingEngine(layout, 256, ram="4MiB", disk=disk, chunk_tokens=16, timeout=30) as engine:
        scheduler, first, waiting = queue_behind_a_long_request(engine)
        assert all(load.ticket.ram_share == 1 for load in engine.cache.allocator.offloader.in_flight)
        assert all(request.sequence is None for request in waiting)
        for record in disk.rglob("*.safetensors"):
            record.unlink()
        scheduler.finish(first)
        engine.drain(scheduler)
        assert engine.cache.flush()
        stats = engine.cache.store.stats()
        assert [request.cached_tokens for request in waiting] == [64] * 4
        assert (stats.hit_tokens, stats.loaded_bytes, stats.leases) == ({"disk": 256}, stats.prefetched_bytes, 0)


@pytest.mark.parametrize("ending", ["finish", "close"])
def test_requests_that_never_get_their_turn_leave_no_lease(disk, ending):
    store_prompts(FULL, disk)
    with Store(ram="4MiB", disk=disk, chunk_tokens=16, timeout=30) as store:
        with CheckingEngine(FULL, store=store) as engine:
            scheduler, _, waiting = queue_behind_a_long_request(engine)
            assert store.stats().leases == 16
            for request in waiting if ending == "finish" else ():
                scheduler.finish(request)
            assert store.stats().leases == 16 * (ending == "close")
        assert store.stats().leases == 0


def test_a_queue_longer_than_the_budget_is_fetched_as_it_moves(disk):
    store_prompts(FULL, disk)
    with CheckingEngine(FULL, ram="32KiB", disk=disk, chunk_tokens=16, timeout=30) as engine:
        scheduler, running, waiting = queue_behind_a_long_request(engine)
        for turn, request in enumerate(waiting, 1):
            eventually(lambda: not engine.cache.store.stats().jobs)
            assert engine.cache.store.stats().prefetched_bytes == {"disk": turn * 16 * FULL.groups[0].page_bytes}
            scheduler.finish(running)
            (work,) = scheduler.step()
            assert (work.request, work.start) == (request, 64)
            running = request


def test_a_caches_prefetch_goes_to_ram_if_the_pages_are_in_use(disk):
    store_prompts(FULL, disk)
    with CheckingEngine(FULL, 20, ram="4MiB", disk=disk, chunk_tokens=16, timeout=30) as engine:
        with engine.cache.open() as other:
            other.resize(64)
            engine.cache.prefetch(PROMPTS[0])
            eventually(lambda: not engine.cache.store.stats().jobs)
        assert engine.cache.store.stats().leases == 0
        assert engine.serve(PROMPTS[0]) == 64
        assert engine.cache.store.stats().hit_tokens == {"ram": 64}
