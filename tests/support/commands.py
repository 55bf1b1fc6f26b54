"""Run the `kvkeep` program in this process, and give it requests."""

import contextlib
import json
import logging
import os
import sys
import threading

import pytest

from kvkeep.cli.app import main


def command(monkeypatch, capsys):
    """A function from arguments to the exit status, standard output and standard error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvkeep", *map(str, arguments)])
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_:  # noqa: PT012
            patch.setattr(logging.getLogger("kvkeep"), "handlers", [])
            patch.setattr(logging.getLogger("kvkeep"), "propagate", True)
            main()
        return exit_.value.code or 0, *capsys.readouterr()

    return run


def write_lines(folder, *lines):
    text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    (folder / "requests.jsonl").write_text(text)
    return "requests.jsonl"


def openai_line(name, **body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}


def results(out):
    return [json.loads(line) for line in out.splitlines()]


@contextlib.contextmanager
def standard_input(talk):
    """Make a pipe the standard input. A thread gives its other end to `talk`, and lists what that yields."""
    (reader, writer), saved, heard = os.pipe(), os.dup(0), []

    def run():
        with open(writer, "w") as pipe:
            heard.extend(talk(pipe))

    thread = threading.Thread(target=run)
    os.dup2(reader, 0)
    thread.start()
    try:
        yield heard
    finally:
        os.dup2(saved, 0)
        os.close(saved)
        os.close(reader)
        thread.join()
