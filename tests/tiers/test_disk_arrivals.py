"""Records that are copied into the folder of a running store."""

import os
import shutil

import pytest

from kvkeep import Store
from kvkeep.tiers.disk import arrivals, folder_manager
from kvkeep.tiers.disk.folder import Folder
from tests.support.engine import FULL, LARGE, Engine, sequence
from tests.support.faults import eventually, folder_bytes, records

OURS, THEIRS = sequence(65), sequence(65, 1)


def opened(disk, **settings):
    return Store(disk=disk, ram=0, chunk_tokens=16, timeout=30, **settings)


@pytest.fixture
def engine():
    return Engine(FULL)


@pytest.fixture
def source(tmp_path, engine):
    with opened(tmp_path / "source") as store:
        engine.save(store, THEIRS)
    return tmp_path / "source"


@pytest.fixture
def store(disk, engine, monkeypatch):
    monkeypatch.setattr(folder_manager, "_ARRIVAL_SECONDS", 30)
    with opened(disk) as store:
        engine.save(store, OURS)
        assert engine.fetch(store, THEIRS) == 0
        yield store


def as_rsync_does(path, target):
    os.rename(shutil.copy(path, f"{target}.x1Y2"), target)


@pytest.mark.parametrize("bring", [shutil.copy, shutil.copy2, os.link, os.rename, as_rsync_does])
def test_the_next_lookup_finds_them(store, engine, source, disk, bring):
    for path in records(source):
        bring(path, Folder(disk).records / path.name)
    assert [engine.fetch(store, tokens) for tokens in (THEIRS, OURS)] == [64, 64]


@pytest.mark.parametrize("written", [0, 100, 5000])
def test_a_copy_under_way_is_left_to_end(store, engine, source, disk, written):
    first, *others = records(source)
    for path in others:
        shutil.copy(path, Folder(disk).records)
    with open(Folder(disk).records / first.name, "wb", 0) as file:
        file.write(first.read_bytes()[:written])
        assert engine.fetch(store, THEIRS) < 64
        file.write(first.read_bytes()[written:])
    assert (engine.fetch(store, THEIRS), store.stats().faults) == (64, {})


@pytest.mark.parametrize("removal", [shutil.rmtree, lambda path: path.rename(path.with_name("old"))])
def test_the_folder_of_records_may_be_replaced(store, engine, source, disk, removal):
    removal(Folder(disk).records)
    assert engine.fetch(store, THEIRS) == 0
    shutil.copytree(Folder(source).records, Folder(disk).records)
    assert engine.fetch(store, THEIRS) == 64


@pytest.mark.parametrize("bring", [shutil.copy2, as_rsync_does])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_whole_folder_may_be_copied_over_it_with_its_index(store, engine, source, disk, is_restarted, bring):
    if is_restarted:
        store.close()
    with opened(disk) if is_restarted else store as running:
        assert engine.fetch(running, OURS) == 64
        shutil.copytree(source, disk, copy_function=bring, dirs_exist_ok=True)
        assert [engine.fetch(running, tokens) for tokens in (THEIRS, OURS)] == [64, 64]
        engine.save(running, sequence(65, 2))
    with opened(disk) as later:
        assert [engine.fetch(later, sequence(65, seed)) for seed in range(3)] == [64] * 3


def test_they_are_found_when_the_kernel_has_dropped_events(store, engine, source, disk, monkeypatch):
    shutil.copytree(Folder(source).records, Folder(disk).records, dirs_exist_ok=True)
    with monkeypatch.context() as patch:
        patch.setattr(arrivals, "_events", lambda fd, read=arrivals._events: list(read(fd)) and [(0x4000, 0, b"")])
        assert engine.fetch(store, THEIRS) == 64


def test_they_are_found_on_any_of_several_drives(engine, source, disk, tmp_path):
    with opened([tmp_path / "first", disk]) as store:
        shutil.copytree(Folder(source).records, Folder(disk).records, dirs_exist_ok=True)
        eventually(lambda: engine.fetch(store, THEIRS) == 64)


def test_they_count_towards_the_cap(disk, tmp_path):
    engine = Engine(LARGE)
    with opened(tmp_path / "source") as other:
        engine.save(other, sequence(257))
    with opened(disk, disk_size="2MiB") as store:
        shutil.copytree(Folder(tmp_path / "source").records, Folder(disk).records, dirs_exist_ok=True)
        store.lookup(engine.keys(OURS))
        eventually(lambda: 1 << 20 < folder_bytes(disk) <= 2 << 20)


def test_what_engines_save_costs_no_such_work(store, engine, disk, monkeypatch):
    calls = []
    monkeypatch.setattr(folder_manager, "admit", lambda *arguments: calls.append(arguments) or ())
    with opened(disk) as other:
        engine.save(other, THEIRS)
        assert (engine.fetch(store, THEIRS), calls) == (64, [])
