"""Policies and hints in the real tiers, each of which has room for eight chunks."""

import contextlib
import threading
import time

import pytest

from benchmarks import eviction_store, traffic
from kvkeep import Hints, SettingsError, Store
from kvkeep.core.keys import digest
from kvkeep.eviction import POLICIES
from kvkeep.host.memory import allocate
from kvkeep.planner import replay
from kvkeep.settings import load_settings
from kvkeep.store.transfer.save import SaveTask
from kvkeep.tiers.disk.opening import open_disk
from kvkeep.tiers.record import Header
from tests.support.engine import HYBRID, LARGE, Engine, sequence
from tests.support.faults import records

CHUNK = 16
ON_DISK = {"ram": 0, "disk_size": 8 * (261 << 10) + (420 << 10), "chunk_tokens": CHUNK}


@pytest.fixture(params=POLICIES)
def policy(request):
    return request.param


@pytest.fixture(params=["ram", "shared", "disk"])
def store(request, disk, ram_folder, policy):
    in_ram = {"ram": "2MiB", "disk": "off", "chunk_tokens": CHUNK}
    tiers = {"ram": in_ram, "shared": {**in_ram, "ram_folder": ram_folder}, "disk": {"disk": disk, **ON_DISK}}
    with Store(policy=policy, **tiers[request.param]) as store:
        yield store
        assert store.flush()
        assert (store.stats().leases, store.stats().jobs) == (0, 0)


@pytest.fixture
def engine():
    return Engine(LARGE, pages=64)


def chunks(count, seed):
    return sequence(count * CHUNK, seed)


def kept(store, engine, tokens):
    return store.lookup(engine.keys([*tokens, 0])) // CHUNK


def flood(store, engine, seed=100):
    for other in range(seed, seed + 2):
        engine.save(store, chunks(5, other))


def test_a_request_that_is_not_saved_still_hits(store, engine):
    known = chunks(2, 0)
    engine.save(store, known)
    before, secret = store.stats().saved_bytes, known + chunks(2, 1)
    assert engine.fetch(store, secret, hints={"save": False}) == len(known)
    engine.save(store, secret, hints={"save": False})
    assert (kept(store, engine, secret), store.stats().saved_bytes) == (2, before)
    assert not store.stats().dropped_saves


def test_a_prefix_is_kept_for_its_time_and_no_longer(store, engine, monkeypatch):
    tokens, now = chunks(4, 0), time.time()
    engine.save(store, tokens, hints=Hints(keep_for=600, keep_tokens=2 * CHUNK - 3))
    flood(store, engine)
    assert kept(store, engine, tokens) == 2
    monkeypatch.setattr("kvkeep.store.planning.chunk_order.time.time", lambda: now + 700)
    flood(store, engine, 200)
    assert kept(store, engine, tokens) == 0


@pytest.mark.parametrize("hints", [{"keep_for": 600}, {"priority": 80}])
def test_a_wish_to_keep_passes_to_the_chunk_that_replaces_a_short_one(store, engine, hints):
    tokens = chunks(3, 0)
    engine.save(store, tokens[: CHUNK + 8], hints=hints)
    engine.save(store, tokens)
    flood(store, engine)
    assert kept(store, engine, tokens) == 2


def test_a_branch_does_not_take_on_the_wish_of_the_chunk_that_it_leaves(store, engine):
    tokens = chunks(2, 0)
    branch = tokens[: CHUNK + 8] + sequence(8, 1)
    engine.save(store, tokens, hints={"keep_for": 600})
    engine.save(store, branch)
    flood(store, engine)
    assert (kept(store, engine, tokens), kept(store, engine, branch)) == (2, 1)


@pytest.mark.parametrize("hints", [{}, {"keep_for": 5, "keep_tokens": CHUNK}])
def test_a_suspended_request_is_kept_whole_for_half_a_minute(store, engine, monkeypatch, hints):
    request, now = engine.compute(chunks(4, 0), hints=hints), time.time()
    monkeypatch.setattr("kvkeep.store.planning.chunk_order.time.time", lambda: now)
    request.keys.visit.is_suspended = True
    store.save(request.keys, request.spans, fence=engine.device.fence(), lease=request.lease)
    assert store.flush()
    now += 29
    flood(store, engine)
    assert kept(store, engine, request.tokens) == 4
    now += 2
    flood(store, engine, 200)
    assert kept(store, engine, request.tokens) == 0


def test_wishes_to_keep_cannot_exceed_the_tier(store, engine):
    for seed in range(3):
        engine.save(store, chunks(4, seed), hints={"keep_for": 600})
    assert [kept(store, engine, chunks(4, seed)) for seed in range(3)] == [0, 4, 4]


def test_a_conversation_that_is_over_goes_first_but_not_what_it_shares(store, engine):
    system = chunks(2, 0)
    older, over = system + chunks(3, 1), system + chunks(3, 2)
    engine.save(store, older)
    engine.save(store, over)
    engine.save(store, over + chunks(1, 3), hints={"last_turn": True})
    assert kept(store, engine, over + chunks(1, 3)) == 5
    engine.save(store, chunks(3, 4))
    assert (kept(store, engine, over), kept(store, engine, chunks(3, 4))) == (2, 3)
    assert kept(store, engine, older) == 5


