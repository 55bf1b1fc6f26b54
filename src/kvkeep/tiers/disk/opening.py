"""Turn the `disk` and `disk_size` settings into an open tier."""

import errno
import logging
import shutil

from kvkeep.errors import SettingsError
from kvkeep.eviction import POLICIES
from kvkeep.host.filesystems import nearest_existing, network_filesystem
from kvkeep.host.sizes import format_size
from kvkeep.settings import MIN_DISK_SIZE, Settings
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.disk.tier import DiskTier

log = logging.getLogger("kvkeep")

_MIN_LOCK_SECONDS = 2.0
"""The least time for which a worker waits for another process's lock. Requests have their own deadline."""


def open_disk(settings: Settings) -> DiskTier | None:
    """Open the disk tier. An unusable folder is an error if it was asked for, and a warning if it is the default."""
    if settings.folder is None:
        return None
    folder = Folder(settings.folder)
    if problem := _prepare(folder):
        if settings.disk is not None:
            raise SettingsError(f"disk: {folder.root} {problem}. Example: a local folder such as ~/kv, or off")
        log.warning("Going without a disk tier: %s %s. Set `disk` to a local folder.", folder.root, problem)
        return None
    timeout = max(settings.timeout, _MIN_LOCK_SECONDS)
    cap = _settle_cap(folder, settings.disk_size, timeout)
    tier = DiskTier(folder, cap, POLICIES[settings.policy], timeout)
    for last_try in (False, True):  # The first try may only find out that the index is damaged.
        try:
            tier.recover()
            break
        except OSError as error:
            if last_try:
                log.warning("The disk tier is not usable yet (%s). Requests go on without it until it is.", error)
    return tier


def _prepare(folder: Folder) -> str | None:
    """Create the folder. Returns what is wrong with it, if it cannot be used."""
    if kind := network_filesystem(folder.root):
        return f"is on a network file system ({kind}), where the index's locks are unsafe"
    try:
        folder.create()
    except FileExistsError:
        return "is not a folder"
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A full disk may pass.
            return f"cannot be used ({error.strerror})"
    return None


def _settle_cap(folder: Folder, explicit: int | None, timeout: float) -> int:
    """The cap to use: the setting, else the folder's own, else a tenth of the free space. It is recorded there."""
    cap = explicit or max(shutil.disk_usage(nearest_existing(folder.root)).free // 10, MIN_DISK_SIZE)
    try:
        with folder.locked(timeout):
            remembered = folder.read_cap()
            if remembered is not None and explicit in (None, remembered):
                return remembered
            folder.write_cap(cap)
            if remembered is not None:
                log.warning("The cap on %s is now %s; it was %s.", folder.root, *map(format_size, (cap, remembered)))
    except OSError as error:
        log.warning("Could not record the cap on %s: %s", folder.root, error)
    return cap
