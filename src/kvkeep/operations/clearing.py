"""One pass of `clear` over the shared RAM tier, the disks and the pool: it counts a selection, and may remove it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kvkeep.core.stamps import Selection, Stamp
from kvkeep.errors import SettingsError
from kvkeep.host.pool_url import PoolUrl
from kvkeep.operations.removal import remove_files, remove_from_index, remove_index
from kvkeep.operations.scanning import Progress, reachable, record_names, scan, visit
from kvkeep.settings import Settings
from kvkeep.store.housekeeping.descriptions import read_descriptions, remove_descriptions
from kvkeep.store.housekeeping.notices import announce
from kvkeep.tiers.disk.drives import Drive
from kvkeep.tiers.disk.folder import Folder, remove
from kvkeep.tiers.record import Header
from kvkeep.tiers.sealed.key import key_id

_LEAST_PATIENCE = 30.0
_CONFIRM_SECONDS = 3.0
_EVERYTHING = Selection()


@dataclass
class TierCleared:
    """One tier's share of a `Cleared`. `place` is its folders, or its URL."""

    tier: str
    place: str
    bytes: int = 0
    chunks: int = 0


@dataclass
class Cleared:
    """What `clear` removed, or would remove in a dry run, and what it could not reach."""

    folder: str
    bytes: int = 0
    chunks: int = 0
    folders: list[str] = field(default_factory=list)
    tiers: list[TierCleared] = field(default_factory=list)
    dry_run: bool = False
    unmarked: int = 0
    """Records of the first release that stay, since they name no tenant and no namespace."""
    other_key: int = 0
    """Chunks that stay, since their tenant can be told only with a key that was not given."""
    newer_format: int = 0
    """Records that stay, since a later version of kvkeep wrote them."""
    confirmed: bool = True
    """False if a running engine has not said in time that it has forgotten."""


class Sweep:
    """`problems` lists the places that could not be used. The others are swept all the same."""

    def __init__(
        self,
        settings: Settings,
        drives: Sequence[Drive],
        pool: PoolUrl | None,
        selection: Selection,
        progress: Progress | None,
        *,
        dry_run: bool,
    ) -> None:
        self._settings, self._drives, self._url = settings, drives, pool
        self._selection, self._progress = selection, progress
        self._key_id = key_id(settings) if selection.tenants else ""
        self.result = Cleared(str((settings.folders or [""])[0]), dry_run=dry_run)
        self.problems: list[str] = []

    def run(self) -> Cleared:
        """Engines stop their saves before the lower tiers are swept, so that none puts back what has been removed."""
        tell = partial(announce, reachable(self._settings, self._drives), self._selection, _CONFIRM_SECONDS)
        if self._settings.ram_folder is not None:
            self._ram(self._settings.ram_folder)
        is_confirmed = self.result.dry_run or tell()
        if self._drives:
            self._disks(self._drives)
        if self._url is not None:
            self._pool(self._url)
        self.result.confirmed = is_confirmed or tell()  # A disk that was full now has room for the notice.
        return self.result

    def _ram(self, folder: Path) -> None:
        from kvkeep.tiers.shared_ram import contents

        keys = {id_: str(each.fields.get("key") or "") for id_, each in read_descriptions([folder]).items()}

        def takes(stamp: Stamp, saved: float) -> bool:
            return self._takes(stamp, saved, keys.get(stamp.namespace, ""))

        is_all = self._selection == _EVERYTHING and not self.result.dry_run
        sizes = contents.clear(folder) if is_all else contents.erase(folder, takes, self.result.dry_run)
        self._add(self._tier("ram", folder), len(sizes), sum(sizes))
        self._forget_namespaces(folder)

    def _disks(self, drives: Sequence[Drive]) -> None:
        self.result.folders = [str(drive.folder.root) for drive in drives]
        tier = self._tier("disk", ", ".join(self.result.folders))
        try:
            problems = visit(drives, lambda folder: self._disk(folder, tier))
            self.problems += [f"disk: {problem}" for problem in problems.values()]
        except SettingsError as error:
            self.problems.append(str(error))

    def _pool(self, url: PoolUrl) -> None:
        from kvkeep.tiers.remote.sweep import sweep_pool

        tier, patience = self._tier("pool", url), max(self._settings.timeout, _LEAST_PATIENCE)
        try:
            swept = sweep_pool(url, patience, self._takes_record, dry_run=self.result.dry_run, progress=self._progress)
        except OSError as error:
            self.problems.append(f"pool: {url} cannot be cleared ({error}).")
        else:
            self._add(tier, swept.chunks + swept.unreadable, swept.bytes)
            self.result.newer_format += swept.newer_format

    def _disk(self, folder: Folder, tier: TierCleared) -> None:
        names = record_names(folder) if self._selection == _EVERYTHING else self._selected(folder)
        if self.result.dry_run:
            sizes = [file.st_size for _, file in folder.files(names)]
        else:
            sizes = remove_files(folder, names, self._progress)
            _remove_abandoned(folder)
            self._forget_namespaces(folder.root)
            if self._selection == _EVERYTHING:
                remove_index(folder)
            else:
                remove_from_index(folder, names)
        self._add(tier, len(sizes), sum(sizes))

    def _selected(self, folder: Folder) -> list[bytes]:
        names = []
        for record in scan(folder, self._progress):
            if isinstance(record.found, Header):
                names += [record.name] * self._takes_record(record.found, record.found.saved_by(record.file.st_mtime))
            elif not record.damaged:
                self.result.newer_format += 1
            elif self._selection.tenants:  # It could be anyone's, and would never hit.
                names.append(record.name)
        return names

    def _takes_record(self, header: Header, saved: float) -> bool:
        return self._takes(header.stamp, saved, header.key_id)

    def _takes(self, stamp: Stamp, saved: float, key: str) -> bool:
        """Whether a chunk is selected. One of which that cannot be told is counted."""
        selection = self._selection
        if selection.matches(stamp, saved):
            return True
        if not stamp.tenant:
            self.result.unmarked += selection._replace(namespaces=None, tenants=None).matches(stamp, saved)
        elif key not in ("", self._key_id):
            self.result.other_key += selection._replace(tenants=None).matches(stamp, saved)
        return False

    def _forget_namespaces(self, root: Path) -> None:
        """Those that have lost all their records."""
        if not self.result.dry_run and self._selection._replace(models=None, namespaces=None) == _EVERYTHING:
            known = read_descriptions([root]).values()
            gone = {each.id for each in known if self._selection.matches(Stamp(each.model, each.id), 0)}
            remove_descriptions(root, None if self._selection == _EVERYTHING else gone)

    def _tier(self, name: str, place: object) -> TierCleared:
        self.result.tiers.append(TierCleared(name, str(place)))
        return self.result.tiers[-1]

    def _add(self, tier: TierCleared, chunks: int, size: int) -> None:
        for total in (tier, self.result):
            total.chunks += chunks
            total.bytes += size


def _remove_abandoned(folder: Folder) -> None:
    with contextlib.suppress(FileNotFoundError):
        for name in folder.partial_names():
            if not folder.has_writer(name):
                remove(folder.partial(name))
