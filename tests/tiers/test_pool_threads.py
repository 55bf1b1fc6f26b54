"""The pool's threads end when they are idle, and when the store closes, whatever the server is doing."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from kvkeep import Store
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
