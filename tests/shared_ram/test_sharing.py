"""Stores that name one `ram_folder`. The tier has room for eight chunks of the `LARGE` layout."""

import os
import random
import shutil
import time

import pytest

from kvkeep.core.stamps import tenant_mark
from kvkeep.eviction import POLICIES
from kvkeep.tiers.sealed.key import write_key
from kvkeep.tiers.shared_ram import contents
from kvkeep.tiers.shared_ram.file import NAME
from tests.support.engine import FULL, HYBRID, LARGE, Engine, page_bytes, sequence
from tests.support.faults import eventually, records

CHUNK = 256 << 10


def chunks(count, seed):
    return sequence(count * 16, seed)


def kept(store, engine, tokens, **options):
    return engine.fetch(store, [*tokens, 0], **options) // 16


def memory(folder):
    return os.stat(folder / NAME).st_blocks * 512


@pytest.mark.parametrize("layout", [FULL, HYBRID], ids=["full", "hybrid"])
def test_what_one_store_saves_another_hits_from_ram_also_after_the_first_has_gone(open_store, layout):
    engine, tokens = Engine(layout), sequence(73)
    with open_store() as first:
        engine.save(first, tokens)
    other = open_store()
    assert engine.fetch(other, tokens) == 72
    stats = other.stats()
    assert (stats.hit_tokens, stats.jobs, stats.leases) == ({"ram": 72}, 0, 0)
    assert engine.load(other, tokens, 72, held=24).tiers == ("ram",)


def test_shared_bytes_are_held_once_and_all_models_have_one_cap(open_store):
    one, other, engine, small = open_store(), open_store(), Engine(LARGE, 64), Engine(FULL)
    engine.save(one, chunks(3, 0))
    request = engine.start_save(other, chunks(3, 0) + chunks(1, 1))
    assert other.flush()
    assert [span.run for span in request.ticket.sources] == [range(12, 16)]
    assert (other.stats().saved_bytes, one.stats().ram_bytes) == ({"ram": CHUNK}, 4 * CHUNK)
    engine.save(one, chunks(4, 2))
    small.save(other, chunks(2, 3))
    assert (other.stats().evictions["ram"], kept(one, small, chunks(2, 3))) == (1, 2)
    assert one.stats().ram_bytes == 7 * CHUNK + 2 * 4096


def test_a_longer_chunk_replaces_the_tail_that_another_store_saved(open_store):
    one, other, engine, tokens = open_store(), open_store(), Engine(LARGE, 64), chunks(2, 0)
    engine.save(one, tokens[:24])
    engine.save(other, tokens)
    assert (one.stats().ram_bytes, engine.fetch(one, tokens[:25]), kept(one, engine, tokens)) == (2 * CHUNK, 24, 2)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_hit_in_one_store_keeps_a_chunk_from_eviction_by_another(open_store, policy):
    one, other, engine = open_store(policy=policy), open_store(policy=policy), Engine(LARGE, 64)
    engine.save(one, chunks(4, 0))
    engine.save(one, chunks(4, 1))
    assert kept(other, engine, chunks(4, 0)) == 4
    if policy == "arc":  # Its lists follow the journal alone, which hears of a hit with the request's save.
        engine.save(other, chunks(4, 0))
    engine.save(one, chunks(3, 2))
    assert kept(one, engine, chunks(4, 0)) == 4


@pytest.mark.parametrize("is_late", [False, True], ids=["running", "started later"])
def test_a_store_honours_the_hints_that_another_was_given(open_store, is_late):
    one, other, engine = open_store(), None if is_late else open_store(), Engine(LARGE, 64)
    for seed, hints in enumerate([{"keep_for": 600}, {"priority": 60}, {}, {}]):
        engine.save(one, chunks(2, seed), hints=hints)
    other = other or open_store()
    engine.save(other, chunks(4, 4))
    assert [kept(other, engine, chunks(2, seed)) for seed in range(5)] == [2, 2, 0, 0, 2]


def test_the_disk_gets_what_was_in_ram_already_and_its_hits_return_to_ram(open_store, disk, ram_folder):
    engine, tokens, store = Engine(HYBRID), sequence(64), open_store(disk=disk)
    engine.save(open_store(), tokens)
    engine.save(open_store(), tokens[:40])
    engine.save(store, tokens[:40])  # Its last chunks lie inside longer ones.
    assert set(store.stats().saved_bytes) == {"disk"}
    contents.clear(ram_folder)
    assert engine.load(store, tokens, 40).tiers == ("disk",)
    engine.save(store, tokens[:40])
    assert engine.load(store, tokens, 40).tiers == ("ram",)


def test_what_finds_no_room_goes_to_the_disk_or_is_counted(open_store, disk):
    alone, backed, engine = open_store(), open_store(disk=disk), Engine(LARGE, 64)
    engine.save(alone, chunks(10, 0))
    assert (kept(alone, engine, chunks(10, 0)), alone.stats().dropped_saves) == (8, {"no_room": 1})
    engine.save(backed, chunks(10, 0))
    assert (len(records(disk)), backed.stats().dropped_saves) == (10, {})
    assert engine.load(backed, chunks(10, 0), 160).tiers == ("ram", "disk")


def test_stores_with_different_keys_share_no_hits(open_store, tmp_path, disk):
    engine = Engine(FULL)
    for name in "ab":
        write_key(tmp_path / name)
    engine.save(open_store(key_file=tmp_path / "a", disk=disk), chunks(2, 0))
    stores = open_store(key_file=tmp_path / "a"), open_store(key_file=tmp_path / "b"), open_store()
    assert [kept(store, engine, chunks(2, 0)) for store in stores] == [2, 0, 0]
    assert kept(open_store(key_file=tmp_path / "a", disk=disk, ram=0), engine, chunks(2, 0)) == 2


