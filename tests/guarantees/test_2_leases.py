"""Both ends stay leased until the copy ends, and an entry is visible only when complete."""

import contextlib

import pytest

from kvkeep import Lease, Store
from kvkeep.store.planning.ram_index import RamIndex
from kvkeep.store.transfer.copy_guard import CopyGuard
from kvkeep.tiers.disk import tier
from tests.support.cluster import Cluster
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import Stall
from tests.support.machine import run_machine

A, B = sequence(33, 1), sequence(33, 2)


def slow_save_beside_another_request(monkeypatch, *, early_release):
    engine = Engine(FULL)
    with Store(disk="off", timeout=30) as store:
        with Stall(monkeypatch, engine.device, "to_host") as stall:
            request = engine.compute(A)
            lease = Lease() if early_release else request.lease
            store.save(request.keys, request.spans, fence=engine.device.fence(), lease=lease)
            assert stall.reached.wait(30)
            if early_release:
                request.lease.release()
            engine.start_save(store, B)  # It takes the most recently freed pages.
            engine.device.fence().wait(0)
        assert (engine.fetch(store, A), engine.fetch(store, B)) == (32, 32)


def test_a_slow_save_keeps_its_pages_from_another_request(monkeypatch):
    slow_save_beside_another_request(monkeypatch, early_release=False)


def test_twin_pages_that_are_freed_at_submission_poison_the_entry(monkeypatch):
    with pytest.raises(AssertionError, match="wrong bytes"):
        slow_save_beside_another_request(monkeypatch, early_release=True)


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_an_abort_frees_the_pages_only_after_the_copy_has_ended(monkeypatch, how):
    engine = Engine(FULL)
    with Store(disk="off", timeout=30 if how == "cancel" else 0.3) as store:
        engine.save(store, A)
        with Stall(monkeypatch, engine.device, "to_device") as stall:
            request = engine.start_load(store, A, 32)
            assert stall.reached.wait(30)
            if how == "cancel":
                store.cancel(request.ticket)
            assert not store.wait(request.ticket, 0.6)
            assert (request.lease.released, store.stats().leases) == (False, 2)
        assert store.wait(request.ticket, 30)
        assert (request.lease.released, store.stats().leases) == (True, 0)


def pages_after_a_late_read(monkeypatch, disk):
    engine = Engine(FULL)
    with Store(ram=0, disk=disk, timeout=30) as store:
        engine.save(store, A)
        with Stall(monkeypatch, tier, "read_into") as stall:
            request = engine.start_load(store, A, 32)
            assert stall.reached.wait(30)
            run = store._worker._tasks[request.ticket.id]
            fence = run._fence
            store.cancel(request.ticket)
            assert request.lease.released
            run._fence = fence  # Dropping the fence is a second guard; this is about the gate.
            engine.device.fence().wait(0)
            engine.device.pages[0][:] = 1  # The pages have a new owner.
    return set(engine.device.pages[0].flat)


def test_an_expired_job_never_starts_its_device_copy(monkeypatch, disk):
    assert pages_after_a_late_read(monkeypatch, disk) == {1}


def test_twin_without_the_gate_a_late_read_overwrites_the_next_owner(monkeypatch, disk):
    monkeypatch.setattr(CopyGuard, "access", lambda _: contextlib.nullcontext())
    assert pages_after_a_late_read(monkeypatch, disk) != {1}


def wrong_pages_when_a_save_needs_the_room():
    wrong = []
    for seed in range(8):
        engine = Engine(FULL)
        with Cluster(engine, ram=2 * 4096, seed=seed) as cluster:
            cluster.save(A)
            load = cluster.start_load(A, 32)
            cluster.save(B)
            assert load.ticket.complete
            wrong += engine.wrong_pages(load)
    return wrong


def test_a_chunk_that_is_being_loaded_is_not_evicted():
    assert not wrong_pages_when_a_save_needs_the_room()


def test_twin_without_its_lease_the_load_reads_another_requests_bytes(monkeypatch):
    monkeypatch.setattr(RamIndex, "lease", lambda *_: None)
    monkeypatch.setattr(RamIndex, "release", lambda *_: None)
    assert wrong_pages_when_a_save_needs_the_room()


def test_an_entry_is_invisible_until_it_is_complete():
    with Cluster(Engine(FULL), ram=1 << 20) as cluster:
        cluster.start_save(A)
        assert cluster.start_lookup(A).tokens == 0
        assert not cluster.load(A, 32).ticket.present[0].any()


def test_twin_the_state_machine_notices_entries_that_are_visible_early(monkeypatch):
    cover = RamIndex.cover
    monkeypatch.setattr(RamIndex, "cover", lambda *args, **_: cover(*args, pending=True))
    with pytest.raises(AssertionError, match="wrong bytes"):
        run_machine(examples=1000, shrink=False)


def test_a_lease_is_released_once():
    lease = Lease()
    lease.release()
    with pytest.raises(RuntimeError, match="already"):
        lease.release()
