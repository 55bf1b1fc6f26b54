"""`max_age` in RAM and on disk. The pools' tests have their own."""

import os
import shutil
import time

import pytest

from kvkeep import SettingsError, Store
from kvkeep.settings import load_settings
from kvkeep.tiers.disk import folder_manager
from kvkeep.tiers.sealed.key import write_key
from tests.compatibility.test_format_1 import FOLDER
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import eventually, records

SMALL = {"chunk_tokens": 16, "timeout": 30}
OLD, NEW = sequence(33), sequence(33, 1)


@pytest.fixture
def pass_minutes(monkeypatch):
    def advance(minutes):
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 60 * minutes)

    return advance


@pytest.mark.parametrize("kind", ["ram", "shared", "disk", "drives", "sealed"])
def test_a_chunk_goes_at_its_age_however_often_it_is_used(kind, tmp_path, ram_folder, pass_minutes):
    write_key(tmp_path / "key")
    settings = {
        "ram": {"ram": "1MiB", "disk": "off"},
        "shared": {"ram": "1MiB", "disk": "off", "ram_folder": ram_folder},
        "disk": {"ram": 0, "disk": tmp_path},
        "drives": {"ram": "1MiB", "disk": [tmp_path / "a", tmp_path / "b"]},
        "sealed": {"ram": 0, "disk": tmp_path, "key_file": tmp_path / "key"},
    }[kind]
    engine, on_disk = Engine(FULL), 2 * (settings["disk"] != "off")
    with Store(max_age="1h", **settings, **SMALL) as store:
        engine.save(store, OLD, hints={"keep_for": "1d"})
        pass_minutes(50)
        assert engine.fetch(store, OLD) == 32
        engine.save(store, OLD)
        engine.save(store, NEW)
        pass_minutes(20)
        eventually(lambda: len(records(tmp_path)) == on_disk)
        eventually(lambda: not store.lookup(engine.keys(OLD)))
        assert engine.fetch(store, NEW) == 32


def test_it_reaches_what_was_saved_without_it_and_by_the_first_release(disk, pass_minutes, monkeypatch):
    monkeypatch.setattr(folder_manager, "_STEP_RECORDS", 1)  # So that some are left to the background.
    shutil.copytree(FOLDER, disk)
    for path in records(disk):
        os.utime(path, (time.time() - 7200,) * 2)
    pass_minutes(-120)
    with Store(disk=disk, **SMALL) as store:
        Engine(FULL).save(store, OLD)
        pass_minutes(120)
        Engine(FULL).save(store, NEW)
    with Store(disk=disk, max_age=3600, **SMALL) as store:
        eventually(lambda: len(records(disk)) == 2)
        assert [Engine(FULL).fetch(store, tokens) for tokens in (OLD, NEW)] == [0, 32]


def test_it_is_a_duration_or_off():
    assert [load_settings(max_age=age).max_age for age in ("7d", 90, "OFF", 0, "none")] == [
        604800,
        90,
        None,
        None,
        None,
    ]
    for age in ("soon", -1, "inf", "nan", True, "0s"):
        with pytest.raises(SettingsError, match=r"^max_age: .* Example: 7d$"):
            load_settings(max_age=age)
