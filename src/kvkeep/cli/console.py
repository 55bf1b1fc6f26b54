"""Results on standard output; progress, logs and mistakes on standard error. No text is read as markup."""

import logging
import sys

from rich.console import Console

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class MistakeError(Exception):
    """Something that the user can put right. The message is all that they see."""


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


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(f"kvkeep: {self.format(record)}")


def log_to_stderr(logger: logging.Logger) -> None:
    logger.addHandler(_Handler())
    logger.propagate = False
