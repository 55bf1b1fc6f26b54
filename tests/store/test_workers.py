import gc
import threading
import time
import weakref
from functools import partial
from types import SimpleNamespace

import pytest

from kvkeep import Store
from kvkeep.core.deadlines import MIN_RATE
from kvkeep.host.threads import ThreadPool
from kvkeep.store.transfer import task as runs
from kvkeep.tiers import health
from kvkeep.tiers.health import Health
from tests.support.engine import LARGE, Engine, sequence


@pytest.fixture
def pool():
    pool = ThreadPool("test", 2)
    yield pool
    assert pool.close(time.monotonic() + 30)


def test_a_pool_runs_tasks_side_by_side(pool):
    everyone, places = threading.Barrier(3, timeout=30), []
    pool.share([lambda: places.append(everyone.wait())] * 3)
    assert sorted(places) == [0, 1, 2]


def test_a_pool_that_is_busy_delays_nothing(pool):
    over, threads = threading.Event(), []
    for _ in range(2):
        pool.submit(over.wait)
    pool.share([lambda: threads.append(threading.current_thread())] * 4)
    over.set()
    assert threads == [threading.current_thread()] * 4


def test_a_failure_is_raised_when_every_task_has_ended(pool):
    ended = []
    with pytest.raises(ZeroDivisionError):
        pool.share([lambda: 1 / 0, *(partial(ended.append, number) for number in range(50))])
    assert sorted(ended) == list(range(50))


def test_a_failure_keeps_nothing_of_its_task_alive():
    def fail(pages):
        raise OSError

    pages = threading.Event()
    watched, tasks = weakref.ref(pages), [partial(fail, pages)]
    gc.disable()
    try:
        try:
            ThreadPool("test", 0).share(tasks)
        except OSError:
            del pages, tasks
        assert watched() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("fails", [False, True])
def test_a_save_of_many_batches_is_visible_only_if_all_arrived(monkeypatch, fails):
    engine, tokens = Engine(LARGE), sequence(129)
    calls, to_host = iter(range(99)), engine.device.to_host

    def copy(moves):
        if next(calls) == 3 and fails:
            raise OSError
        to_host(moves)

    monkeypatch.setattr(runs, "_BATCH_BYTES", 1)
    monkeypatch.setattr(engine.device, "to_host", copy)
    with Store(disk="off", chunk_tokens=16, timeout=30) as store:
        engine.save(store, tokens)
        assert (engine.fetch(store, tokens), store.stats().leases) == (0 if fails else 128, 0)


@pytest.mark.parametrize(("mebibytes", "sizes"), [(12, [8, 4]), (96, [12] * 8), (320, [32] * 10)])
def test_a_copy_is_cut_finely_enough_for_threads_to_share_it_evenly(mebibytes, sizes):
    assert list(map(len, runs.batches(range(mebibytes), lambda _: 1 << 20))) == sizes


def test_a_disk_at_the_least_rate_is_not_rested_for_having_many_reads_in_flight(monkeypatch):
    now, reads = [0.0], Health("disk", "Reads from", timeout=0.5)
    monkeypatch.setattr(health, "time", SimpleNamespace(monotonic=lambda: now[0]))
    in_flight = [reads.watch(8 << 20) for _ in range(16)]
    for read in in_flight:
        read.__enter__()
    for read in in_flight:
        now[0] += (8 << 20) / MIN_RATE
        read.__exit__(None, None, None)
    assert reads.available()
