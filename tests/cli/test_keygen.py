"""`keygen`, and key files as people save them."""

import os
import re
import traceback

import pytest

from kvkeep import SettingsError, Store
from kvkeep.settings import load_settings
from kvkeep.tiers.sealed.key import Secret, key_id
from tests.support.commands import command
from tests.support.faults import run_python

HEX = "5ec2e7ab" * 8


@pytest.fixture
def kvkeep(monkeypatch, capsys):
    return command(monkeypatch, capsys)


def test_keygen_writes_a_new_private_key_and_does_not_print_it(kvkeep, tmp_path):
    keys = set()
    for path in (tmp_path / "a", tmp_path / "b"):
        status, out, err = kvkeep("keygen", path)
        assert (status, path.stat().st_mode & 0o777) == (0, 0o600)
        key = path.read_text()
        assert re.fullmatch("[0-9a-f]{64}\n", key)
        assert key_id(load_settings(key_file=path)) in out
        assert key[:8] not in out + err + kvkeep("vllm-config", "--key-file", path)[1]
        keys.add(key)
    assert len(keys) == 2


def test_keygen_writes_over_nothing_and_through_no_link(kvkeep, tmp_path):
    (tmp_path / "key").write_text(HEX)
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    for name, cause in [("key", "exists already"), ("link", "exists already"), (".", "exists"), ("a/b", "No such")]:
        status, out, err = kvkeep("keygen", tmp_path / name)
        assert (status, out, cause in err, err.count("\n")) == (2, "", True, 1)
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "key").read_text()) == (["key", "link"], HEX)


def test_keygen_leaves_no_part_of_a_key(kvkeep, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert (kvkeep("keygen", tmp_path / "key")[0], os.listdir(tmp_path)) == (2, [])


@pytest.mark.parametrize("text", [HEX, f"\ufeff{HEX}\r\n", f" {HEX.upper()}\t\n\n", f"{HEX[:60]}\n{HEX[60:]}\n"])
def test_an_editors_habits_give_the_same_key(tmp_path, text):
    (tmp_path / "key").write_bytes(text.encode())
    assert key_id(load_settings(key_file=tmp_path / "key")) == Secret(bytes.fromhex(HEX)).id


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "cannot be read (No such file"),
        (lambda path: path.mkdir(), "is not a plain file"),
        (os.mkfifo, "is not a plain file"),
        (lambda path: path.write_text("\n"), "is empty"),
        (lambda path: path.write_text(HEX[:63]), "holds 63 hex digits, not 64"),
        (lambda path: path.write_text(f"{HEX}\n{HEX}\n"), "holds 128 hex digits"),
        (lambda path: path.write_text(f"KEY={HEX}"), "64 hex digits and nothing else"),
        (lambda path: path.write_text(HEX, "utf-16"), "is not UTF-8 text"),
        (lambda path: path.write_text(HEX * 100), "far too long"),
    ],
)
def test_any_other_file_stops_the_start_and_is_not_quoted(tmp_path, disk, make, cause):
    make(tmp_path / "key")
    with pytest.raises(SettingsError, match=f"^key_file: .*{re.escape(cause)}") as caught:
        Store(disk=disk, key_file=tmp_path / "key")
    assert "5ec2" not in "".join(traceback.format_exception(caught.value, limit=0))
    assert (caught.value.__context__, disk.exists()) == (None, False)


@pytest.mark.slow
def test_only_a_key_needs_the_extra_and_without_it_nothing_is_saved_in_the_clear(tmp_path, disk):
    (tmp_path / "key").write_text(HEX)
    code = """
        import sys, kvkeep
        class Absent:
            def find_spec(self, name, *_):
                if name == "cryptography":
                    raise ModuleNotFoundError(name=name)
        sys.meta_path.insert(0, Absent())
        kvkeep.Store(disk=sys.argv[1]).close()
        try:
            kvkeep.Store(disk=sys.argv[1], key_file=sys.argv[2])
        except ModuleNotFoundError as error:
            print(error)
    """
    assert 'pip install ".[encryption]"' in run_python(code, disk, tmp_path / "key")[0]
