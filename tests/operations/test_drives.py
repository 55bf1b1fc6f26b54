"""The commands over several folders, and `status` of a large one."""

import contextlib
import json
import shutil
import sqlite3

import pytest

from kvkeep import Store, operations
from kvkeep.operations import inventory
from kvkeep.tiers.disk.folder import Folder
from tests.support.engine import sequence
from tests.support.faults import eventually, flip, records


@pytest.fixture
def drives(tmp_path, engine, kvkeep, monkeypatch):
    """Each has two chunks of `org/big`, and one has a chunk of `small`."""
    drives = [tmp_path / "a", tmp_path / "b,c:d"]
    with Store(disk=drives, disk_size="8MiB", ram=0, chunk_tokens=16, timeout=30) as store:
        engine.save(store, sequence(65), model="org/big")
        engine.save(store, sequence(17, 1), model="small")
    monkeypatch.setenv("KVKEEP_DISK", json.dumps(list(map(str, drives))))
    return drives


def test_status_sums_the_folders_and_lists_each(kvkeep, drives):
    found = json.loads(kvkeep("status", "--json", "--disk", str(drives[1]), "--disk", str(drives[0]))[1])
    assert (found["chunks"], found["cap"], [kept["chunks"] for kept in found["models"]]) == (5, 16 << 20, [4, 1])
    each = [(str(drive), len(records(drive))) for drive in drives[::-1]]
    assert [(drive["folder"], drive["chunks"]) for drive in found["drives"]] == each
    assert kvkeep("status")[1].splitlines()[2] == "In all: 5 chunks (40 KiB)."


def test_verify_and_clear_reach_every_folder(kvkeep, drives):
    assert operations.clear("small").chunks == 1
    for drive in drives:
        flip(records(drive)[0], -1)
    found = operations.verify(repair=True)
    assert (found.checked, found.damaged, found.sound) == (4, 2, True)
    assert kvkeep("clear", "--yes")[1] == f"Removed 2 chunks (16 KiB) from {drives[0]}, {drives[1]}.\n"


def test_a_failed_drive_is_named_and_the_others_are_looked_after(kvkeep, drives):
    shutil.rmtree(drives[0])
    drives[0].touch()
    left = len(records(drives[1]))
    assert (operations.status().chunks, operations.verify().checked) == (left, left)
    for arguments, expected in (["status"], 0), (["verify"], 1), (["doctor"], 1), (["clear", "--yes"], 2):
        code, out, err = kvkeep(*arguments)
        assert code == expected
        assert f"{drives[0]} is not a folder" in out + err or f"{drives[0]} cannot be used" in out
    assert not records(drives[1])


def test_doctor_checks_each_folder_and_notices_that_they_share_a_drive(drives):
    findings = operations.doctor()
    assert [found.detail.partition(": ")[0] for found in findings if found.name == "disk space"] == [*map(str, drives)]
    assert [found.level for found in findings if found.name == "drives"] == ["warning"]


@pytest.fixture
def reads(monkeypatch):
    """Makes every folder count as large, and lists the headers that are read."""
    names, read = [], Folder.read_header
    monkeypatch.setattr(inventory, "_FEW_RECORDS", 0)
    monkeypatch.setattr(Folder, "read_header", lambda *both, **more: names.append(both[1]) or read(*both, **more))
    return names


def summary(disk):
    found = operations.status(disk=disk)
    assert (found.chunks, found.bytes) == (len(records(disk)), 8192 * len(records(disk)))
    return {kept.model: kept.chunks for kept in found.models}


def test_status_of_a_large_folder_reads_one_header_for_each_model(store, disk, reads):
    assert (summary(disk), len(reads)) == ({"org/big": 4, "/models/small": 2}, 2)


def test_status_follows_the_files_where_the_index_differs(store, engine, disk, tmp_path, reads):
    store.close()
    with Store(disk=tmp_path / "other", ram=0) as other:
        engine.save(other, sequence(17, 2), model="copied")
    next(path for path in records(disk) if b"org/big" in path.read_bytes()).unlink()
    shutil.copy(*records(tmp_path / "other"), Folder(disk).records)
    expected = {"org/big": 3, "/models/small": 2, "copied": 1}
    assert (summary(disk), len(reads)) == (expected, 3)
    Folder(disk).index.write_bytes(b"junk" * 5000)
    assert summary(disk) == expected


def test_an_engine_labels_the_index_of_the_first_release(store, disk, reads):
    store.close()
    with contextlib.closing(sqlite3.connect(Folder(disk).index)) as index:
        index.executescript("DROP TRIGGER unlabelled; DROP TABLE labels; PRAGMA user_version = 1")
    expected = {"org/big": 4, "/models/small": 2}
    assert (summary(disk), len(reads)) == (expected, 6)
    with Store(disk=disk, ram=0):
        eventually(lambda: reads.clear() or (summary(disk), len(reads)) == (expected, 2))
