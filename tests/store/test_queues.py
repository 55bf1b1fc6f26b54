from kvkeep import Store
from kvkeep.tiers.disk.tier import DiskTier
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import Stall


def test_hits_from_ram_queue_a_bounded_number_of_uses_for_a_slow_disk(disk, monkeypatch):
    monkeypatch.setattr("kvkeep.host.threads.MAX_OFFERS", 3)
    monkeypatch.setattr("kvkeep.store.transfer.worker._NOTE_SECONDS", 0)
    engine, uses = Engine(FULL), []
    with Store(disk=disk, timeout=60) as store:
        engine.save(store, sequence(17))
        monkeypatch.setattr(DiskTier, "refresh", lambda *_: uses.append(True))
        with Stall(monkeypatch, DiskTier, "refresh"):
            assert [engine.fetch(store, sequence(17)) for _ in range(10)] == [16] * 10
    assert len(uses) in (2, 3)  # The save may not have left the line yet.


def test_a_hit_is_noted_before_the_next_save_or_the_close_and_not_at_once(disk, monkeypatch):
    monkeypatch.setattr("kvkeep.store.transfer.worker._NOTE_SECONDS", 600)
    engine, noted, refresh = Engine(FULL), [], DiskTier.refresh
    monkeypatch.setattr(DiskTier, "refresh", lambda *args: noted.append(len(args[1][0].keys)) or refresh(*args))
    with Store(disk=disk, timeout=60) as store:
        engine.save(store, sequence(17))
        assert (engine.fetch(store, sequence(17)), noted) == (16, [4])
        engine.save(store, sequence(9, 1))
        assert (engine.fetch(store, sequence(17)), noted) == (16, [4, 4, 2])
    assert noted == [4, 4, 2, 4]
