"""The cap, the files and the index."""

import contextlib
import shutil
import sqlite3
import stat

import pytest

from kvkeep import SettingsError, Store
from tests.support.engine import LARGE, Engine, sequence
from tests.support.faults import folder_bytes, records

MIB = 1 << 20


@pytest.fixture
def engine():
    return Engine(LARGE)


def opened(disk, **settings):
    return Store(disk=disk, ram=0, chunk_tokens=16, **settings)


def test_the_cap_holds_and_the_least_recent_tail_goes_first(disk, engine):
    a, b, c = (sequence(97, seed) for seed in range(3))  # Six chunks each; the cap has room for 14.
    with opened(disk, disk_size="4MiB") as store:
        engine.save(store, a)
        engine.save(store, b)
        assert engine.fetch(store, a) == 96
        engine.save(store, c)
        assert folder_bytes(disk) <= 4 * MIB
        assert [engine.fetch(store, tokens) for tokens in (a, b, c)] == [96, 32, 96]
        assert store.stats().evictions["disk"] == 4


def test_a_hit_in_ram_counts_as_a_use_on_disk(disk, engine):
    a, b, c = (sequence(97, seed) for seed in range(3))
    with Store(disk=disk, disk_size="4MiB", chunk_tokens=16) as store:
        engine.save(store, a)
        engine.save(store, b)
        assert engine.load(store, a, 96).tiers == ("ram",)
        engine.save(store, c)
    with opened(disk) as store:
        assert [engine.fetch(store, tokens) for tokens in (a, b)] == [96, 32]


def test_a_sequence_longer_than_the_cap_keeps_its_start(disk, engine):
    with opened(disk, disk_size="2MiB") as store:
        engine.save(store, sequence(400))
        assert folder_bytes(disk) <= 2 * MIB
        assert engine.fetch(store, sequence(400)) >= 64
        assert store.stats().dropped_saves == {"no_room": 1}


def test_the_folder_remembers_its_cap_until_a_value_replaces_it(disk, engine, caplog):
    opened(disk, disk_size="4MiB").close()
    with opened(disk) as running:
        for seed in range(4):
            engine.save(running, sequence(97, seed))
        assert 3 * MIB < folder_bytes(disk) <= 4 * MIB
        assert not caplog.text
        with opened(disk, disk_size="2MiB") as store:
            assert "is now 2 MiB; it was 4 MiB" in caplog.text
            assert folder_bytes(disk) <= 2 * MIB
            assert engine.fetch(store, sequence(97, 3)) == 96
        engine.save(running, sequence(200, 9))
        assert folder_bytes(disk) <= 2 * MIB


def test_a_new_folder_gets_a_tenth_of_the_free_space(disk, tmp_path):
    opened(disk).close()
    assert int((disk / "kvkeep-cap").read_text()) == pytest.approx(shutil.disk_usage(tmp_path).free / 10, rel=0.05)


def test_only_the_owner_can_read_anything(disk, engine):
    with opened(disk) as store:
        engine.save(store, sequence(40))
        modes = {stat.S_IMODE(path.stat().st_mode) for path in (disk, *disk.rglob("*"))}
    assert modes == {0o700, 0o600}


def test_a_longer_tail_supersedes_a_shorter_one(disk, engine):
    with opened(disk) as store:
        for length in (4, 8, 12, 8):
            engine.save(store, sequence(40)[:length])
        assert len(records(disk)) == 1
        assert engine.fetch(store, sequence(40)) == 12


def test_records_serve_a_store_with_another_chunk_size(disk, engine):
    with opened(disk) as store:
        engine.save(store, sequence(100))
    before = records(disk)
    with Store(disk=disk, ram=0, chunk_tokens=40) as store:
        assert engine.fetch(store, sequence(100)) == 96
        engine.save(store, sequence(100))
    assert records(disk) == before


