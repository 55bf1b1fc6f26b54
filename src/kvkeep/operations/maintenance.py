"""`status`, `verify` and `clear`: summarise, check and empty the tiers."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from kvkeep.core.stamps import Selection
from kvkeep.errors import SettingsError
from kvkeep.operations.choosing import Salts, cutoff, model_labels, namespace_ids, tenant_marks
from kvkeep.operations.clearing import Cleared, Sweep
from kvkeep.operations.comparison import Census, KeptNamespace
from kvkeep.operations.inventory import Holding, holdings
from kvkeep.operations.removal import index_damage, remove_files, remove_from_index, remove_index
from kvkeep.operations.scanning import Progress, Scanned, chosen_drives, reachable, scan, visit
from kvkeep.settings import Settings, load_settings
from kvkeep.store.housekeeping.descriptions import read_descriptions
from kvkeep.tiers.disk.drives import Drive
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.record import Header, NewerFormatError, check
from kvkeep.tiers.sealed.key import load_secret
from kvkeep.tiers.sealed.opening import open_cipher

if TYPE_CHECKING:
    from kvkeep.tiers.sealed.cipher import Cipher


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
    ram: DriveStatus | None = None
    """The shared RAM tier, which is no part of the totals."""
    namespaces: list[KeptNamespace] = field(default_factory=list)
    unmarked: int = 0
    """Records of the first release, which name no tenant and no namespace."""


def status(*, progress: Progress | None = None, **settings: Any) -> Status:
    """Summarise the disk tier and the shared RAM tier, by folder, model and namespace."""
    chosen = load_settings(**settings)
    return _summarise(chosen, chosen_drives(chosen, is_needed=not chosen.ram_folder), progress)


def _summarise(settings: Settings, chosen: Sequence[Drive], progress: Progress | None) -> Status:
    drives = {drive.folder: DriveStatus(str(drive.folder.root)) for drive in chosen}
    held: list[Holding] = []

    def count(folder: Folder) -> None:
        cap, own = folder.read_cap(), list(holdings(folder, progress))
        drives[folder] = DriveStatus(str(folder.root), cap, sum(h.size for h in own), sum(h.chunks for h in own))
        held.extend(own)

    for folder, problem in visit(chosen, count).items():
        drives[folder].problem = problem
    cap = sum(drive.cap or 0 for drive in drives.values()) or None
    result, models = Status(str((settings.folders or [""])[0]), cap, drives=list(drives.values())), dict[str, Kept]()
    census = Census()
    for found, chunks, size, saved in held:
        result.bytes += size
        result.chunks += chunks
        if isinstance(found, Header):
            kept = models.setdefault(found.model, Kept(found.model))
            kept.bytes += size
            kept.chunks += chunks
            kept.last_saved = max(kept.last_saved, saved)
            census.add(found.stamp, saved, chunks, size)
            result.unmarked += 0 if found.namespace else chunks
        elif isinstance(found, NewerFormatError):
            result.newer_format += chunks
        else:
            result.unreadable += chunks
    result.models = sorted(models.values(), key=lambda kept: (-kept.bytes, kept.model))
    if settings.ram_folder is not None:
        from kvkeep.tiers.shared_ram.contents import survey

        cap, listed, *_ = survey(settings.ram_folder)
        result.ram = DriveStatus(str(settings.ram_folder), cap, sum(chunk.size for chunk in listed), len(listed))
        for stamp, size, saved in listed:
            census.add(stamp, saved, in_ram=size)
    result.namespaces = census.compared(read_descriptions(reachable(settings, chosen)))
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
    sealed: int = 0
    authentic: int = 0
    """Of the sound records, those that are encrypted, and those of them that the key has proved to be its own."""

    @property
    def sound(self) -> bool:
        """Whether no damage remains."""
        return all(damage.removed for damage in self.damage)


def verify(*, repair: bool = False, progress: Progress | None = None, **settings: Any) -> Verification:
    """Verify each record in the disk tier, and its index. With `key_file` it finds forgeries too.

    `repair` removes what is damaged. A folder that does not exist is a mistake.
    """
    drives, cipher = chosen_drives(chosen := load_settings(**settings)), open_cipher(chosen)
    roots = [str(drive.folder.root) for drive in drives]
    result = Verification(roots[0], folders=roots)
    problems = visit(drives, partial(_verify_folder, result, repair, cipher, progress))
    result.damage += [Damage(str(folder.root), problem.rstrip(".")) for folder, problem in problems.items()]
    return result


def _verify_folder(
    result: Verification, repair: bool, cipher: "Cipher | None", progress: Progress | None, folder: Folder
) -> None:
    folder.root.stat()
    removed = []
    for record in scan(folder, progress, whole=cipher.check if cipher else check):
        result.checked += 1
        result.bytes += record.file.st_size
        result.newer_format += isinstance(record.found, NewerFormatError)
        if isinstance(record.found, Header) and record.found.nonce:
            result.sealed += 1
            result.authentic += cipher is not None and cipher.owns(record.found)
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


def clear(
    model: str | None = None,
    *,
    salt: Salts | None = None,
    namespace: str | Sequence[str] | None = None,
    older_than: str | float | None = None,
    unmarked: bool = False,
    with_pool: bool = False,
    dry_run: bool = False,
    confirm: Callable[[str, int], bool] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Cleared:
    """Remove the records that meet all conditions, or all records, and have running engines forget them.

    `model` and `namespace` are as `status` gives them, and `unmarked` takes the records of the first release.
    A `pool` keyword counts with `salt`, `namespace`, `older_than` or `unmarked`; `with_pool` makes any pool count.
    `confirm` is asked first, with the places and the number of chunks. If one place cannot be used, the others are
    cleared before that is raised.
    """
    chosen = load_settings(**settings)
    if unmarked and (salt, namespace) != (None, None):
        raise SettingsError("unmarked: such records name no tenant and no namespace, so none would be selected")
    is_erasure = unmarked or (salt, namespace, older_than) != (None, None, None)
    pool = chosen.pool if with_pool or (is_erasure and settings.get("pool")) else None
    drives = chosen_drives(chosen, is_needed=not (chosen.ram_folder or pool))
    models = namespaces = None
    if (model, namespace) != (None, None):
        known = _summarise(chosen, drives, progress)
        labels = {kept.model for kept in known.models} | {kept.model for kept in known.namespaces}
        is_all = pool is None and not any(drive.problem for drive in known.drives)
        place = ", ".join(map(str, chosen.roots)) if is_all else None
        models = None if model is None else model_labels(model, labels, place)
        namespaces = None if namespace is None else namespace_ids(namespace, {kept.id for kept in known.namespaces})
    tenants = {""} if unmarked else None if salt is None else tenant_marks(salt, load_secret(chosen))
    sweep = partial(Sweep, chosen, drives, pool, Selection(models, namespaces, tenants, cutoff(older_than)), progress)
    if confirm is not None and not dry_run:
        planned = sweep(dry_run=True).run()
        if planned.chunks and not confirm(", ".join(tier.place for tier in planned.tiers), planned.chunks):
            return Cleared(planned.folder, folders=planned.folders)
    result = (done := sweep(dry_run=dry_run)).run()
    for problem in done.problems:
        removed = f" The other places were cleared of {result.chunks:,} chunks." * bool(result.chunks and not dry_run)
        raise SettingsError(problem + removed)
    return result
