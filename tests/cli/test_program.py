from importlib.metadata import version

import pytest


def test_version(kvkeep):
    assert kvkeep("--version") == (0, f"kvkeep {version('kvkeep')}\n", "")


@pytest.mark.parametrize("command", [(), ("status",), ("run",)])
def test_h_is_help(kvkeep, command):
    status, out, _ = kvkeep(*command, "-h")
    assert (status, out) == (0, kvkeep(*command, "--help")[1])
    assert out.startswith("Usage: kvkeep")


@pytest.mark.parametrize("arguments", [("plan", "\x1b[2Jtrace"), ("status", "--\x1b[2J"), ("\x1b[2J",)])
def test_an_error_sends_no_control_character_to_the_terminal(kvkeep, arguments):
    status, _, error = kvkeep(*arguments)
    assert status == 2
    assert "\\x1b" in error
    assert error.removesuffix("\n").isprintable()


def test_nor_does_a_warning(kvkeep, monkeypatch, tmp_path):
    monkeypatch.setenv("KVKEEP_\x1b[2J", "1")
    status, _, error = kvkeep("status", "--disk", tmp_path)
    assert status == 0
    assert "Ignoring the variable" in error
    assert error.removesuffix("\n").isprintable()
