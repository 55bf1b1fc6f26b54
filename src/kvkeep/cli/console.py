"""A command's output: results on standard output; progress, logs and mistakes on standard error, never as markup."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console

from kvkeep.core.closing import Closing

if TYPE_CHECKING:
    from rich.progress import Progress

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_QUIET_SECONDS = 1.0
"""Work that ends sooner shows nothing."""
_LINE_SECONDS = 5.0


class MistakeError(Exception):
    """A user's mistake. The command prints its message as one line, and exits with status 2."""


def printable(text: str) -> str:
    """Escape control characters, which a user's path or label must not send to the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def complain(message: str) -> None:
    """Say in one line what went wrong with a part of the work, which goes on."""
    stderr.print("kvkeep:", printable(" ".join(message.split())))


def write(text: str) -> None:
    """Print results."""
    encoding = getattr(sys.stdout, "encoding", "utf-8")  # There is no stream if the shell closed it.
    try:
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    except BrokenPipeError:
        raise  # The reader has had enough, and typer exits quietly.
    except OSError as error:
        sys.stdout = None  # Python would flush it again as it exits.
        raise MistakeError(f"cannot write the answer: {error.strerror}") from None


class LogHandler(logging.Handler):
    """Prints log messages on standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        stderr.print("kvkeep:", "\n".join(map(printable, self.format(record).split("\n"))))


class ProgressMeter(Closing):
    """Call it with the work done and the total. It shows a bar on a terminal, and else a plain line now and then."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._due = time.monotonic() + _QUIET_SECONDS
        self._bar: Progress | None = None

    def __call__(self, done: int, total: int) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + _LINE_SECONDS
            if stderr.is_terminal:
                self._start_bar(done, total)
            else:
                stderr.print(f"{self._label}: {done:,} of {total:,}")

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Take the bar off the screen while results are printed there."""
        bar = self._bar if os.isatty(1) else None
        if bar is not None:
            bar.stop()
        yield
        if bar is not None:
            bar.start()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _start_bar(self, done: int, total: int) -> None:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        label = TextColumn("{task.description}", markup=False)
        columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=stderr, transient=True, redirect_stdout=False, refresh_per_second=4)
        self._bar.add_task(self._label, completed=done, total=total)
        self._bar.start()
