"""Digests. They are apart from `Keys` so that reading a record needs no numpy, which takes 0.1 s to import."""

from hashlib import sha256
from typing import NewType

Key = NewType("Key", bytes)


def digest(*fields: bytes | str) -> bytes:
    """SHA-256 over fields with length prefixes, so that no two lists of fields share an input."""
    state = sha256()
    for field in fields:
        data = field.encode("utf-8", "surrogatepass") if isinstance(field, str) else field
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.digest()
