"""What the object tier asks of S3 or of a shared folder, and how objects are named there."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from kvkeep.core.digests import Key, digest
from kvkeep.core.extents import ALIGN
from kvkeep.host.memory import Bytes
from kvkeep.tiers.record import FORMAT, Header, MissingRecordError, head_size, parse
from kvkeep.tiers.remote.backend import Client

ROOT = "kvkeep-pool"
"""All objects lie below this, within the URL's prefix or folder."""
RECORD = re.compile(r"\d+/[0-9a-f]{2}/[0-9a-f]{32}\.safetensors")
"""The path of a record of any format."""
UNFINISHED = re.compile(RECORD.pattern + r"\.[0-9a-f]{16}\.tmp")
"""The path of a file that is being written, or whose writer has died."""


def name_of(part: str, last_key: Key) -> bytes:
    """A record is named by its last page, whose key stands for all the pages before it."""
    return digest("object", part, last_key)[:16]


def path_of(name: bytes) -> str:
    return f"{FORMAT}/{name[:1].hex()}/{name.hex()}.safetensors"


def read_header(get_start: Callable[[int], bytes | None]) -> Header:
    """A record's header, unverified, by a function that reads so many of its first bytes. Most take one read."""
    head = get_start(ALIGN)
    if head and head_size(head) > ALIGN:
        head = get_start(head_size(head))
    if head is None:
        raise MissingRecordError("it has been removed")
    return parse(head)


class Stat(NamedTuple):
    """What a record says of itself, unverified: its size with the header, its number of pages, and its Unix time."""

    size: int
    pages: int
    saved: float


class Listed(NamedTuple):
    """An entry of a listing. `written` is a Unix time by the server's clock."""

    written: float
    size: int
    path: str


class Storage(Client, Protocol):
    """Keeps objects by their paths below `ROOT`. Each call but `list` is one request, and its faults are OSErrors."""

    stats_at_once: int
    """How many calls of `stat` suit it at once."""

    def stat(self, path: str) -> Stat | None:
        """None if there is no record."""

    def get_into(self, path: str, buffer: Bytes) -> int:
        """Read an object, and return its size. Raises a MissingRecordError if it is gone or does not fit."""

    def put(self, path: str, head: bytes, payload: Bytes, pages: int) -> None:
        """Keep a record, in place of any earlier one. It is visible only when complete."""

    def delete(self, path: str) -> None:
        """An object that is gone already is no error."""

    def list(self) -> Iterator[Listed]:
        """All objects, in any order. A missing bucket or folder is an error. Engines never call it."""
