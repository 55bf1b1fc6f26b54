"""A pointer leads from a page's key to a record that holds the page. docs/record-format.md specifies it."""

import struct
from typing import NamedTuple

import xxhash

from kvkeep.core.keys import Key

NAME_BYTES = 16
"""A pointer starts with its record's name."""

_FIELDS = struct.Struct(f"<{NAME_BYTES}sQII")


class Pointer(NamedTuple):
    """The record's name, its size with the header, and how many pages it has; and this page's slot there."""

    name: bytes
    size: int
    pages: int
    slot: int


def pack(pointer: Pointer, key: Key) -> bytes:
    fields = _FIELDS.pack(*pointer)
    return fields + xxhash.xxh3_64_digest(key + fields)


def unpack(value: bytes | None, key: Key) -> Pointer | None:
    """A pointer that is damaged, or is another page's, counts as absent. The next save then replaces it."""
    if not value or value[_FIELDS.size :] != xxhash.xxh3_64_digest(key + value[: _FIELDS.size]):
        return None
    return Pointer._make(_FIELDS.unpack_from(value))
