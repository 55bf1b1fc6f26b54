"""The errors that callers see. A fault in a tier is never one of them: it is a miss."""

import contextlib
from collections.abc import Iterator

_EXTRAS = {
    "botocore": "s3",
    "cryptography": "encryption",
    "jax": "jax",
    "matplotlib": "plot",
    "obstore": "s3",
    "redis": "valkey",
    "torch": "transformers",
    "transformers": "transformers",
}


class SettingsError(ValueError):
    """A setting is unknown or cannot be used. The message names it and gives a valid example."""


class UnsupportedError(ValueError):
    """kvkeep does not fully understand a model, a layout, a device or a call, so it does not cache it."""


class OutOfPagesError(RuntimeError):
    """Active sequences use too many pages for this call, which has changed nothing."""


class PagesLostError(RuntimeError):
    """A suspended sequence cannot resume, because a page of its is neither on the device nor in a tier."""


class RequestTooLargeError(ValueError):
    """A request would not fit even alone. `needed` is the value that the limit named in the message must reach."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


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
