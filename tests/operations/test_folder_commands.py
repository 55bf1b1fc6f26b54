"""`status`, `verify` and `clear`, beside an open store."""

import json
import os
import pty
import subprocess
import sys

import pytest

from kvkeep import Store, operations
from kvkeep.operations import scanning
from kvkeep.tiers.disk.folder import Folder
from tests.support.engine import sequence
from tests.support.faults import flip, make_newer, records, run_python

RECORD = 8192


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "-shm" not in path.name}


def test_status_lists_what_is_kept_by_model(kvkeep, store, disk):
    code, out, err = kvkeep("status", "--json")
    found = json.loads(out)
    assert (code, err, found["bytes"], found["chunks"], found["cap"]) == (0, "", 6 * RECORD, 6, 8 << 20)
    assert [(kept["model"], kept["chunks"]) for kept in found["models"]] == [("org/big", 4), ("/models/small", 2)]
    lines = kvkeep("status")[1].splitlines()
    assert lines[0] == f"{disk} keeps 6 chunks (48 KiB); its cap is 8 MiB."
    assert lines[3].split()[:3] + lines[3].split()[-1:] == ["32", "KiB", "4", "org/big"]


def test_a_label_stays_text(kvkeep, store, engine):
    engine.save(store, sequence(17, 2), model="[red]\x1b[2J\n\udc80é")
    assert "[red]\\x1b[2J\\n\\udc80é\n" in kvkeep("status")[1]


@pytest.mark.parametrize("arguments", [["status"], ["verify"], ["verify", "--repair"], ["clear"], ["doctor"]])
def test_looking_creates_no_folder_and_no_file(kvkeep, disk, arguments):
    code, _, err = kvkeep(*arguments)
    assert (code, err) == ((2, f"kvkeep: disk: {disk} does not exist.\n") if "verify" in arguments else (0, ""))
    assert not disk.exists()
    disk.mkdir()
    assert kvkeep(*arguments)[0] == 0
    assert not list(disk.iterdir())


def test_looking_changes_no_file_and_no_cap(kvkeep, store, disk, monkeypatch):
    store.close()
    flip(records(disk)[0], -1)
    before = contents(disk)
    monkeypatch.setenv("KVKEEP_DISK_SIZE", "1MiB")
    assert [kvkeep(name)[0] for name in ("status", "verify", "doctor")] == [0, 1, 0]
    assert contents(disk) == before


def replace_with(make):
    return lambda path, _: (path.unlink(), make(path))


