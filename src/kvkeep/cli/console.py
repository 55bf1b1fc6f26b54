"""Standard error: progress, logs and mistakes. Nothing here reads a user's text as markup."""

import logging

from rich.console import Console

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class MistakeError(Exception):
    """Something that the user can put right. The message is all that they see."""


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(f"kvkeep: {self.format(record)}")


def log_to_stderr(logger: logging.Logger) -> None:
    logger.addHandler(_Handler())
    logger.propagate = False
