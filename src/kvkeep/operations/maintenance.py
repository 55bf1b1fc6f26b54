"""`status`, `verify` and `clear`: summarise, check and empty the disk tier's folders."""

import contextlib
import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvkeep.errors import SettingsError
from kvkeep.operations.inventory import Holding, holdings
from kvkeep.operations.removal import index_damage, remove_files, remove_from_index, remove_index
from kvkeep.operations.scanning import Progress, Scanned, chosen_drives, record_names, scan, visit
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
class DriveStatus:
    """One folder's share of a `Status`. `problem` says why it cannot be used, if so."""

    folder: str
    cap: int | None = None
    bytes: int = 0
    chunks: int = 0
    problem: str = ""


@dataclass
class Status:
    """What `status` found. The totals include records that are `unreadable` or of a `newer_format`.

    Of several folders, `folder` is the first, and `cap` the sum.
    """

    folder: str
    cap: int | None
    bytes: int = 0
    chunks: int = 0
    unreadable: int = 0
    newer_format: int = 0
    models: list[Kept] = field(default_factory=list)
    """The largest first."""
    drives: list[DriveStatus] = field(default_factory=list)


def status(*, progress: Progress | None = None, **settings: Any) -> Status:
    """Summarise the disk tier by model and by folder."""
    chosen = chosen_drives(settings)
    drives = {drive.folder: DriveStatus(str(drive.folder.root)) for drive in chosen}
    held: list[Holding] = []

    def count(folder: Folder) -> None:
        cap, own = folder.read_cap(), list(holdings(folder, progress))
        drives[folder] = DriveStatus(str(folder.root), cap, sum(h.size for h in own), sum(h.chunks for h in own))
        held.extend(own)

    for folder, problem in visit(chosen, count).items():
        drives[folder].problem = problem
    cap = sum(drive.cap or 0 for drive in drives.values()) or None
    result, models = Status(str(chosen[0].folder.root), cap, drives=list(drives.values())), dict[str, Kept]()
    for found, chunks, size, saved in held:
        result.bytes += size
        result.chunks += chunks
        if isinstance(found, Header):
            kept = models.setdefault(found.model, Kept(found.model))
            kept.bytes += size
            kept.chunks += chunks
            kept.last_saved = max(kept.last_saved, saved)
        elif isinstance(found, NewerFormatError):
            result.newer_format += chunks
        else:
            result.unreadable += chunks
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
    """What `verify` found. The counts are of records; `damage` also lists a damaged index, and a failed drive."""

    folder: str
    checked: int = 0
    bytes: int = 0
    damaged: int = 0
    newer_format: int = 0
    damage: list[Damage] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)

    @property
    def sound(self) -> bool:
        """Whether no damage remains."""
        return all(damage.removed for damage in self.damage)


def verify(*, repair: bool = False, progress: Progress | None = None, **settings: Any) -> Verification:
    """Verify each record in the disk tier, and its index. `repair` removes what is damaged."""
    drives = chosen_drives(settings)
    roots = [str(drive.folder.root) for drive in drives]
    result = Verification(roots[0], folders=roots)
    problems = visit(drives, partial(_verify_folder, result, repair, progress))
    result.damage += [Damage(str(folder.root), problem.rstrip(".")) for folder, problem in problems.items()]
    return result


def _verify_folder(result: Verification, repair: bool, progress: Progress | None, folder: Folder) -> None:
    removed = []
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
    folders: list[str] = field(default_factory=list)


def clear(
    model: str | None = None,
    *,
    confirm: Callable[[str, int], bool] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Cleared:
    """Remove one model's records from the disk tier, or all records and the index. Each folder keeps its cap.

    `model` is a name that `status` gives. `confirm` is asked first, with the folders and the number of records.
    If one of several drives cannot be used, the others are cleared before that is raised.
    """
    drives = chosen_drives(settings)
    roots = [str(drive.folder.root) for drive in drives]
    result, chosen, models = Cleared(roots[0], folders=roots), dict[Folder, list[bytes]](), set[str]()

    def choose(folder: Folder) -> None:
        chosen[folder] = record_names(folder) if model is None else _records_of(folder, model, progress, models)

    def empty(folder: Folder) -> None:
        sizes = remove_files(folder, chosen[folder], progress)
        result.bytes += sum(sizes)
        result.chunks += len(sizes)
        if model is None:
            _remove_abandoned(folder)
            remove_descriptions(folder.root, None)
            remove_index(folder)
        else:
            remove_from_index(folder, chosen[folder])

    problems = visit(drives, choose)
    count = sum(map(len, chosen.values()))
    if model is not None and models and not count and not problems:
        nearest = difflib.get_close_matches(model, models, n=1, cutoff=0)[0]
        raise SettingsError(f"model: {', '.join(roots)} holds nothing of {model!r}. The nearest is {nearest!r}")
    if count and confirm is not None and not confirm(", ".join(roots), count):
        return result
    for problem in (problems | visit([drive for drive in drives if drive.folder in chosen], empty)).values():
        raise SettingsError(f"disk: the other folders were cleared of {result.chunks:,} chunks, but {problem}")
    return result


def _records_of(folder: Folder, model: str, progress: Progress | None, seen: set[str]) -> list[bytes]:
    """A model's records. The names of all models that it meets are added to `seen`."""
    labels = {record.name: record.found.model for record in scan(folder, progress) if isinstance(record.found, Header)}
    seen.update(labels.values())
    wanted = {label for label in seen if _same_model(label, model)}
    return [name for name, label in labels.items() if label in wanted]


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