DAMAGE = {
    "checksum is wrong": lambda path, _: flip(path, 5000),
    "bytes of payload": lambda path, _: os.truncate(path, 1 << 40),
    "header is unreadable": lambda path, _: os.truncate(path, 0),
    "header is longer": lambda path, _: path.write_bytes(b"\xff" * RECORD),
    "another record": lambda path, other: path.write_bytes(other.read_bytes()),
    "format number": lambda path, _: path.write_bytes(path.read_bytes().replace(b'"format":"1"', b'"format":"3"')),
    "not a file": replace_with(os.mkfifo),
    "cannot be read": replace_with(lambda path: path.symlink_to(path)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_verify_finds_damage_and_repair_removes_only_that(kvkeep, store, engine, disk, cause):
    assert kvkeep("verify")[0] == 0
    bad, *others = records(disk)
    DAMAGE[cause](bad, others[0])
    code, out, _ = kvkeep("verify", "--json")
    assert (code, json.loads(out)["checked"], json.loads(out)["damaged"]) == (1, 6, 1)
    code, out, _ = kvkeep("verify", "--repair")
    assert code == 0
    assert out.startswith(f"Removed: {bad}: ")
    assert cause in out
    assert records(disk) == others
    assert engine.fetch(store, sequence(65)) + engine.fetch(store, sequence(33, 1)) < 96
    assert not store.stats().faults  # The index has forgotten it too, so no request has to find out.


def test_damage_that_cannot_be_removed_remains(kvkeep, store, disk):
    replace_with(os.mkdir)(records(disk)[0], None)
    code, out, _ = kvkeep("verify", "--repair")
    assert (code, "by hand" in out) == (1, True)


def test_repair_spares_a_record_that_an_engine_has_just_written_again(store, disk, monkeypatch):
    path = records(disk)[0]
    sound, outcome = path.read_bytes(), scanning._outcome
    flip(path, -1)

    def healing(folder, name, whole):
        found = outcome(folder, name, whole)
        if name.hex() == path.stem:
            (disk / "draft").write_bytes(sound)
            (disk / "draft").rename(path)
        return found

    monkeypatch.setattr(scanning, "_outcome", healing)
    assert operations.verify(repair=True, disk=disk).sound
    assert path.read_bytes() == sound


def test_a_newer_format_is_no_damage(kvkeep, store, disk):
    make_newer(records(disk)[0])
    for arguments in (["status"], ["verify", "--repair"]):
        code, out, _ = kvkeep(*arguments, "--json")
        assert (code, json.loads(out)["newer_format"], len(records(disk))) == (0, 1, 6)


def test_a_damaged_index_is_found_and_removed(kvkeep, store, engine, disk):
    store.close()
    index = Folder(disk).index
    index.write_bytes(index.read_bytes()[:8192].ljust(index.stat().st_size, b"\xff"))
    code, out, _ = kvkeep("verify")
    assert (code, out.startswith(f"Damaged: {index}")) == (1, True)
    assert kvkeep("verify", "--repair")[0] == kvkeep("verify")[0] == 0
    with Store(disk=disk) as reopened:
        assert engine.fetch(reopened, sequence(65)) == 64


def test_records_that_vanish_during_a_scan_are_passed_over(store, disk, monkeypatch):
    listed = scanning.record_names(Folder(disk))
    monkeypatch.setattr(scanning, "record_names", lambda _: listed)
    records(disk)[0].unlink()
    found = operations.verify(disk=disk)
    assert (found.checked, found.damaged) == (5, 0)


def test_long_work_shows_progress_and_reads_each_record_once(kvkeep, store, engine, monkeypatch):
    engine.save(store, sequence(16 * 15, 3))
    for name in ("cli.console._QUIET_SECONDS", "cli.console._LINE_SECONDS"):
        monkeypatch.setattr(f"kvkeep.{name}", 0)
    monkeypatch.setattr(scanning, "_BATCH", 2)
    _, out, err = kvkeep("verify", "--json")
    assert err.splitlines() == [f"Checking records: {done} of 21" for done in [*range(2, 21, 2), 21]]
    assert json.loads(out)["checked"] == 21


def test_clear_removes_its_own_files_and_no_others(kvkeep, store, engine, disk):
    folder = Folder(disk)
    others = [disk / "notes.txt", folder.records / "model.safetensors", disk / "kvkeep-incoming" / "film.part"]
    for path in others:
        path.write_text("mine")
    os.symlink(others[0], folder.record(bytes(16)))
    os.close(folder.start_partial(b"a" * 16))
    writing = folder.start_partial(b"b" * 16)
    code, out, _ = kvkeep("clear", "--yes", "--json")
    os.close(writing)
    assert (code, json.loads(out)["chunks"]) == (0, 7)
    ours = {f"{disk}/kvkeep-cap", f"{disk}/kvkeep-erasures", folder.partial(b"b" * 16)}
    assert set(map(str, contents(disk))) == {*map(str, others), *ours}
    assert engine.fetch(store, sequence(65)) == 0
    engine.save(store, sequence(65))
    assert engine.fetch(store, sequence(65)) == 64


@pytest.mark.parametrize("name", ["/models/small", "/models/small/"])
def test_clear_can_take_one_model(kvkeep, store, engine, disk, name):
    assert kvkeep("clear", "--model", name, "--yes") == (0, f"Removed 2 chunks (16 KiB) from {disk}.\n", "")
    assert (engine.fetch(store, sequence(65)), engine.fetch(store, sequence(33, 1))) == (64, 0)
    assert not store.stats().faults


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["clear"], "would remove 6 chunks"),
        (["clear", "--model", "org/bug", "--yes"], "The nearest is 'org/big'"),
        (["clear", "--model", "", "--yes"], "holds nothing of ''"),
        (["status", "--disk", "off"], "no folder"),
        (["verify", "--disk", __file__], "is not a folder"),
        (["status", "--disk", __file__], "is not a folder"),
        (["clear", "--disk", __file__], "is not a folder"),
    ],
)
def test_a_mistake_is_one_line_and_loses_nothing(kvkeep, store, disk, monkeypatch, arguments, cause):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    code, out, err = kvkeep(*arguments)
    assert (code, out, len(err.splitlines()), len(records(disk))) == (2, "", 1, 6)
    assert cause in err


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "left"), [(b"y\n", 0), (b"\n", 6), (b"\x04", 6)])
def test_clear_asks_on_a_terminal(store, disk, answer, left):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    command = [sys.executable, "-m", "kvkeep", "clear", "--disk", disk]
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, check=True)
    os.close(keyboard)
    os.close(terminal)
    assert (done.stderr, len(records(disk))) == (f"Remove 6 chunks from {disk}? [y/N] ", left)


def test_these_commands_import_nothing_slow():
    code = """
        import sys, kvkeep.cli.app, kvkeep.cli.operate
        slow = "torch", "transformers", "jax", "numpy", "matplotlib", "redis", "prometheus_client", "rich.progress"
        print([name for name in slow if name in sys.modules])
    """
    assert run_python(code)[0] == "[]\n"
