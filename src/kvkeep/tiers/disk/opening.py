"""Turn the `disk` and `disk_size` settings into an open tier."""

import contextlib
import errno
import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from kvkeep.errors import SettingsError
from kvkeep.eviction import POLICIES
from kvkeep.host.filesystems import free_space, nearest_existing, network_filesystem
from kvkeep.host.sizes import format_size
from kvkeep.settings import Settings
from kvkeep.tiers.disk.drives import Drive, on_each, survey
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.disk.read_only import ReadOnlyTier
from kvkeep.tiers.disk.striped import StripedTier
from kvkeep.tiers.disk.tier import DiskTier

log = logging.getLogger("kvkeep")

_MIN_LOCK_SECONDS = 2.0
"""The least time for which a worker waits for another process's lock, and the start for one of several drives."""
_MISTAKES = errno.EEXIST, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ENAMETOOLONG, errno.ELOOP


def open_disk(settings: Settings) -> DiskTier | StripedTier | None:
    """Open the disk tier. An unusable folder is an error if it was asked for, and a warning if it is the default."""
    if not settings.folders:
        return None
    timeout = max(settings.timeout, _MIN_LOCK_SECONDS)
    drives = survey(settings.folders, timeout)
    if len(drives) > 1:
        return _open_several(drives, settings, timeout)
    folder = Folder(drives[0].folder.root)
    try:
        outcome = _prepare(folder, settings, timeout)
    except OSError as error:
        outcome = _describe(error)
    if isinstance(outcome, str):
        if settings.disk is not None:
            raise _refusal(folder, outcome)
        log.warning("Going without a disk tier: %s %s. Set `disk` to a local folder.", folder.root, outcome)
        return None
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(outcome.close)
        _recover(outcome)
        _check_room([outcome], settings.disk_size)
        on_failure.pop_all()
    return outcome


def _open_several(drives: Sequence[Drive], settings: Settings, timeout: float) -> StripedTier:
    """A mistake in the list is an error. A drive that has failed is a warning, and is used again once it works."""
    drives = sorted(drives, key=lambda drive: drive.folder.root)
    outcomes = on_each(lambda drive: drive.fault or _prepare(drive.folder, settings, timeout), drives, timeout)
    tiers, ready = [], []
    for drive, outcome in zip(drives, outcomes, strict=True):
        if isinstance(outcome, DiskTier):
            ready.append((drive.folder, outcome))
        elif isinstance(outcome, str) or (outcome.errno in _MISTAKES and not drive.is_known):
            raise _refusal(drive.folder, _describe(outcome))
        else:
            log.warning("Going without %s until it works: it %s.", drive.folder.root, _describe(outcome))
        tiers.append(outcome if isinstance(outcome, DiskTier) else _tier(drive.folder, settings, timeout))
    roster = {str(drive.folder.root): str(drive.folder.mount) for drive in drives if drive.folder.mount}
    with contextlib.ExitStack() as on_failure:
        on_failure.callback((striped := StripedTier(tiers, settings.timeout)).close)
        on_each(partial(_join, roster, timeout), ready, timeout)
        on_each(partial(_check_room, cap=settings.disk_size), [[tier for _, tier in ready]], timeout)
        on_failure.pop_all()
    return striped


def _join(roster: dict[str, str], timeout: float, drive: tuple[Folder, DiskTier]) -> None:
    folder, tier = drive
    with contextlib.suppress(OSError), folder.locked(timeout):
        folder.add_to_roster(roster)
    _recover(tier)


def _prepare(folder: Folder, settings: Settings, timeout: float) -> DiskTier | str:
    """Create the folder. Returns its tier, which has yet to `recover`, or why it can never be used."""
    if folder.is_read_only():
        log.warning("%s is read-only: its records are served, and nothing is saved there.", folder.root)
        return ReadOnlyTier(folder, POLICIES[settings.policy], timeout)
    if kind := network_filesystem(folder.root):
        return f"is on a network file system ({kind}), where the index's locks are unsafe"
    if problem := folder.length_problem():
        return problem
    try:
        folder.create()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A full disk may pass.
            raise
    return _tier(folder, settings, timeout)


def _tier(folder: Folder, settings: Settings, timeout: float) -> DiskTier:
    return DiskTier(folder, settings.disk_size, POLICIES[settings.policy], timeout)


def _check_room(tiers: Sequence[DiskTier], cap: int | None) -> None:
    """Warn of a `disk_size` that a drive cannot hold. Folders that are on one drive share its room."""
    by_drive = defaultdict[int, list[DiskTier]](list)
    with contextlib.suppress(OSError):
        for tier in tiers:
            if tier.is_writable:
                by_drive[nearest_existing(tier.root).stat().st_dev].append(tier)
        for own in by_drive.values():
            room = (free_space(own[0].root) + sum(tier.stats().used or 0 for tier in own)) // len(own)
            if cap and cap > room:
                log.warning(
                    "disk_size is %s, but the drive has room for only %s in %s. It would fill up before anything "
                    "is evicted. Set a smaller disk_size.",
                    *map(format_size, (cap, room)),
                    "each of " * (len(own) > 1) + ", ".join(str(tier.root) for tier in own),
                )


def _recover(tier: DiskTier) -> None:
    for last_try in (False, True):  # The first try may only find out that the index is damaged.
        try:
            return tier.recover()
        except OSError as error:
            if last_try:
                log.warning("Nothing can be saved in %s yet (%s). Requests go on meanwhile.", tier.root, error)


def _describe(error: OSError | str) -> str:
    if isinstance(error, str):
        return error
    return "is not a folder" if error.errno in (errno.EEXIST, errno.ENOTDIR) else f"cannot be used ({error.strerror})"


def _refusal(folder: Folder, problem: str) -> SettingsError:
    return SettingsError(f"disk: {folder.root} {problem}. Example: a local folder such as ~/kv, or off")
