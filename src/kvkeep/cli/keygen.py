"""`kvkeep keygen`: write a key for the `key_file` setting."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kvkeep.cli.console import MistakeError, printable, write
from kvkeep.tiers.sealed.key import write_key


def keygen(file: Annotated[str, typer.Argument(help="A file that does not exist yet.")]) -> None:
    """Write a new key for --key-file, which only you can read."""
    if not file:
        raise MistakeError("the key's file needs a name")
    try:
        secret = write_key(Path(os.path.expanduser(file)))
    except FileExistsError:
        raise MistakeError(f"{file} exists already, and a key is never written over anything") from None
    except OSError as error:
        raise MistakeError(f"cannot write {file}: {error.strerror}") from None
    write(printable(f"Wrote a key with the id {secret.id} to {file}. Give it to every engine, as key_file.") + "\n")
