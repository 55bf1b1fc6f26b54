"""File systems that are really full, read-only or unmounted. Each case runs in a mount namespace of its own."""

import contextlib
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvkeep import SettingsError, Store, operations
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import ROOT, eventually, flip, records

engine = Engine(FULL)
TOKENS, OTHER = sequence(65), sequence(65, 1)


def opened(disk, **settings):
    return Store(disk=disk, ram=0, chunk_tokens=16, timeout=30, **settings)


def mount(drive, options="size=32m"):
    drive.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", drive], check=True)
    return drive / "kv"


def fill(drive):
    with open(drive / "other", "ab", 0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(1 << 16))


def saved(disk, **settings):
    with opened(disk, **settings) as store:
        engine.save(store, TOKENS)
    return disk


def restart_while_full(drive, *, has_index=True):
    disk = saved(mount(drive), disk_size="8MiB")
    if not has_index:
        (disk / "kvkeep-index-1.sqlite").unlink()
    fill(drive)
    assert operations.status(disk=disk).chunks == 4
    with opened(disk) as store:
        assert engine.fetch(store, TOKENS) == 64
        engine.save(store, OTHER)
        assert engine.fetch(store, TOKENS) == 64
        (drive / "other").unlink()
        eventually(lambda: engine.save(store, OTHER) or engine.fetch(store, OTHER) == 64)
        assert engine.fetch(store, TOKENS) == 64


def restart_while_full_with_no_index(drive):
    restart_while_full(drive, has_index=False)


def first_start_while_full(drive):
    disk = mount(drive)
    fill(drive)
    os.truncate(drive / "other", (drive / "other").stat().st_size - (1 << 20))
    with opened(disk):
        assert operations.status(disk=disk).cap is None
    (drive / "other").unlink()
    assert operations.status(disk=saved(disk)).cap > 3 << 20


def read_only_folder(drive, *, only_records=False):
    disk = saved(mount(drive))
    if only_records:
        (disk / "kvkeep-index-1.sqlite").unlink()
        (disk / "kvkeep-incoming").rmdir()
    mount(drive, "remount,ro")
    with opened(disk, disk_size="1MiB") as store:
        engine.save(store, OTHER)
        assert [engine.fetch(store, tokens) for tokens in (TOKENS, OTHER)] == [64, 0]
        assert (store.stats().faults, store.stats().dropped_saves) == ({}, {})
    with opened([disk, drive.parent / "writable"]) as store:
        engine.save(store, longer := TOKENS[:64] + OTHER)
        assert (engine.fetch(store, longer), len(records(drive.parent / "writable"))) == (128, 4)
    assert (operations.status(disk=disk).chunks, operations.verify(disk=disk).sound) == (4, True)
    assert [found.level for found in operations.doctor(disk=disk) if found.name == "disk"] == ["ok"]
    with pytest.raises(SettingsError, match="Read-only file system"):
        opened(drive / "new")
    with pytest.raises(SettingsError, match="Read-only file system"):
        operations.clear(disk=disk)


def read_only_records(drive):
    read_only_folder(drive, only_records=True)


def read_only_damage(drive):
    disk = saved(mount(drive))
    flip(records(disk)[0], -1)
    mount(drive, "remount,ro")
    with opened(disk) as store:
        assert engine.fetch(store, TOKENS) == 0
        assert store.lookup(engine.keys(TOKENS)) < 64


def unmounted_drive(drive):
    drives = saved([mount(drive), drive.parent / "writable"])
    subprocess.run(["umount", drive], check=True)
    with opened(drives) as store:
        engine.save(store, TOKENS)
        assert (engine.fetch(store, TOKENS), os.listdir(drive)) == (64, [])
        assert "not mounted" in operations.status(disk=drives).drives[0].problem
        mount(drive)
        eventually(lambda: engine.save(store, sequence(65, os.urandom(1)[0])) or records(drive))


CASES = (
    *(restart_while_full, restart_while_full_with_no_index, first_start_while_full),
    *(read_only_folder, read_only_records, read_only_damage, unmounted_drive),
)


@pytest.mark.slow
def test_each_case(tmp_path):
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", "tests.tiers.test_disk_mounts", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, [case.__name__ for case in CASES]), done.stderr


if __name__ == "__main__":
    logging.basicConfig()
    for case in CASES:
        (place := Path(sys.argv[1], case.__name__)).mkdir()
        case(place / "drive")
        print(case.__name__)
