"""The errors that callers see. A fault in a tier is never one of them: it is a miss."""

import contextlib
from collections.abc import Iterator

_EXTRAS = {"torch": "transformers", "transformers": "transformers"}


class SettingsError(ValueError):
    """A setting is unknown or cannot be used. The message names it and gives a valid example."""


class UnsupportedError(ValueError):
    """kvkeep does not fully understand a model, a layout, a device or a call, so it does not cache it."""


@contextlib.contextmanager
def explaining_extras() -> Iterator[None]:
    """Wrap imports of optional packages, so that a missing one names the command that adds it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        command = f'pip install ".[{_EXTRAS[error.name]}]"'
        message = f"this needs {error.name}. In kvkeep's folder, run: {command}"
        raise ModuleNotFoundError(message, name=error.name) from None
