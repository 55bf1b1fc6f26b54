"""Whose KV a chunk is. Every tier keeps that beside the chunk, so that an operator can count and erase by it."""

import hmac
import math
from collections.abc import Collection
from typing import NamedTuple

from kvkeep.core.digests import digest
from kvkeep.core.layout import Layout

MAX_MODEL_CHARACTERS = 1024


class Stamp(NamedTuple):
    """`model` is a label for people, and the others are digests in hex. Records of the first release lack those."""

    model: str = ""
    namespace: str = ""
    tenant: str = ""

    def under(self, key: bytes) -> "Stamp":
        """As a store with this key keeps it, if it has one. Without the key, nobody can try out salts against that."""
        if not key:
            return self
        namespace, tenant = (hmac.digest(key, part.encode(), "sha256").hex() for part in self[1:])
        return Stamp(self.model, namespace[: len(self.namespace)], tenant[: len(self.tenant)])


NO_STAMP = Stamp()


def namespace_id(namespace: bytes | str, layout: Layout) -> str:
    """What `status` calls a namespace."""
    return digest("kvkeep namespace 1", namespace, layout.identity)[:8].hex()


def tenant_mark(salt: bytes | str) -> str:
    """What stands for a salt in storage. The empty salt has a mark too."""
    return digest("kvkeep tenant 1", salt)[:16].hex()


class Selection(NamedTuple):
    """The chunks that meet all of these conditions. The first three list values for the fields of their stamp."""

    models: Collection[str] | None = None
    namespaces: Collection[str] | None = None
    tenants: Collection[str] | None = None
    before: float = math.inf
    """They were saved before this time, in seconds since 1970."""

    def matches(self, stamp: Stamp, saved: float) -> bool:
        conditions = zip(stamp, self[:3], strict=True)
        return saved < self.before and all(wanted is None or value in wanted for value, wanted in conditions)
