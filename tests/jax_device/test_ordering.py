"""Copies beside steps that are slow, many, or stuck."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvkeep import Lease, Store
from kvkeep.devices.jax.buffers import PIECES
from kvkeep.devices.jax.job_copier import JobCopier
from tests.support.engine import HYBRID, LARGE, sequence
from tests.support.faults import Stall, eventually
from tests.support.jax_engine import PLATFORMS, JaxEngine

pytestmark = [pytest.mark.jax, pytest.mark.slow]

TOKENS = sequence(129)
STAGING = 1 << 20
"""One page of `LARGE` is a piece."""


def is_idle(engine, store):
    stats, buffers = store.stats(), engine.device.live.gather_buffers
    return not any((stats.jobs, stats.leases, buffers.snapshots.used, buffers.working.used))


def test_a_fence_tells_whether_the_steps_have_ended():
    engine = JaxEngine()
    with engine.slow_step():
        engine.compute(TOKENS)
        fence = engine.device.fence()
        assert not fence.wait(0.01)
    assert fence.wait(60)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("ram", [0, "64MiB"])
def test_a_save_larger_than_staging_keeps_its_lease_and_follows_the_live_arrays(ram, platform, disk, monkeypatch):
    engine = JaxEngine(platform, LARGE, 80, staging=STAGING)
    with Store(ram=ram, disk=disk, chunk_tokens=12, timeout=30) as store:
        with Stall(monkeypatch, JobCopier, "to_host") as stall:
            request = engine.start_save(store, TOKENS)
            assert stall.reached.wait(60)
            engine.compute(sequence(64, seed=1))
            assert not request.releases
        assert store.flush()
        assert engine.fetch(store, TOKENS) == 128
        eventually(lambda: is_idle(engine, store))
    assert engine.device.live.gather_buffers.allocated <= STAGING * 3 / 2  # All workers together gather eight pieces.


def test_jobs_behind_a_stuck_step_end_in_a_miss_and_hold_bounded_memory():
    engine = JaxEngine(layout=LARGE, pages=80, staging=STAGING)
    with Store(disk="off", timeout=30) as store:
        engine.save(store, TOKENS)
        with engine.slow_step():
            request = engine.prepare_load(TOKENS, 128)
            load = store.load(request.keys, request.spans, fence=engine.device.fence(), lease=request.lease, timeout=0)
            assert store.wait(load, 60)
            assert not load.complete
            spans = engine.compute(sequence(16)).spans
            for seed in range(1, 41):  # More than JAX would queue without blocking.
                keys = engine.keys(sequence(17, seed))
                store.cancel(store.save(keys, spans, fence=engine.device.fence(), lease=Lease()))
                eventually(lambda: is_idle(engine, store))
                assert store.lookup(keys) == 0
        assert engine.device.live.gather_buffers.allocated <= STAGING * (1 + 2 / PIECES)
        assert engine.fetch(store, TOKENS) == 128


def test_a_first_save_that_fills_staging_does_not_wait_for_the_running_step():
    engine, tokens = JaxEngine(layout=LARGE, pages=80, staging=STAGING), sequence(4 * PIECES + 1)
    with Store(disk="off", timeout=30) as store, ThreadPoolExecutor(1) as thread:
        with engine.slow_step():
            assert thread.submit(engine.start_save, store, tokens).result(20).releases
        assert store.flush()
        assert engine.fetch(store, tokens) == len(tokens) - 1


def test_saves_and_loads_of_two_models_behind_a_stuck_step_block_no_dispatch():
    engines = [JaxEngine(layout=LARGE, pages=128, staging=STAGING) for _ in range(2)]
    with Store(disk="off", timeout=30) as store, ThreadPoolExecutor(1) as thread:
        engines[0].save(store, TOKENS)
        others = [sequence(129, seed) for seed in (1, 2)]
        saves = [engine.compute(tokens) for engine, tokens in zip(engines, others, strict=True)]
        loads = [engine.prepare_load(TOKENS, 128) for engine in engines]

        def crowd():
            tickets = []
            for engine, save, load in zip(engines, saves, loads, strict=True):
                engine.compute(sequence(4))
                tickets.append(store.save(save.keys, save.spans, fence=engine.device.fence(), lease=save.lease))
                tickets.append(store.load(load.keys, load.spans, fence=engine.device.fence(), lease=load.lease))
            eventually(lambda: not engines[0].device.live.banks[0].queue.has_room())
            for engine in engines * 4:
                engine.compute(sequence(4))
            for ticket in tickets:
                store.cancel(ticket)
            eventually(lambda: all(is_idle(engine, store) for engine in engines))

        with engines[0].slow_step():
            thread.submit(crowd).result(20)
        assert [engine.fetch(store, TOKENS) for engine in engines] == [128, 128]


def test_pages_larger_than_a_sixteenth_of_staging_do_not_overfill_it():
    engine = JaxEngine(layout=LARGE, pages=80, staging="128KiB")
    with Store(disk="off", timeout=30) as store:
        with engine.slow_step():
            request = engine.start_save(store, sequence(33))
            assert not request.releases
            assert engine.device.live.gather_buffers.snapshots.used == 128 << 10
        assert store.flush()
        assert engine.fetch(store, sequence(33)) == 32


def test_a_load_that_never_gets_its_turn_is_a_miss_and_touches_nothing():
    engine = JaxEngine()
    with Store(disk="off", timeout=30) as store:
        engine.save(store, TOKENS)
        with engine.device.hold():
            request = engine.prepare_load(TOKENS, 128)
            arrays = engine.kv[0]
            load = store.load(request.keys, request.spans, fence=engine.device.fence(), lease=request.lease, timeout=0)
            assert store.wait(load, 60)
        eventually(lambda: is_idle(engine, store))
    assert not load.complete
    assert engine.kv[0] is arrays


def test_a_failed_step_is_not_saved_and_does_not_spoil_later_saves():
    engine = JaxEngine()
    out_of_memory = jax.jit(lambda zero: jnp.sort(jnp.full((1 << 24, 1 << 24), zero) + jnp.arange(1 << 24))[zero, 0])
    with Store(disk="off", timeout=30) as store:
        with engine.slow_step():
            engine.zero = out_of_memory(engine.zero)
            engine.start_save(store, TOKENS)
        assert store.flush()
        assert store.lookup(engine.keys(TOKENS)) == 0
        engine.kv[0] = JaxEngine().kv[0]
        engine.save(store, TOKENS)
        assert engine.fetch(store, TOKENS) == 128


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("layout", "ram"), [(HYBRID, "64MiB"), (HYBRID, 0), (LARGE, "4MiB")])
def test_many_threads_save_load_and_cancel_while_steps_never_stop(layout, ram, platform, disk):
    engine, over = JaxEngine(platform, layout, 128, staging=STAGING), threading.Event()

    def keep_stepping():
        while not over.is_set():
            request = engine.compute(sequence(8, seed=999))
            engine.scribble(request)
            engine.release(request)

    def converse(thread):
        random = np.random.default_rng(thread)
        for turn in range(8):
            tokens = sequence(8 * int(random.integers(1, 9)) + 1, seed=100 * thread + turn)
            request = engine.start_save(store, tokens)
            if cancelled := turn % 4 == 3:
                store.cancel(request.ticket)
            eventually(lambda: request.ticket.ended, 120)  # noqa: B023
            assert engine.fetch(store, tokens) == len(tokens) - 1 or cancelled

    with Store(ram=ram, disk=disk, chunk_tokens=16, timeout=60) as store, ThreadPoolExecutor(5) as threads:
        stepping = threads.submit(keep_stepping)
        try:
            list(threads.map(converse, range(4)))
        finally:
            over.set()
        stepping.result()
        eventually(lambda: is_idle(engine, store))
        assert not store.stats().faults["error"]
    assert all(len(set(free)) == len(free) == 128 for free in engine.free)