class Pinner:
    def __init__(self):
        self.ranges = {}

    def pin(self, address, size):
        self.ranges[address] = size

    def unpin(self, address, size):
        assert self.ranges.pop(address) == size


def test_a_load_copies_straight_from_the_file_and_that_is_pinned(open_store, ram_folder, monkeypatch):
    pinner, seen = Pinner(), []
    engine, store = Engine(LARGE, 64, pinner=pinner), open_store()
    Engine(LARGE, 64).save(open_store(), chunks(2, 0))
    to_device = engine.device.to_device
    monkeypatch.setattr(engine.device, "to_device", lambda moves: (seen.extend(moves), to_device(moves)))
    assert kept(store, engine, chunks(2, 0)) == 2
    store.wait_for_pinning()
    with open("/proc/self/maps") as maps:
        inode = str(os.stat(ram_folder / NAME).st_ino)
        mapped = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if line.split()[4] == inode]
    assert len(seen) == 2
    for address in (move.chunk.ctypes.data for move in seen):
        assert any(start <= address < stop for start, stop in mapped)
        assert any(start <= address <= start + size - CHUNK for start, size in pinner.ranges.items())
    contents.clear(ram_folder)
    eventually(lambda: not pinner.ranges)


@pytest.mark.parametrize("how", ["clear", "delete"])
def test_stores_go_on_sharing_after_the_tier_is_taken_away(open_store, ram_folder, how):
    one, other, engine = open_store(), open_store(), Engine(LARGE, 64)
    engine.save(one, chunks(8, 0))
    with open(ram_folder / NAME) as old:
        if how == "clear":
            before = memory(ram_folder)
            assert contents.clear(ram_folder) == [CHUNK] * 8
            assert os.fstat(old.fileno()).st_blocks * 512 <= before - 8 * CHUNK
        else:
            shutil.rmtree(ram_folder)
    assert kept(other, engine, chunks(8, 0)) == 0
    engine.save(other, chunks(2, 1))
    assert kept(one, engine, chunks(2, 1)) == 2
    assert contents.survey(ram_folder).cap == 8 * CHUNK


@pytest.mark.parametrize("is_running", [True, False])
def test_an_erased_tenant_misses_and_its_bytes_are_gone(open_store, ram_folder, is_running):
    store, engine, tokens = open_store(), Engine(LARGE, 64), {"a": chunks(3, 0), "b": chunks(2, 1)}
    for salt, own in tokens.items():
        engine.save(store, own, salt=salt, model=f"model {salt}")
    if not is_running:
        store.close()
    assert contents.erase(ram_folder, lambda stamp, _: stamp.tenant == tenant_mark("a"), True) == [CHUNK] * 3
    assert contents.erase(ram_folder, lambda stamp, _: stamp.tenant == tenant_mark("a")) == [CHUNK] * 3
    data = (ram_folder / NAME).read_bytes()
    assert [page_bytes(LARGE, own, 0, 0).tobytes()[:64] in data for own in tokens.values()] == [False, True]
    stamp = engine.keys([], salt="b", model="model b").stamp
    assert [chunk[:2] for chunk in contents.survey(ram_folder).chunks] == [(stamp, CHUNK)] * 2
    store = store if is_running else open_store()
    assert [kept(store, engine, own, salt=salt) for salt, own in tokens.items()] == [0, 2]
    engine.save(store, chunks(6, 2))
    assert (store.stats().ram_bytes, store.stats().evictions["ram"]) == (8 * CHUNK, 0)


def test_chunks_past_max_age_go_though_they_are_used(open_store, ram_folder, monkeypatch):
    store, engine, clock = open_store(max_age="1h"), Engine(FULL), time.time
    engine.save(store, chunks(2, 0))
    monkeypatch.setattr(time, "time", lambda: clock() + 3000)
    engine.save(store, chunks(3, 1))
    assert kept(store, engine, chunks(2, 0)) == 2
    monkeypatch.setattr(time, "time", lambda: clock() + 4000)
    eventually(lambda: len(contents.survey(ram_folder).chunks) == 3)
    assert (kept(store, engine, chunks(2, 0)), kept(store, engine, chunks(3, 1))) == (0, 3)
    store.close()
    monkeypatch.setattr(time, "time", lambda: clock() + 8000)
    assert kept(open_store(max_age="1h"), engine, chunks(3, 1)) == 0


@pytest.mark.parametrize("policy", POLICIES)
def test_random_traffic_of_three_stores_gives_no_wrong_byte_and_loses_no_room(open_store, ram_folder, policy):
    stores, rng = [open_store(ram="160KiB", policy=policy) for _ in range(3)], random.Random(0)
    engines, prompts, hits = [Engine(FULL), Engine(HYBRID)], [sequence(8)], 0
    for _ in range(120):
        store, engine = rng.choice(stores), rng.choice(engines)
        prompts.append(rng.choice(prompts[-6:])[: rng.randrange(90)] + sequence(rng.randrange(1, 30), rng.randrange(9)))
        hints = rng.choice([{}] * 6 + [{"last_turn": True}, {"save": False}, {"priority": 40}])
        hits += engine.fetch(store, prompts[-1], hints=hints) > 0
        engine.start_save(store, prompts[-1], hints=hints)
        if rng.random() < 0.7:
            assert store.flush()
    assert all(store.flush() and not store.stats().faults["error"] for store in stores)
    assert hits > 20
    engines[0].save(stores[0], chunks(40, 99), hints={"priority": 100})
    assert kept(stores[1], engines[0], chunks(40, 99)) == 40
