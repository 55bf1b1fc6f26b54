import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvkeep import Keys, Lease, SettingsError, Span, Store
from kvkeep.store.planning.ram_index import RamIndex
from kvkeep.tiers.disk import tier
from tests.support.engine import FULL, HYBRID, LARGE, Engine, sequence
from tests.support.faults import Stall, eventually, records


@pytest.fixture(params=["ram", "disk"])
def store(request, disk):
    tiers = {"disk": "off"} if request.param == "ram" else {"ram": 0, "disk": disk}
    with Store(chunk_tokens=16, **tiers) as store:
        yield store
        assert store.flush()
        assert (store.stats().leases, store.stats().jobs) == (0, 0)


@pytest.mark.parametrize("length", [1, 3, 4, 5, 15, 16, 17, 31, 32, 33])
def test_a_repeat_hits_up_to_the_page_that_leaves_a_token(store, length):
    engine, tokens = Engine(FULL), sequence(length)
    engine.save(store, tokens)
    assert engine.fetch(store, tokens) == (length - 1) // 4 * 4


def test_a_branch_hits_inside_a_chunk_and_both_branches_stay(store):
    engine, tokens = Engine(FULL), sequence(49)
    branch = tokens[:26] + sequence(23, 1)
    engine.save(store, tokens)
    assert engine.fetch(store, branch) == 24
    engine.save(store, branch)
    assert (engine.fetch(store, tokens), engine.fetch(store, branch)) == (48, 48)


def test_a_hybrid_hits_only_where_every_group_can_continue(store):
    engine, tokens = Engine(HYBRID), sequence(70)
    engine.save(store, tokens[:24])
    engine.save(store, tokens[:64])
    assert [engine.fetch(store, tokens[:length]) for length in (24, 25, 64, 65)] == [0, 24, 24, 64]
    assert store.stats().loaded_bytes.total() == sum(
        len(run) * group.page_bytes
        for length in (24, 24, 64)
        for group in HYBRID.groups
        for run in group.needed(length)
    )


def test_only_the_pages_beyond_the_devices_own_hit_are_loaded(store):
    engine, tokens = Engine(FULL), sequence(49)
    engine.save(store, tokens)
    assert engine.load(store, tokens, 44, held=20).complete
    assert store.stats().loaded_bytes.total() == 6 * FULL.groups[0].page_bytes


def test_pages_on_the_device_fill_a_hole_in_the_store(store):
    engine, tokens = Engine(FULL), sequence(49)
    request = engine.compute(tokens)
    store.save(request.keys, [request.spans[0].within(range(5, 12))], fence=engine.device.fence(), lease=request.lease)
    assert [store.lookup(request.keys, held=held) for held in (0, 16, 20)] == [0, 16, 48]


def test_salts_share_nothing(store):
    engine, tokens = Engine(FULL), sequence(33)
    engine.save(store, tokens, salt="a")
    assert [engine.fetch(store, tokens, salt=salt) for salt in ("a", "b", "")] == [32, 0, 0]


def test_what_is_kept_is_not_copied_again(store):
    engine, tokens = Engine(FULL), sequence(48)
    for length in (32, 48, 48):
        engine.save(store, tokens[:length])
    assert store.stats().saved_bytes.total() == 12 * FULL.groups[0].page_bytes


def test_a_lookup_waits_for_a_save_of_its_own_prefix(store):
    engine = Engine(LARGE)
    engine.start_save(store, sequence(400))
    assert engine.fetch(store, sequence(400)) == 396


def test_lookups_lease_nothing(store):
    engine = Engine(FULL)
    engine.save(store, sequence(33))
    assert [store.lookup(engine.keys(sequence(33))) for _ in range(3)] == [32] * 3
    stats = store.stats()
    assert (stats.leases, stats.lookups, stats.hits, stats.lookup_tokens, stats.hit_tokens) == (0, 3, 3, 99, {})


def test_ram_evicts_old_tails_first_and_never_a_sequences_own_start():
    engine = Engine(LARGE)
    a, b, c, long = sequence(49, 1), sequence(49, 2), sequence(49, 3), sequence(400, 4)
    with Store(ram="2MiB", disk="off", chunk_tokens=16) as store:  # Eight chunks.
        engine.save(store, a)
        engine.save(store, b)
        assert engine.fetch(store, a) == 48
        engine.save(store, c)
        assert [engine.fetch(store, tokens) for tokens in (a, b, c)] == [48, 32, 48]
        engine.save(store, long[:64])
        engine.save(store, long)
        assert engine.fetch(store, long) == 128
        assert (store.stats().ram_bytes, store.stats().dropped_saves) == (2 << 20, {"no_room": 1})


def test_a_load_takes_each_chunk_from_the_nearest_tier(disk):
    engine = Engine(LARGE)
    with Store(ram="1MiB", disk=disk, chunk_tokens=16) as store:
        engine.save(store, sequence(161))
        assert engine.load(store, sequence(161), 160).tiers == ("ram", "disk")
        assert store.stats().loaded_bytes == {"ram": 4 << 18, "disk": 6 << 18}