def test_odd_folder_names_work_and_other_files_are_left_alone(tmp_path, engine):
    disk = tmp_path / 'it\'s 100% [mine]?mode=ro#\u00e9 "x";'
    theirs = [disk / "model.safetensors", disk / "kvkeep-records" / "notes.txt"]
    theirs[1].parent.mkdir(parents=True)
    for path in theirs:
        path.write_text("theirs")
    with opened(disk, disk_size="2MiB") as store:
        for seed in range(3):
            engine.save(store, sequence(81, seed))
        assert engine.fetch(store, sequence(81, 2)) == 80
    assert [path.read_text() for path in theirs] == ["theirs", "theirs"]


def drop_table(index):
    with contextlib.closing(sqlite3.connect(index)) as connection:
        connection.execute("DROP TABLE pointers")


@pytest.mark.parametrize(
    "damage",
    [
        lambda index: index.unlink(),
        lambda index: index.write_bytes(b""),
        lambda index: index.write_bytes(b"junk" * 5000),
        lambda index: index.write_bytes(index.read_bytes()[:4096].ljust(index.stat().st_size, b"\x07")),
        drop_table,
    ],
    ids=["deleted", "emptied", "overwritten", "pages overwritten", "table dropped"],
)
def test_the_index_is_rebuilt_from_the_files(disk, engine, damage):
    with opened(disk, disk_size="4MiB") as store:
        engine.save(store, sequence(97))
    damage(disk / "kvkeep-index-1.sqlite")
    with opened(disk) as store:
        assert engine.fetch(store, sequence(97)) == 96
        engine.save(store, sequence(400, 1))
        assert folder_bytes(disk) <= 4 * MIB


def test_records_that_were_copied_in_are_adopted(disk, tmp_path, engine):
    opened(disk).close()
    with opened(tmp_path / "other") as store:
        engine.save(store, sequence(33))
    for path in records(tmp_path / "other"):
        shutil.copy(path, disk / "kvkeep-records")
    with opened(disk) as store:
        assert engine.fetch(store, sequence(33)) == 32


@pytest.mark.parametrize("victim", ["", "kvkeep-records", "kvkeep-incoming"])
def test_a_running_store_outlives_the_removal_of_its_folders(disk, engine, victim):
    with opened(disk, disk_size="4MiB") as store:
        engine.save(store, sequence(33))
        shutil.rmtree(disk / victim)
        engine.fetch(store, sequence(33))
        engine.save(store, sequence(33, 1))
        assert engine.fetch(store, sequence(33, 1)) == 32
    assert int((disk / "kvkeep-cap").read_text()) == 4 * MIB


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_record_of_a_newer_format_is_a_miss_and_is_left_alone(disk, engine, rebuilt):
    with opened(disk, disk_size="2MiB") as store:
        engine.save(store, sequence(17))
    (path,) = records(disk)
    newer = path.read_bytes().replace(b'"format":"1"', b'"format":"2"').replace(b'"padding"', b'"stuffed"')
    path.write_bytes(newer)
    if rebuilt:
        (disk / "kvkeep-index-1.sqlite").unlink()
    with opened(disk) as store:
        assert engine.fetch(store, sequence(17)) == 0
        assert store.lookup(engine.keys(sequence(17))) == 0
        engine.save(store, sequence(17))
        engine.save(store, sequence(400, 1))
        assert "damaged" not in store.stats().faults
        assert folder_bytes(disk) <= 2 * MIB
    assert path.read_bytes() == newer


def test_a_file_is_refused_as_the_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", tmp_path / "file" / "kv"):
        with pytest.raises(SettingsError, match=r"disk: .*(not a folder|Not a directory)"):
            opened(path)


def test_a_network_folder_is_refused_unless_it_is_only_the_default(disk, engine, monkeypatch, caplog):
    monkeypatch.setattr("kvkeep.tiers.disk.opening.network_filesystem", lambda _: "nfs4")
    with pytest.raises(SettingsError, match=r"disk: .*network file system \(nfs4\)"):
        opened(disk)
    with Store() as store:
        engine.save(store, sequence(33))
        assert engine.fetch(store, sequence(33)) == 32
        assert not store.settings.folders[0].exists()
    assert "Going without a disk tier" in caplog.text