def test_priorities_outrank_recency(store, engine):
    engine.save(store, chunks(3, 0), hints={"priority": 80})
    flood(store, engine)
    engine.save(store, chunks(3, 1), hints={"priority": 20})
    assert [kept(store, engine, chunks(3, seed)) for seed in (0, 1)] == [3, 0]


def test_another_process_honours_the_hints_on_disk(disk, engine, policy):
    wishes = [{"keep_for": 600}, {"priority": 60}, {}, {}]
    with Store(disk=disk, policy=policy, **ON_DISK) as store:
        for seed, hints in enumerate(wishes):
            engine.save(store, chunks(2, seed), hints=hints)
        assert len(records(disk)) == 8
        engine.save(store, chunks(2, 3), hints={"last_turn": True})
    with Store(disk=disk, policy=policy, **ON_DISK) as store:
        engine.save(store, chunks(2, 4))
        assert [kept(store, engine, chunks(2, seed)) for seed in range(5)] == [2, 2, 2, 0, 2]
        engine.save(store, chunks(4, 5))
        assert [kept(store, engine, chunks(2, seed)) for seed in range(5)] == [2, 2, 0, 0, 0]


@pytest.mark.parametrize("hints", [{"keep_for": 600}, {"priority": 80}])
def test_a_wish_outlasts_a_restart_and_the_next_turn(disk, engine, hints):
    tokens = chunks(3, 0)
    with Store(disk=disk, **ON_DISK) as store:
        engine.save(store, tokens[: CHUNK + 8], hints=hints)
    with Store(disk=disk, **ON_DISK) as store:
        engine.save(store, tokens)
        flood(store, engine)
        assert kept(store, engine, tokens) == 2


def test_no_process_evicts_a_prefix_that_anothers_tail_needs(disk, engine, policy):
    prefix = chunks(3, 0)
    with Store(disk=disk, policy=policy, **ON_DISK) as one, Store(disk=disk, policy=policy, **ON_DISK) as other:
        engine.save(other, prefix + chunks(3, 1), hints={"priority": 60})
        engine.save(one, prefix)
        engine.save(one, chunks(4, 2))
        assert (kept(one, engine, prefix + chunks(3, 1)), kept(one, engine, chunks(4, 2))) == (6, 2)


def test_a_hybrid_that_is_over_leaves_the_others_whole(policy):
    engine, tokens = Engine(HYBRID), [sequence(32, seed) for seed in range(3)]
    with Store(ram="64KiB", disk="off", chunk_tokens=CHUNK, policy=policy) as store:
        for each in tokens[:2]:
            engine.save(store, each)
        engine.save(store, tokens[1], hints={"last_turn": True})
        engine.save(store, tokens[2])
        assert [engine.fetch(store, [*each, 0]) for each in tokens] == [32, 0, 32]


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"saev": False}, "The nearest is save"),
        ({"save": "no"}, "save: 'no' is not true or false"),
        ({"keep_for": float("nan")}, "keep_for: nan is not a number of seconds"),
        ({"keep_for": True}, "keep_for: True"),
        ({"keep_tokens": 5}, "needs keep_for"),
        ({"priority": 101}, "from 0 to 100"),
        ("save", "not a dictionary"),
    ],
)
def test_a_bad_hint_is_named(engine, hints, message):
    with pytest.raises(SettingsError, match=message):
        engine.keys([1], hints=hints)


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_the_store_gets_the_hits_of_the_replay(tier, disk):
    requests = traffic.documents(600)
    real, replayed, held = eviction_store.compare(requests, tier, 300, "adaptive", disk)
    assert real == pytest.approx(replayed, abs=0.015 if tier == "disk" else 0.01)
    assert real > replay(requests, [held], ["lru"])[0].hit_rate + 0.02


def test_a_chunk_that_finds_no_room_stops_those_after_it_and_not_a_late_one_before_it(disk, engine, monkeypatch):
    tokens, write, refused = chunks(9, 0), SaveTask._write, threading.Event()

    def first_is_late(run, watched, at, *rest):
        if at == 0:
            assert refused.wait(30)
        write(run, watched, at, *rest)
        if run._failed:
            refused.set()

    monkeypatch.setattr(SaveTask, "_write", first_is_late)
    with Store(disk=disk, **ON_DISK) as store:
        engine.save(store, tokens)
        assert kept(store, engine, tokens) == 8


def test_a_writer_that_overtakes_leaves_room_for_the_chunks_before_it(disk):
    keys, size = [digest(str(at)) for at in range(10)], 256 << 10
    headers = [Header("0", (key,), size) for key in keys]
    with contextlib.closing(open_disk(load_settings(disk=disk, **ON_DISK))) as tier:
        writes = list(zip(headers, tier.refresh(headers), strict=True))
        writes[6:] = writes[:5:-1]
        outcomes = [tier.write(header, allocate(size), score) for header, score in writes]
    assert outcomes == [(True, 0)] * 6 + [(False, 0)] * 2 + [(True, 0)] * 2
