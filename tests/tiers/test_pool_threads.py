"""The pool's threads end when they are idle, and when the store closes, whatever the server is doing."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from kvkeep import Store
from kvkeep.tiers.base import StrayTransferError
from kvkeep.tiers.remote import batcher, monitor
from kvkeep.tiers.remote.batcher import Batcher
from kvkeep.tiers.remote.opening import open_backend
from tests.support.engine import LARGE, Engine, sequence
from tests.support.faults import eventually


@pytest.fixture
def pool_threads():
    """Lists the names of those that this test has started."""
    before = set(threading.enumerate())
    ours = "kvkeep-pool", "kvkeep-pool-transfer"
    return lambda: sorted(each.name for each in set(threading.enumerate()) - before if each.name in ours)


@pytest.fixture(params=["valkey", pytest.param("mooncake", marks=pytest.mark.slow)])
def server(request):
    return request.getfixturevalue(request.param)


def open_store(server):
    return Store(ram=0, disk="off", pool=server.url, chunk_tokens=16, timeout=60)


def doubler():
    return Batcher(lambda items: [2 * item for item in items], lambda _: 60)


def test_an_idle_store_has_only_the_monitor_and_a_closed_one_nothing(server, pool_threads, monkeypatch):
    engine = Engine(LARGE)
    with open_store(server) as store:
        engine.save(store, sequence(65))
        eventually(lambda: pool_threads() == ["kvkeep-pool"])
        monkeypatch.setattr(batcher, "_IDLE_SECONDS", 600)
        assert engine.fetch(store, sequence(65)) == 64
    assert pool_threads() == []


def test_closing_ends_a_check_that_waits_for_a_frozen_server(server, pool_threads, monkeypatch):
    monkeypatch.setattr(monitor, "_CHECK_SECONDS", 0.01)
    checking, backends = threading.Event(), []
    monkeypatch.setattr(
        "kvkeep.tiers.remote.opening.open_backend", lambda *args: backends.append(open_backend(*args)) or backends[0]
    )
    with open_store(server):
        check = backends[0].check

        def check_frozen():
            server.freeze()
            checking.set()
            check()

        backends[0].check = check_frozen
        assert checking.wait(30)
    assert pool_threads() == []


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_as_the_monitor_starts_leaves_no_thread(valkey, pool_threads, monkeypatch):
    start = threading.Thread.start

    def start_and_interrupt(thread):
        start(thread)
        if thread.name == "kvkeep-pool":
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        open_store(valkey)
    assert pool_threads() == []


def test_no_item_is_lost_while_a_batchers_threads_come_and_go(pool_threads, monkeypatch):
    monkeypatch.setattr(batcher, "_IDLE_SECONDS", 0)
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(doubler(), range(300))) == list(range(0, 600, 2))
    eventually(lambda: not pool_threads())


def test_closing_a_batcher_ends_its_thread(pool_threads, monkeypatch):
    monkeypatch.setattr(batcher, "_IDLE_SECONDS", 600)
    double = doubler()
    assert (double(1), pool_threads()) == (2, ["kvkeep-pool-transfer"])
    double.close(time.monotonic() + 30)
    assert pool_threads() == []


def test_a_batcher_works_when_python_refuses_new_threads(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("at interpreter shutdown")))
    assert doubler()(21) == 42


def test_items_that_arrive_during_a_batch_make_the_next_and_share_its_failure():
    batches, under_way, go_on = [], threading.Event(), threading.Event()

    def send(items):
        batches.append(sorted(items))
        under_way.set()
        assert go_on.wait(30)
        return [1 // min(items)]

    call = Batcher(send, lambda _: 60)
    with ThreadPoolExecutor(4) as callers:
        first = callers.submit(call, 1)
        assert under_way.wait(30)
        later = [callers.submit(call, item) for item in (0, 2, 3)]
        eventually(lambda: len(call._waiting) == 3)
        go_on.set()
    assert (first.result(), batches) == (1, [[1], [0, 2, 3]])
    assert all(isinstance(each.exception(), ZeroDivisionError) for each in later)
    call.close(time.monotonic() + 30)


def test_a_batch_that_is_overdue_is_left_to_its_thread_and_the_next_goes_on(pool_threads, caplog):
    go_on = threading.Event()

    def send(items):
        if items == ["stuck"]:
            go_on.wait(30)
        return items

    call = Batcher(send, lambda items: 0 if items == ["stuck"] else 60)
    with pytest.raises(StrayTransferError):
        call("stuck")
    assert call("next") == "next"
    go_on.set()
    call.close(time.monotonic() + 30)
    assert (pool_threads(), caplog.text) == ([], "")


def test_batches_are_sent_at_one_low_priority_and_the_caller_keeps_its_own():
    ours, call = os.nice(0), Batcher(lambda _: [os.nice(0)], lambda _: 60)
    assert ([call(None), call(None)], os.nice(0)) == ([min(ours + 10, 19)] * 2, ours)
    call.close(time.monotonic() + 30)
