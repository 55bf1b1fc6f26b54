"""A copy from shared RAM counts only if its chunks were there all along."""

import pytest

from kvkeep import Lease, Store
from kvkeep.devices.simulated import SimulatedDevice
from kvkeep.tiers.shared_ram.table import Table
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import Stall

A, B = sequence(33, 1), sequence(33, 2)


def load_beside_a_save(monkeypatch, ram_folder, *, is_frozen=True, layered=False, disk="off"):
    """Another engine needs a load's room. A load that `is_frozen` stalls for longer than its chunks are spared."""
    monkeypatch.setattr("kvkeep.store.transfer.shared_load._LOAN_SECONDS", -1 if is_frozen else 600)
    monkeypatch.setattr("kvkeep.core.stages.STRIPE_BYTES", 1)
    monkeypatch.setattr(SimulatedDevice, "overlaps", True)
    settings = {"ram": "8KiB", "ram_folder": ram_folder, "policy": "lru", "chunk_tokens": 16, "timeout": 30}
    engine = Engine(FULL)
    with Store(disk=disk, **settings) as store, Store(disk="off", **settings) as other:
        engine.save(store, A)
        request = engine.prepare_load(A, 32)
        with Stall(monkeypatch, engine.device, "to_segments" if layered else "to_device") as stall:
            fence = engine.device.fence()
            request.ticket = store.load(request.keys, request.spans, fence=fence, lease=Lease(), layered=layered)
            assert stall.reached.wait(30)
            Engine(FULL).save(other, B)
        first_layer = store.wait_for_layer(request.ticket, FULL.groups[0], 0)
        assert store.wait(request.ticket)
        assert (first_layer, store.stats().leases) == (request.ticket.complete, 0)
        return request.ticket.tiers, bool(engine.wrong_pages(request))


@pytest.mark.parametrize("layered", [False, True])
def test_a_load_whose_room_was_reused_is_a_miss(monkeypatch, ram_folder, layered):
    assert load_beside_a_save(monkeypatch, ram_folder, layered=layered) == ((), False)


@pytest.mark.parametrize("layered", [False, True])
def test_twin_without_the_check_it_reads_another_engines_bytes(monkeypatch, ram_folder, layered):
    monkeypatch.setattr(Table, "holds", lambda *_: True)
    assert load_beside_a_save(monkeypatch, ram_folder, layered=layered) == (("ram",), True)


def test_the_disk_stands_in_for_what_was_lost(monkeypatch, ram_folder, disk):
    assert load_beside_a_save(monkeypatch, ram_folder, disk=disk) == (("disk",), False)


def test_a_load_that_is_in_time_keeps_its_chunks(monkeypatch, ram_folder):
    assert load_beside_a_save(monkeypatch, ram_folder, is_frozen=False) == (("ram",), False)


def write_beside_a_save(monkeypatch, ram_folder):
    """A save stalls in its copy, and goes on after another engine has wanted its room."""
    settings = {"ram": "8KiB", "ram_folder": ram_folder, "policy": "lru", "chunk_tokens": 16, "timeout": 30}
    slow, quick = Engine(FULL), Engine(FULL)
    with Store(disk="off", **settings) as store, Store(disk="off", **settings) as other:
        with Stall(monkeypatch, slow.device, "to_host") as stall:
            slow.start_save(store, A)
            assert stall.reached.wait(30)
            quick.save(other, B)
        assert store.flush()
        return quick.fetch(other, B), quick.fetch(other, A)


def test_a_writer_that_lives_keeps_its_room_however_long_it_takes(monkeypatch, ram_folder):
    assert write_beside_a_save(monkeypatch, ram_folder) == (0, 32)


def test_twin_a_writer_that_is_taken_for_dead_overwrites_the_next_owner(monkeypatch, ram_folder):
    monkeypatch.setattr("kvkeep.tiers.shared_ram.locks.Locks.is_taken", lambda *_: False)
    with pytest.raises(AssertionError, match="wrong bytes"):
        write_beside_a_save(monkeypatch, ram_folder)
