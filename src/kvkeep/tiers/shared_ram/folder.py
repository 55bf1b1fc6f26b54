"""Whether a folder can hold the tier, and how large that may be."""

import contextlib
import os
import shutil
import stat
from pathlib import Path
from typing import NamedTuple

from kvkeep.core.extents import ALIGN
from kvkeep.errors import SettingsError
from kvkeep.host.filesystems import filesystem, nearest_existing
from kvkeep.host.sizes import enough, format_size
from kvkeep.settings import Settings
from kvkeep.tiers.shared_ram.file import NAME

_IN_MEMORY = "tmpfs", "hugetlbfs"
_EXAMPLE = "Example: /dev/shm/kvkeep"


class Problem(NamedTuple):
    """The setting that cannot be used, and two sentences: why not, and what to do."""

    setting: str
    detail: str
    fix: str


def problem_with(folder: Path, ram: int | None = None) -> Problem | None:
    """What keeps a tier of this size out of the folder, which need not exist yet."""
    try:
        status = (existing := nearest_existing(folder)).stat()
    except OSError as error:
        return Problem("ram_folder", f"{folder} cannot be used ({error.strerror}).", _EXAMPLE)
    if not stat.S_ISDIR(status.st_mode):
        return Problem("ram_folder", f"{existing} is not a folder.", _EXAMPLE)
    if (kind := filesystem(existing)) not in _IN_MEMORY:
        detail = f"{folder} is not in memory: its file system is {kind or 'unknown'}, not tmpfs or hugetlbfs."
        return Problem("ram_folder", detail, _EXAMPLE)
    if existing == folder and status.st_uid != os.geteuid():
        detail = f"{folder} belongs to another user (uid {status.st_uid})."
        return Problem("ram_folder", detail, f"Name a folder of your own. Example: /dev/shm/kvkeep-{os.geteuid()}")
    with contextlib.suppress(OSError):
        if (uid := (folder / NAME).lstat().st_uid) != os.geteuid():
            return Problem("ram_folder", f"{folder / NAME} belongs to another user (uid {uid}).", "Remove that file.")
    if not os.access(existing, os.W_OK | os.X_OK, effective_ids=True):
        return Problem("ram_folder", f"{existing} cannot be written.", _EXAMPLE)
    if 0 < (total := shutil.disk_usage(existing).total) < (ram or 0):
        detail = f"{format_size(ram or 0)} does not fit into {folder}, whose {kind} has {format_size(total)}."
        fix = f"Make that larger (in Docker, with --shm-size), or set less. Example: {enough(total // 2)}"
        return Problem("ram", detail, fix)
    return None


def check_folder(folder: Path, ram: int | None = None) -> None:
    if problem := problem_with(folder, ram):
        raise SettingsError(f"{problem.setting}: {problem.detail} {problem.fix}")


def new_cap(settings: Settings) -> int:
    """The cap for a new tier. An automatic one leaves half of the file system to others, such as NCCL."""
    assert settings.ram_folder is not None
    total = shutil.disk_usage(nearest_existing(settings.ram_folder)).total  # It is 0 if there is no limit.
    return settings.ram or max(min(settings.host_ram(), total // 2 or settings.host_ram()) // ALIGN, 1) * ALIGN
