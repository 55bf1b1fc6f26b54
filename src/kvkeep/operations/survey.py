"""What a folder keeps, by model."""

from dataclasses import dataclass, field
from typing import Any

from kvkeep.operations.scanning import Progress, chosen_folder, scan
from kvkeep.tiers.record import Header


@dataclass
class Kept:
    """The records of one model. `last_saved` is in seconds since 1970."""

    model: str
    bytes: int = 0
    chunks: int = 0
    last_saved: float = 0.0


@dataclass
class Status:
    """`bytes` and `chunks` count every record, also those whose header is `unreadable` or of a `newer_format`."""

    folder: str
    cap: int | None
    bytes: int = 0
    chunks: int = 0
    unreadable: int = 0
    newer_format: int = 0
    models: list[Kept] = field(default_factory=list)
    """The largest first."""


def status(*, progress: Progress | None = None, **settings: Any) -> Status:
    """Read the header of each record in the disk tier."""
    models: dict[str, Kept] = {}
    with chosen_folder(settings) as folder:
        result = Status(str(folder.root), folder.read_cap())
        for record in scan(folder, progress):
            result.bytes += record.file.st_size
            result.chunks += 1
            if isinstance(record.found, Header):
                kept = models.setdefault(record.found.model, Kept(record.found.model))
                kept.bytes += record.file.st_size
                kept.chunks += 1
                kept.last_saved = max(kept.last_saved, record.file.st_mtime)
            elif record.damaged:
                result.unreadable += 1
            else:
                result.newer_format += 1
    result.models = sorted(models.values(), key=lambda kept: (-kept.bytes, kept.model))
    return result
