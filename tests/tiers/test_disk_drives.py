"""The disk tier over several folders."""

import errno
import os
import shutil
import threading

import pytest

from kvkeep import SettingsError, Store
from kvkeep.core.tier_stats import TierState
from kvkeep.settings import load_settings
from kvkeep.tiers.disk import tier
from kvkeep.tiers.disk.opening import open_disk
from tests.support.engine import FULL, HYBRID, LARGE, Engine, sequence
from tests.support.faults import eventually, folder_bytes, records

pytestmark = pytest.mark.slow

MIB = 1 << 20
TOKENS = sequence(16 * 12 + 1)


@pytest.fixture
def drives(tmp_path):
    return [tmp_path / name / "kv" for name in "abcd"]


@pytest.fixture
def engine():
    return Engine(FULL)


def opened(drives, **settings):
    return Store(disk=drives, ram=0, chunk_tokens=16, **{"timeout": 30} | settings)


def counts(drives):
    return [len(records(drive)) for drive in drives]


def is_on(fd, drive):
    return os.readlink(f"/proc/self/fd/{fd}").startswith(str(drive))


def loaded_chunks(engine, store, tokens):
    return engine.load(store, tokens, len(tokens) - 1).present[0].sum() // 4


def test_a_prompt_spreads_evenly_is_stored_once_and_hits_in_any_order(drives, engine):
    with opened(drives) as store:
        engine.save(store, TOKENS)
    with opened(drives[::-1]) as store:
        assert engine.fetch(store, TOKENS) == 192
        engine.save(store, TOKENS)
    assert counts(drives) == [3] * 4


def test_short_prompts_spread_too(drives, engine):
    with opened(drives) as store:
        for seed in range(24):
            engine.save(store, sequence(17, seed))
    assert min(counts(drives)) > 1


def test_one_hit_reads_from_all_drives_at_once(drives, engine, monkeypatch):
    together, read = threading.Barrier(4, timeout=10), tier.read_into
    with opened(drives) as store:
        engine.save(store, sequence(65))
        monkeypatch.setattr(tier, "read_into", lambda *arguments: (together.wait(), read(*arguments))[1])
        assert engine.fetch(store, sequence(65)) == 64


@pytest.mark.parametrize("layout", [FULL, HYBRID], ids=["full", "hybrid"])
def test_a_growing_conversation_takes_as_many_records_as_on_one_drive(drives, disk, layout):
    engine = Engine(layout)
    for folders in (drives, disk):
        with opened(folders) as store:
            for length in range(8, 73, 8):
                engine.save(store, TOKENS[:length])
                assert engine.fetch(store, TOKENS[: length + 1]) == length
    assert sorted(path.name for drive in drives for path in records(drive)) == [path.name for path in records(disk)]


def test_a_drive_is_added_with_nothing_lost_and_takes_what_the_full_one_cannot(drives):
    engine, prompts = Engine(LARGE), [sequence(97, seed) for seed in range(4)]
    with opened(drives[0], disk_size="4MiB") as store:
        for tokens in prompts[:2]:
            engine.save(store, tokens)
    with opened(drives[:2], disk_size="4MiB") as store:
        for tokens in prompts:
            engine.save(store, tokens)
        assert [engine.fetch(store, tokens) for tokens in prompts] == [96] * 4
    assert sum(counts(drives)) == 24


def test_the_cap_holds_on_each_and_the_newest_prompts_stay_whole(drives):
    engine = Engine(LARGE)
    with opened(drives[:3], disk_size="2MiB") as store:
        for seed in range(8):
            engine.save(store, sequence(97, seed))
            assert max(map(folder_bytes, drives)) <= 2 * MIB
        assert [engine.fetch(store, sequence(97, seed)) for seed in (0, 6, 7)] == [0, 96, 96]


