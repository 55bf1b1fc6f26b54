"""Check every byte of a folder."""

import contextlib
import os
from dataclasses import dataclass, field
from typing import Any

from kvkeep.operations.removal import forget, index_damage, remove_files, remove_index
from kvkeep.operations.scanning import Progress, Scanned, chosen_folder, scan
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.record import NewerFormatError


@dataclass
class Damage:
    path: str
    cause: str
    removed: bool = False


@dataclass
class Verification:
    """The counts are of records. `damage` lists each damaged one, and the index too if it is."""

    folder: str
    checked: int = 0
    bytes: int = 0
    damaged: int = 0
    newer_format: int = 0
    damage: list[Damage] = field(default_factory=list)

    @property
    def sound(self) -> bool:
        """Whether no damage remains."""
        return all(damage.removed for damage in self.damage)


def verify(*, repair: bool = False, progress: Progress | None = None, **settings: Any) -> Verification:
    """Verify each record in the disk tier, and its index. `repair` removes what is damaged."""
    with chosen_folder(settings) as folder:
        result, removed = Verification(str(folder.root)), []
        for record in scan(folder, progress, whole=True):
            result.checked += 1
            result.bytes += record.file.st_size
            result.newer_format += isinstance(record.found, NewerFormatError)
            if record.damaged:
                result.damaged += 1
                gone = repair and _remove(folder, record)
                result.damage.append(Damage(folder.record(record.name), str(record.found), gone))
                removed += [record.name] * gone
        if cause := index_damage(folder):
            if repair:
                remove_index(folder)
            result.damage.append(Damage(str(folder.index), cause, repair))
        forget(folder, removed)
    return result


def _remove(folder: Folder, record: Scanned) -> bool:
    """Whether the damaged file is gone. An engine may have replaced it with a sound one, which stays."""
    with contextlib.suppress(FileNotFoundError):
        now = os.lstat(folder.record(record.name))
        if (now.st_ino, now.st_mtime_ns) == (record.file.st_ino, record.file.st_mtime_ns):
            return bool(remove_files(folder, [record.name])) or not os.path.lexists(folder.record(record.name))
    return True