def test_a_disk_hit_loads_while_ram_is_full_of_leased_chunks(disk, monkeypatch):
    engine = Engine(LARGE)
    with Store(ram="1MiB", disk=disk, chunk_tokens=16, timeout=30) as store:
        engine.save(store, sequence(161))
        with Stall(monkeypatch, tier, "write_all") as stall:
            engine.start_save(store, sequence(64, 1))
            assert stall.reached.wait(30)
            eventually(lambda: store.stats().leases == 4)
            assert engine.load(store, sequence(161), 160).tiers == ("disk",)


def test_conversations_that_spill_and_return_at_once_see_only_their_own(disk):
    engine = Engine(LARGE, pages=512)

    def converse(secret):
        tokens = sequence(20) + sequence(100, secret)
        hits = []
        for turn in (41, 81, 120):
            hits.append(engine.fetch(store, tokens[:turn]))
            store.wait(engine.start_save(store, tokens[:turn]).ticket)
        return hits[1:]

    with Store(ram="2MiB", disk=disk, chunk_tokens=16, timeout=30) as store, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(converse, range(1, 17))) == [[40, 80]] * 16


def test_saves_are_dropped_and_counted_under_backpressure(monkeypatch):
    monkeypatch.setattr("kvkeep.store.planning.save.MAX_SAVES", 2)
    engine = Engine(FULL)
    with Store(disk="off") as store, Stall(monkeypatch, engine.device, "to_host"):
        requests = [engine.start_save(store, sequence(16, seed)) for seed in range(3)]
        assert [request.lease.released for request in requests] == [False, False, True]
        assert store.stats().dropped_saves == {"backpressure": 1}


def test_a_copy_that_raises_is_a_miss_in_every_tier(disk, monkeypatch, caplog):
    engine = Engine(FULL)
    with Store(disk=disk) as store:
        with monkeypatch.context() as patch:
            patch.setattr(engine.device, "to_host", lambda _: 1 / 0)
            for _ in range(2):
                engine.start_save(store, sequence(33))
            assert store.flush()
        assert (engine.fetch(store, sequence(33)), records(disk), store.stats().ram_bytes) == (0, [], 0)
    assert "ZeroDivisionError" in caplog.text


def test_padding_never_carries_an_earlier_requests_bytes_to_disk(disk):
    with Store(ram="64KiB", disk=disk) as store:
        Engine(LARGE).save(store, sequence(4))
        before = records(disk)
        Engine(FULL).save(store, sequence(4))
    (path,) = set(records(disk)) - set(before)
    assert not any(path.read_bytes()[4096 + FULL.groups[0].page_bytes :])


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        (Span(0, 0, [256]), "256 pages"),
        (Span(0, 0, [-1]), "256 pages"),
        (Span(1, 0, [0]), "no group"),
        (Span(0, 3, [0, 1]), "outside"),
    ],
)
def test_bad_spans_are_refused_before_anything_happens(store, span, cause):
    engine, lease = Engine(FULL), Lease()
    for submit in (store.save, store.load):
        with pytest.raises(ValueError, match=cause):
            submit(engine.keys(sequence(16)), [span], fence=engine.device.fence(), lease=lease)
    assert not lease.released


def test_keys_of_another_layout_are_refused(store):
    with pytest.raises(ValueError, match="different layouts"):
        store.save(Keys(HYBRID, "model"), [], fence=Engine(FULL).device.fence(), lease=Lease())


def test_closing_ends_every_thread_and_further_use(disk):
    before = set(threading.enumerate())
    with Store(disk=disk) as store:
        Engine(FULL).start_save(store, sequence(33))
    store.close()
    assert set(threading.enumerate()) <= before
    assert records(disk)
    with pytest.raises(RuntimeError, match="closed"):
        store.lookup(Keys(FULL, "model"))


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_in_the_middle_of_a_save_waits_until_the_job_has_started(store, monkeypatch):
    engine, reserve = Engine(FULL), RamIndex.reserve
    with monkeypatch.context() as patch:
        patch.setattr(RamIndex, "reserve", lambda *args: signal.raise_signal(signal.SIGINT) or reserve(*args))
        with pytest.raises(KeyboardInterrupt):
            engine.start_save(store, sequence(33))
    assert engine.fetch(store, sequence(33)) == 32


def test_a_job_that_an_exception_left_behind_never_gets_another_calls_fence(monkeypatch):
    engine, other = Engine(FULL), Engine(FULL)
    with Store(disk="off", timeout=0.05) as store:
        with monkeypatch.context() as patch:
            save = store._manager.save
            patch.setattr(store._manager, "save", lambda *args: save(*args) and sys.exit())
            with pytest.raises(SystemExit):
                engine.start_save(store, sequence(33))
        assert store.wait(other.start_save(store, sequence(33, 1)).ticket, 30)
        assert engine.fetch(store, sequence(33)) == 0


def test_a_lease_callback_that_raises_is_logged_and_harms_nothing(store, caplog):
    engine = Engine(FULL)
    request = engine.compute(sequence(33))
    store.save(request.keys, request.spans, fence=engine.device.fence(), lease=Lease(lambda: 1 / 0))
    assert store.flush()
    assert engine.fetch(store, sequence(33)) == 32
    assert "ZeroDivisionError" in caplog.text


def test_more_ram_than_can_be_addressed_is_a_bad_setting():
    with pytest.raises(SettingsError, match=r"ram: the system refuses 500 PiB"):
        Store(ram="500PiB")
