from pathlib import Path

import pytest

from kvkeep.cli.console import MistakeError
from kvkeep.cli.inputs import join_prompt, read_text

TEXT = "Caf\u00e9 \u2603 \U0001f600\n\nline two\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_files_read_as_people_save_them(tmp_path, encoding, newline):
    mark = "" if encoding.startswith("utf-8") else "\ufeff"
    (tmp_path / "f").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(tmp_path / "f") == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("caf\u00e9 noir".encode("cp1252"), "byte 3"),
        ("plain".encode("utf-16-le"), "no byte order mark"),
        (b"\xff\xfea", "not UTF-8"),
    ],
)
def test_an_encoding_is_never_guessed(tmp_path, data, cause):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(MistakeError, match=cause):
        read_text(tmp_path / "f")


def test_an_endless_file_is_refused():
    with pytest.raises(MistakeError, match="larger than 64 MiB"):
        join_prompt([Path("/dev/zero")], "Why?")


def test_files_come_first_and_in_order(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"{name}\n")
    assert join_prompt([tmp_path / "b", tmp_path / "a"], "Why?") == "b\n\na\n\nWhy?"
