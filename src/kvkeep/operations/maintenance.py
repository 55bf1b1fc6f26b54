"""`status`, `verify` and `clear`: summarise, check and empty the disk tier's folder."""

import contextlib
import difflib
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvkeep.errors import SettingsError
from kvkeep.operations.removal import index_damage, remove_files, remove_from_index, remove_index
from kvkeep.operations.scanning import Progress, Scanned, chosen_folder, record_names, scan
from kvkeep.store.housekeeping.descriptions import remove_descriptions
from kvkeep.tiers.disk.folder import Folder, remove
from kvkeep.tiers.record import Header, NewerFormatError


@dataclass
class Kept:
    """The records of one model. `last_saved` is in seconds since 1970."""

    model: str
    bytes: int = 0
    chunks: int = 0
    last_saved: float = 0.0


@dataclass
class Status:
    """What `status` found. The totals include records that are `unreadable` or of a `newer_format`."""

    folder: str
    cap: int | None
    bytes: int = 0
    chunks: int = 0
    unreadable: int = 0
    newer_format: int = 0
    models: list[Kept] = field(default_factory=list)
    """The largest first."""


def status(*, progress: Progress | None = None, **settings: Any) -> Status:
    """Summarise the disk tier by model, from the header of each record."""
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


@dataclass
class Damage:
    """A damaged file, what is wrong with it, and whether `repair` removed it."""

    path: str
    cause: str
    removed: bool = False


@dataclass
class Verification:
    """What `verify` found. The counts are of records; `damage` also lists the index, if it is damaged."""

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
                gone = repair and _remove_damaged(folder, record)
                result.damage.append(Damage(folder.record(record.name), str(record.found), gone))
                if gone:
                    removed.append(record.name)
        if cause := index_damage(folder):
            if repair:
                remove_index(folder)
            result.damage.append(Damage(str(folder.index), cause, repair))
        remove_from_index(folder, removed)
    return result


def _remove_damaged(folder: Folder, record: Scanned) -> bool:
    """Remove a damaged file, unless an engine has replaced it since. Returns whether the damage is gone."""
    with contextlib.suppress(FileNotFoundError):
        now = os.lstat(folder.record(record.name))
        if (now.st_ino, now.st_mtime_ns) == (record.file.st_ino, record.file.st_mtime_ns):
            return bool(remove_files(folder, [record.name])) or not os.path.lexists(folder.record(record.name))
    return True


@dataclass
class Cleared:
    """What `clear` removed."""

    folder: str
    bytes: int = 0
    chunks: int = 0


def clear(
    model: str | None = None,
    *,
    confirm: Callable[[str, int], bool] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Cleared:
    """Remove one model's records from the disk tier, or all records and the index. The folder keeps its cap.

    `model` is a name that `status` gives. `confirm` is asked first, with the folder and the number of records.
    """
    with chosen_folder(settings) as folder:
        names = record_names(folder) if model is None else _records_of(folder, model, progress)
        if names and confirm is not None and not confirm(str(folder.root), len(names)):
            return Cleared(str(folder.root))
        sizes = remove_files(folder, names, progress)
        if model is None:
            _remove_abandoned(folder)
            remove_descriptions(folder.root, None)
            remove_index(folder)
        else:
            remove_from_index(folder, names)
    return Cleared(str(folder.root), sum(sizes), len(sizes))


def _records_of(folder: Folder, model: str, progress: Progress | None) -> list[bytes]:
    by_model: defaultdict[str, list[bytes]] = defaultdict(list)
    for record in scan(folder, progress):
        if isinstance(record.found, Header):
            by_model[record.found.model].append(record.name)
    names = [name for label, own in by_model.items() if _same_model(label, model) for name in own]
    if by_model and not names:
        nearest = difflib.get_close_matches(model, by_model, n=1, cutoff=0)[0]
        raise SettingsError(f"model: {folder.root} holds nothing of {model!r}. The nearest is {nearest!r}")
    return names


def _same_model(label: str, model: str) -> bool:
    """Whether `model` names this label. A folder may be typed with a slash at its end, or as a relative path."""
    if not label or not model:
        return label == model
    return os.path.normpath(label) in (os.path.normpath(model), os.path.abspath(os.path.expanduser(model)))


def _remove_abandoned(folder: Folder) -> None:
    with contextlib.suppress(FileNotFoundError):
        for name in folder.partial_names():
            if not folder.has_writer(name):
                remove(folder.partial(name))
