"""The `key_file` setting: write a key, read it, and derive a key for each use. No message repeats a file's text."""

import hmac
import os
import re
import secrets
import stat
from pathlib import Path

from kvkeep.errors import SettingsError
from kvkeep.settings import Settings

_KEY_BYTES = 32
_LONGEST_FILE = 4096


class Secret:
    """The key of a key file. It only ever makes other keys, and its repr shows nothing of it."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def derive(self, use: str) -> bytes:
        """A key for one use, which tells nothing of this one or of those for other uses."""
        return hmac.digest(self._key, f"kvkeep 1 {use}".encode(), "sha256")

    @property
    def id(self) -> str:
        """A public name, which tells keys apart."""
        return self.derive("id")[:8].hex()

    @property
    def stamping(self) -> bytes:
        """The key for `Stamp.under`."""
        return self.derive("stamps")


def load_secret(settings: Settings) -> Secret | None:
    """The key that the settings name, if any. A file that holds none is a SettingsError."""
    if (path := settings.key_file) is None:
        return None
    try:
        return Secret(_parse(_read(path)))
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except UnicodeError:
        problem = "is not UTF-8 text with 64 hex digits"
    except ValueError as error:
        problem = str(error)
    # Out here the error has no context, which could hold the file's bytes.
    raise SettingsError(f"key_file: {path} {problem}. Example: a file from `kvkeep keygen FILE`")


def key_id(settings: Settings) -> str:
    """The id of the key that the settings name, or "" if they name none."""
    return secret.id if (secret := load_secret(settings)) else ""


def write_key(path: Path) -> Secret:
    """Write a new key to a new file that only its owner can read. If that fails, no file is left."""
    key = secrets.token_bytes(_KEY_BYTES)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "w") as file:
            os.fchmod(fd, 0o600)  # Whatever the umask.
            print(key.hex(), file=file, flush=True)
            os.fsync(fd)
    except BaseException:
        path.unlink()
        raise
    return Secret(key)


def _read(path: Path) -> str:
    if not stat.S_ISREG((status := path.stat()).st_mode):  # Every rank reads it, so a pipe will not do.
        raise ValueError("is not a plain file")
    if status.st_size > _LONGEST_FILE:
        raise ValueError("is far too long for a key of 64 hex digits")
    return path.read_text("utf-8-sig")


def _parse(text: str) -> bytes:
    digits = "".join(text.split())
    if not digits:
        raise ValueError("is empty")
    if not re.fullmatch("[0-9a-fA-F]+", digits):
        raise ValueError("must hold 64 hex digits and nothing else")
    if len(digits) != 2 * _KEY_BYTES:
        raise ValueError(f"holds {len(digits)} hex digits, not 64")
    return bytes.fromhex(digits)