def test_two_names_of_one_folder_count_once(drives, engine, tmp_path):
    drives[0].mkdir(parents=True)
    (tmp_path / "link").symlink_to(drives[0])
    with opened([drives[0], tmp_path / "link", drives[1]]) as store:
        engine.save(store, TOKENS)
        assert engine.fetch(store, TOKENS) == 192
    assert counts(drives[:2]) == [6, 6]


def replace_by_file(drive):
    shutil.rmtree(drive.parent)
    drive.parent.touch()


@pytest.mark.parametrize("loss", [shutil.rmtree, replace_by_file])
@pytest.mark.parametrize("restart", [False, True])
def test_a_drive_that_vanishes_costs_only_its_own_records(drives, engine, loss, restart):
    with opened(drives) as running:
        engine.save(running, TOKENS)
        loss(drives[1])
        with opened(drives) if restart else running as store:
            assert loaded_chunks(engine, store, TOKENS) == 9
            engine.save(store, TOKENS)
            assert engine.fetch(store, TOKENS) == 192
    assert sum(counts(drives)) == 12


def test_the_copies_that_were_saved_while_a_drive_was_away_go_once_it_is_back(drives, engine):
    for folders in (drives, drives[1:], drives):
        with opened(folders) as store:
            engine.save(store, TOKENS)
            assert engine.fetch(store, TOKENS) == 192
    assert sum(counts(drives)) == 12


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.EROFS])
def test_the_others_take_what_one_drive_fails_to_write(drives, engine, monkeypatch, caplog, code):
    def write(fd, buffers, write=tier.write_all):
        if is_on(fd, drives[2]):
            raise OSError(code, os.strerror(code))
        write(fd, buffers)

    monkeypatch.setattr(tier, "write_all", write)
    with opened(drives) as store:
        engine.save(store, TOKENS)
        assert engine.fetch(store, TOKENS) == 192
        assert not store.stats().dropped_saves
    assert caplog.text.count(str(drives[2])) == 1


@pytest.mark.slow
def test_a_drive_that_hangs_holds_up_no_other_and_is_used_again_afterwards(drives, engine, monkeypatch):
    over = threading.Event()

    def read(fd, buffer, read=tier.read_into):
        assert not is_on(fd, drives[0]) or over.wait(60)
        return read(fd, buffer)

    with opened(drives, timeout=2) as store:
        engine.save(store, TOKENS)
        monkeypatch.setattr(tier, "read_into", read)
        try:
            eventually(lambda: loaded_chunks(engine, store, TOKENS) == 9)
            eventually(lambda: engine.save(store, sequence(129, 1)) or engine.fetch(store, sequence(129, 1)) == 128)
        finally:
            over.set()
        eventually(lambda: engine.fetch(store, TOKENS) == 192)


def test_a_mistake_in_the_list_is_refused_by_name(drives):
    with pytest.raises(SettingsError, match=f"{__file__} is not a folder"):
        opened([drives[0], __file__])


def test_the_stats_are_sums_and_tell_of_a_failed_drive(drives, engine):
    with opened(drives, disk_size="4MiB") as store:
        engine.save(store, TOKENS)
    striped = open_disk(load_settings(disk=drives, timeout=30))
    state, used, cap = striped.stats()
    assert (state, cap) == (TierState.OK, 16 * MIB)
    assert sum(map(os.path.getsize, records(drives[0].parents[1]))) < used < 2 * MIB
    replace_by_file(drives[0])
    striped.recall("anything")
    assert striped.stats().state == TierState.DEGRADED
    striped.close()


def test_a_cap_that_the_drive_cannot_hold_is_warned_of(drives, tmp_path, caplog):
    most = shutil.disk_usage(tmp_path).free * 3 // 4
    opened(drives[0], disk_size=most).close()
    assert not caplog.text
    opened(drives[:2], disk_size=most).close()
    assert f"in each of {drives[0]}, {drives[1]}." in caplog.text
    opened(drives[2], disk_size="900TiB").close()
    assert "disk_size is 900 TiB, but the drive has room for only" in caplog.text
