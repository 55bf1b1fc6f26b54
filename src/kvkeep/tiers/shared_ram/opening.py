"""Turn the `ram_folder` and `ram` settings into an open tier."""

import contextlib
import errno
import logging
from pathlib import Path

from kvkeep.errors import SettingsError
from kvkeep.eviction import POLICIES
from kvkeep.host.sizes import format_size
from kvkeep.settings import Settings
from kvkeep.tiers.sealed.key import key_id
from kvkeep.tiers.shared_ram.file import DamagedFileError, TierFile
from kvkeep.tiers.shared_ram.folder import check_folder, new_cap
from kvkeep.tiers.shared_ram.locks import ATTACHED, Locks
from kvkeep.tiers.shared_ram.replacing import replace
from kvkeep.tiers.shared_ram.tier import Options, SharedRamTier

log = logging.getLogger("kvkeep")

_LEAST_PATIENCE = 0.5
"""A save waits for another process's turn at the index for a quarter of `timeout`, and at least this long."""


def open_shared_ram(settings: Settings, *, sets_cap: bool = True) -> SharedRamTier | None:
    """Open the shared RAM tier, or refuse its folder by name."""
    if (folder := settings.ram_folder) is None or settings.ram == 0:
        return None
    check_folder(folder, settings.ram)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        cap = _settle_cap(folder, settings.ram if sets_cap else None) or _first_cap(settings)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A full file system may pass.
            raise SettingsError(
                f"ram_folder: {folder} cannot be used ({error.strerror}). Example: /dev/shm/kvkeep"
            ) from None
        cap = _first_cap(settings)
    patience = max(settings.timeout / 4, _LEAST_PATIENCE)
    return SharedRamTier(folder, Options(cap, POLICIES[settings.policy], patience, key_id(settings), settings.max_age))


def _first_cap(settings: Settings) -> int:
    if (cap := new_cap(settings)) < settings.host_ram() // 4:
        log.warning(
            "The shared RAM tier in %s gets only %s, half of its file system. In Docker, --shm-size makes that larger.",
            *(settings.ram_folder, format_size(cap)),
        )
    return cap


def _settle_cap(folder: Path, explicit: int | None) -> int | None:
    """The cap of the folder's tier, if it has one. It takes the explicit one if no other process is using it."""
    try:
        file = TierFile.open(folder)
    except DamagedFileError:  # The tier replaces it.
        return None
    if file is None or explicit in (None, file.cap):
        return file.cap if file else None
    old, new = format_size(file.cap), format_size(explicit)
    with contextlib.closing(Locks(file)) as locks:
        if locks.take(ATTACHED):
            replace(file, locks, explicit)
            log.warning("The cap on %s is now %s; it was %s.", folder, new, old)
            return explicit
        if not (locks.take(ATTACHED, shared=True) and file.is_current()):  # Another rank is changing it.
            return explicit
    log.warning("The cap on %s stays %s, not %s, since other processes are using it.", folder, old, new)
    return file.cap
