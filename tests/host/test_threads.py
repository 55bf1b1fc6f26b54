import threading
import time
from unittest.mock import Mock

from kvkeep.host import threads
from kvkeep.host.threads import ThreadPool
from tests.support.faults import eventually


def count():
    return sum(thread.name == "kvkeep-test" for thread in threading.enumerate())


def test_threads_start_on_demand_up_to_the_size_and_end_when_idle(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.001)
    for resident in (False, True):
        pool = ThreadPool("test", 3, resident=resident)
        assert count() == resident
        for _ in range(3):
            everyone = threading.Barrier(4, timeout=30)
            for task in [everyone.wait] * 3 + [list] * 5:
                pool.submit(task)
            assert count() >= 3
            everyone.wait()
            eventually(lambda resident=resident: count() == resident)
        assert (pool.close(time.monotonic() + 30), count()) == (True, 0)


def test_no_task_is_lost_to_a_thread_that_is_ending(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0)
    pool, done = ThreadPool("test", 2), threading.Semaphore(0)
    for _ in range(2000):
        pool.submit(done.release)
        assert done.acquire(timeout=30)
    assert pool.close(time.monotonic() + 30)


def test_a_resident_thread_does_the_work_when_no_other_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    pool, done = ThreadPool("test", 4, resident=True), []
    monkeypatch.setattr(threading.Thread, "start", refuse)
    for number in range(10):
        pool.submit(lambda number=number: done.append(number))
    assert (pool.close(time.monotonic() + 30), done) == (True, list(range(10)))


def test_submitting_tells_whether_a_thread_will_get_to_the_task(monkeypatch):
    pool = ThreadPool("test", 1)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("at interpreter shutdown")))
        assert not pool.submit(list)
    assert pool.submit(list)
    assert pool.close()
    assert not pool.submit(list)
