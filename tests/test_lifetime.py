"""A store's threads and locks: when it is idle, when an engine's callback is slow, and after Ctrl-C."""

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from kvkeep import Lease, Store
from kvkeep.tiers.disk.tier import DiskTier
from tests.support.engine import FULL, LARGE, Engine, sequence
from tests.support.faults import Stall, eventually, records


def test_an_idle_store_holds_at_most_eight_threads_and_a_closed_one_none(disk, valkey, tmp_path):
    engine, before = Engine(LARGE), set(threading.enumerate())
    with Store(ram="1MiB", disk=disk, pool=valkey.url, trace=tmp_path / "trace", chunk_tokens=16, timeout=30) as store:
        assert len(set(threading.enumerate()) - before) <= 8
        engine.save(store, sequence(257))
        assert engine.fetch(store, sequence(257)) == 256
        eventually(lambda: len(set(threading.enumerate()) - before) <= 8)
    assert set(threading.enumerate()) <= before


def test_a_slow_lease_callback_holds_up_no_other_call():
    engine, entered, go = Engine(FULL), threading.Event(), threading.Event()
    with Store(disk="off", timeout=30) as store:
        request = engine.compute(sequence(33))
        lease = Lease(lambda: (entered.set(), go.wait(60)))
        save = store.save(request.keys, request.spans, fence=engine.device.fence(), lease=lease)
        assert entered.wait(60)
        assert (engine.fetch(store, sequence(33)), store.wait(save, 0)) == (32, False)
        go.set()
        assert store.wait(save)


def test_a_second_close_does_not_cut_the_first_ones_flush_short(disk, monkeypatch):
    engine, store = Engine(FULL), Store(disk=disk, timeout=30)
    with ThreadPoolExecutor(1) as other, Stall(monkeypatch, engine.device, "to_host"):
        engine.start_save(store, sequence(33))
        other.submit(store.close)
        eventually(lambda: not store.is_open)
        store.close()
    assert (len(records(disk)), store.stats().dropped_saves) == (1, {})


def test_a_load_reads_the_records_that_its_lookup_found_without_asking_again(disk, monkeypatch):
    engine, asked, locate = Engine(FULL), [], DiskTier.locate
    with Store(ram=0, disk=disk, chunk_tokens=16, timeout=30) as store:
        engine.save(store, sequence(41))
        monkeypatch.setattr(DiskTier, "locate", lambda *args: asked.append(True) or locate(*args))
        assert (engine.fetch(store, sequence(41)), len(asked)) == (40, 1)
        assert (engine.load(store, sequence(41), 40).complete, len(asked)) == (True, 2)


def test_a_record_that_the_disk_loses_after_the_lookup_comes_from_the_pool(disk, valkey):
    engine = Engine(FULL)
    with Store(ram=0, disk=disk, pool=valkey.url, chunk_tokens=16, timeout=30) as store:
        engine.save(store, sequence(33))
        assert store.lookup(engine.keys(sequence(33))) == 32
        records(disk)[0].unlink()
        load = engine.load(store, sequence(33), 32)
        assert (load.complete, load.tiers) == (True, ("disk", "pool"))


def interrupt(work, point):
    """Run `work` with a real SIGINT at one of its calls and returns. Gives whether it got that far."""
    events, was_sent = itertools.count(), []

    def profile(*_):
        if next(events) == point:
            was_sent.append(True)
            signal.raise_signal(signal.SIGINT)

    try:
        try:
            sys.setprofile(profile)
            work()
        finally:
            sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return bool(was_sent)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # An interrupt in a finaliser.
@pytest.mark.parametrize("call", ["lookup", "load", "save", "cancel", "wait", "flush", "stats"])
@pytest.mark.slow
def test_after_ctrl_c_at_any_point_of_a_call_the_store_works_on_every_thread(disk, call):
    engine, tokens, before = Engine(FULL, pages=8192), sequence(9), set(threading.enumerate())
    with Store(disk=disk, timeout=30) as store, ThreadPoolExecutor(1) as other:
        engine.save(store, tokens)
        for point in itertools.count(0, 3):
            new, target = engine.compute(sequence(9, point + 1)), engine.prepare_load(tokens, 8)
            fence = engine.device.fence()
            ticket = engine.start_load(store, tokens, 8).ticket if call in ("cancel", "wait") else None
            arguments = {"lookup": [new.keys], "load": [target.keys, target.spans], "save": [new.keys, new.spans]}
            options = {"fence": fence, "lease": Lease()} if call in ("load", "save") else {}
            work = partial(getattr(store, call), *arguments.get(call, [ticket] if ticket else []), **options)
            was_interrupted = interrupt(work, point)
            assert other.submit(engine.fetch, store, tokens).result(30) == 8
            if not was_interrupted:
                break
        eventually(lambda: (store.stats().jobs, store.stats().leases) == (0, 0))
    assert point > 9
    assert set(threading.enumerate()) <= before


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("call", "step"), [("open", 17), ("close", 13)])
@pytest.mark.slow
def test_ctrl_c_while_a_store_opens_or_closes_leaves_no_thread(disk, tmp_path, call, step):
    engine, before = Engine(FULL), set(threading.enumerate())
    for point in itertools.count(0, step):
        store = Store.__new__(Store)
        start = partial(store.__init__, ram="1MiB", disk=disk, trace=tmp_path / "trace", timeout=30)
        if call == "close":
            start()
            engine.start_save(store, sequence(9, point))
        was_interrupted = interrupt(start if call == "open" else store.close, point)
        if call == "close" or (hasattr(store, "room") and store.is_open):
            store.close()
        assert set(threading.enumerate()) <= before
        if not was_interrupted:
            break
    assert point > 3 * step
