"""Run the `kvkeep` program in this process."""

import logging
import sys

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
