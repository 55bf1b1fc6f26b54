"""List the namespaces that have records, and find the fields in which those of one model differ."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvkeep.core.stamps import Stamp
from kvkeep.store.housekeeping.descriptions import READERS, Description, differences


@dataclass
class KeptNamespace:
    """The records of one namespace on disk, and its chunks in the shared RAM tier. Times are in seconds since 1970."""

    id: str
    model: str
    bytes: int = 0
    chunks: int = 0
    ram_bytes: int = 0
    last_used: float = 0.0
    fields: dict[str, Any] = field(default_factory=dict)
    """What it is made of. It is empty if the records came without their description."""
    differs_in: dict[str, Any] = field(default_factory=dict)
    """Its values of the fields that are not the same in all of its model's namespaces."""


class Census:
    """Adds up chunks by their namespace."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], KeptNamespace] = {}

    def add(self, stamp: Stamp, saved: float, chunks: int = 0, size: int = 0, in_ram: int = 0) -> None:
        if (kept := self._found.get(stamp[:2])) is None:
            kept = self._found[stamp[:2]] = KeptNamespace(stamp.namespace, stamp.model)
        kept.last_used = max(kept.last_used, saved)
        kept.chunks += chunks
        kept.bytes += size
        kept.ram_bytes += in_ram

    def compared(self, descriptions: Mapping[str, Description]) -> list[KeptNamespace]:
        """By model, and the latest used first. Records of the first release are in no namespace."""
        found = [kept for kept in self._found.values() if kept.id]
        by_model = defaultdict[str, list[KeptNamespace]](list)
        for kept in found:
            if description := descriptions.get(kept.id):
                kept.fields, kept.last_used = description.fields, max(kept.last_used, description.used)
                by_model[kept.model].append(kept)
        for siblings in by_model.values():
            names = _differing(siblings)
            for kept in siblings:
                kept.differs_in = {name: kept.fields.get(name) for name in names}
        return sorted(found, key=lambda kept: (kept.model, -kept.last_used))


def _differing(siblings: list[KeptNamespace]) -> Iterable[str]:
    by_split = {repr(kept.fields.get(READERS)): kept for kept in siblings}
    pairs = ((other, kept) for kept in siblings for other in (by_split[repr(kept.fields.get(READERS))], siblings[0]))
    return dict.fromkeys(name for other, kept in pairs for name in differences(other.fields, kept.fields))
