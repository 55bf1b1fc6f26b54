"""Long chores run in short steps, in the background."""

import logging
import os
import threading

import pytest

from kvkeep import SettingsError, Store
from kvkeep.tiers.disk import folder_manager, recovery
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.disk.index import Index
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import Stall, eventually, folder_bytes, records

MIB = 1 << 20
PROMPTS = [sequence(16 * 40 + 1, seed) for seed in range(4)]
NEW = sequence(33, 9)


def opened(disk, **settings):
    return Store(disk=disk, ram=0, chunk_tokens=16, timeout=30, **settings)


@pytest.fixture
def engine(disk, monkeypatch):
    """It has saved 160 records, which are many steps."""
    monkeypatch.setattr(recovery, "_BATCH", 8)
    monkeypatch.setattr(folder_manager, "_STEP_RECORDS", 8)
    engine = Engine(FULL)
    with opened(disk, disk_size="2MiB") as store:
        for tokens in PROMPTS:
            engine.save(store, tokens)
    return engine


def test_requests_go_on_while_a_lost_index_is_rebuilt(disk, engine, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvkeep")
    Folder(disk).index.unlink()
    with Stall(monkeypatch, recovery, "_header") as stall:
        store = opened(disk)
        assert stall.reached.wait(30)
        assert "in the background: it lacks 160 records" in caplog.text
        engine.save(store, NEW)
        assert [engine.fetch(store, tokens) for tokens in (NEW, PROMPTS[0])] == [32, 0]
        engine.save(store, sequence(16 * 60 + 1, 10))
        assert folder_bytes(disk) <= 2 * MIB
    with store:
        eventually(lambda: "Rebuilt the index" in caplog.text)
        assert engine.fetch(store, PROMPTS[-1]) == 640


def test_a_running_store_finishes_the_rebuild_of_one_that_has_closed(disk, engine, monkeypatch):
    with opened(disk) as running:
        Folder(disk).index.unlink()
        with monkeypatch.context() as patch:
            patch.setattr(folder_manager, "rebuild", lambda *_: ())
            opened(disk).close()
        engine.save(running, NEW)
        eventually(lambda: [engine.fetch(running, tokens) for tokens in PROMPTS] == [640] * 4)


@pytest.mark.parametrize("is_running", [False, True])
def test_a_lower_cap_is_reached_in_bounded_steps(disk, engine, monkeypatch, is_running):
    removers, remove = [], Index.remove

    def counted(index, name):
        if name in old:
            removers.append((index, threading.current_thread().name))
        remove(index, name)

    old = Folder(disk).record_names()
    monkeypatch.setattr(Index, "remove", counted)
    with opened(disk, disk_size="2MiB" if is_running else "1MiB") as store:
        (disk / "kvkeep-cap").write_text(f"{MIB}\n")
        engine.save(store, NEW)
        eventually(lambda: folder_bytes(disk) <= MIB)
        assert [engine.fetch(store, tokens) for tokens in (NEW, PROMPTS[-1])] == [32, 640]
    assert max(map(removers.count, removers)) == 8
    assert sum(thread == "kvkeep-disk-upkeep" for _, thread in removers) > len(removers) / 2
    assert len(records(disk)) > 70


def test_the_longest_path_hits_and_a_longer_one_is_refused(tmp_path):
    def folder(length):
        parent = tmp_path / ("é" * 100) / ("d" * 150)
        return parent / ("k" * (length - len(os.fsencode(parent)) - 1))

    engine = Engine(FULL)
    with opened(folder(482)) as store:
        engine.save(store, NEW)
        assert engine.fetch(store, NEW) == 32
    folder(483).mkdir()
    (tmp_path / "short").symlink_to(folder(483))
    for disk in (folder(483), tmp_path / "short", [folder(482), folder(483)], tmp_path / ("x" * 300)):
        with pytest.raises(SettingsError, match="too long"):
            opened(disk)
