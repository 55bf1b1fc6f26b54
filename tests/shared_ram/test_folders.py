"""Which folders are refused, what the cap is, and file systems that are small or full."""

import logging
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from kvkeep import SettingsError, Store, operations
from kvkeep.tiers.shared_ram import contents
from kvkeep.tiers.shared_ram.file import NAME
from tests.support.engine import FULL, LARGE, Engine, sequence
from tests.support.faults import ROOT
from tests.tiers.test_disk_mounts import fill, mount

MIB = 1 << 20


def finding(folder, **settings):
    (found,) = (
        each for each in operations.doctor(ram_folder=folder, disk="off", **settings) if each.name == "shared RAM"
    )
    return found


def refusal(folder, **settings):
    """What a store says, and `doctor` too."""
    with pytest.raises(SettingsError) as error:
        Store(ram_folder=folder, disk="off", **settings)
    found = finding(folder, **settings)
    assert (found.level, found.detail in str(error.value)) == ("problem", True)
    return str(error.value)


def test_a_folder_that_is_not_in_memory_is_refused_by_name(ram_folder):
    assert refusal(ROOT / "ram").startswith(f"ram_folder: {ROOT / 'ram'} is not in memory")
    assert not (ROOT / "ram").exists()
    ram_folder.symlink_to(ROOT)
    assert f"{ram_folder} is not in memory" in refusal(ram_folder)
    (ram_folder.parent / "file").touch()
    assert "file is not a folder" in refusal(ram_folder.parent / "file")


def test_a_folder_of_another_user_is_refused_by_name(ram_folder, monkeypatch):
    ram_folder.mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert refusal(ram_folder).startswith(f"ram_folder: {ram_folder} belongs to another user")
    assert not list(ram_folder.iterdir())


def test_only_its_user_can_read_it(open_store, ram_folder):
    umask = os.umask(0)
    try:
        Engine(FULL).save(open_store(), sequence(33))
    finally:
        os.umask(umask)
    for path in [ram_folder, *ram_folder.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


def test_memory_is_taken_as_it_is_needed(open_store, ram_folder):
    Engine(LARGE, 64).save(open_store(ram="48MiB"), sequence(33))
    assert contents.survey(ram_folder).memory < 40 * MIB


def test_the_cap_stays_while_the_tier_is_in_use_and_then_changes_with_the_best_chunks_kept(
    open_store, ram_folder, caplog
):
    engine, tokens = Engine(LARGE, 64), [sequence(65, seed) for seed in range(2)]
    with open_store() as first, open_store(ram="auto") as second, open_store(ram="1MiB") as third:
        assert first.room == second.room == third.room == 2 * MIB
        engine.save(third, tokens[0], hints={"priority": 60})
        engine.save(third, tokens[1])
    assert "stays 2 MiB, not 1 MiB" in caplog.text.replace(".0 ", " ")
    assert (finding(ram_folder).level, finding(ram_folder, ram="1MiB").level) == ("ok", "warning")
    for ram, hits in (("3MiB", [64, 64]), ("1MiB", [64, 0])):
        with open_store(ram=ram) as store:
            assert [engine.fetch(store, each) for each in tokens] == hits
    assert contents.survey(ram_folder).cap == MIB


@pytest.mark.parametrize("size", [0, 100, 3 * MIB])
def test_a_file_that_is_no_tier_is_replaced(open_store, ram_folder, size):
    open_store().close()
    os.truncate(ram_folder / NAME, size)
    engine, store = Engine(FULL), open_store()
    engine.save(store, sequence(33))
    assert engine.fetch(store, sequence(33)) == 32


def opened(folder, **settings):
    return Store(ram_folder=folder, disk="off", chunk_tokens=16, policy="lru", timeout=30, **settings)


def hits(store, seed, chunks=8):
    engine, tokens = Engine(LARGE, 4 * chunks), sequence(16 * chunks + 1, seed)
    engine.save(store, tokens)
    return engine.fetch(store, tokens) // 16


def small(drive, log):
    folder = mount(drive, "size=8m")
    assert "does not fit" in refusal(folder, ram="1GiB")
    assert finding(folder).level == "warning"
    with opened(folder) as store:
        assert (store.room, "--shm-size" in log[0]) == (4 * MIB, True)
        assert [hits(store, seed) for seed in range(3)] == [8] * 3
    with opened(folder, ram="8MiB") as store:  # The index takes some of that.
        assert 16 <= hits(store, 3, 32) < 32
        assert "Make its file system larger" in log[-1]


def full_at_the_start(drive, log):
    folder = mount(drive, "size=8m")
    fill(drive)
    with opened(folder, ram="4MiB") as store:
        assert (hits(store, 0), store.stats().dropped_saves.total()) == (0, 1)
        assert "No space left" in log[0]
        (drive / "other").unlink()
        assert hits(store, 0) == 8


def filled_later(drive, log):
    folder = mount(drive, "size=16m")
    with opened(folder, ram="12MiB") as store:
        assert hits(store, 0) == 8
        fill(drive)
        assert finding(folder).level == "warning"
        with opened(folder) as other:
            assert [hits(each, seed) for seed, each in enumerate([other, store] * 2)] == [8] * 4
        assert (hits(store, 5, 24), store.stats().dropped_saves) == (8, {"no_room": 1})
        tiny = Engine(FULL, 4200)
        tiny.save(store, sequence(16_800))  # More than the index has room for.
        assert tiny.fetch(store, sequence(16_800)) > 0
        contents.clear(folder)
        assert os.statvfs(drive).f_bfree * 4096 >= 2 * MIB


def no_huge_pages(drive, log):
    drive.mkdir()
    if subprocess.run(["mount", "-t", "hugetlbfs", "-o", "size=0", "none", drive], check=False).returncode == 0:
        with opened(drive / "kv", ram="4MiB") as store:  # Only root may mount one.
            assert (hits(store, 0), "No space left" in log[0]) == (0, True)


CASES = small, full_at_the_start, filled_later, no_huge_pages


@pytest.mark.slow
def test_a_small_or_full_file_system_is_a_message_or_a_dropped_save(tmp_path):
    """A signal would end the process that runs the cases, in a mount namespace of its own."""
    user = ["--map-root-user"] if os.geteuid() else []
    command = ["unshare", *user, "--mount", sys.executable, "-m", "tests.shared_ram.test_folders", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, [case.__name__ for case in CASES]), done.stderr


if __name__ == "__main__":
    lines = []
    logging.getLogger("kvkeep").addFilter(lambda record: lines.append(record.getMessage()) or True)
    for case in CASES:
        lines.clear()
        case(Path(sys.argv[1], case.__name__), lines)
        print(case.__name__)
