"""The disk tier's folder, its room and direct I/O. A folder that does not exist yet is judged by its parent."""

import contextlib
import errno
import fcntl
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kvkeep.core.extents import ALIGN
from kvkeep.host.filesystems import filesystem, nearest_existing, network_filesystem
from kvkeep.host.memory import allocate
from kvkeep.host.sizes import enough, format_size
from kvkeep.operations.checks.finding import Finding
from kvkeep.operations.scanning import record_names
from kvkeep.settings import MIN_DISK_SIZE, Settings
from kvkeep.tiers.disk.direct import write_all
from kvkeep.tiers.disk.folder import Folder

_MOVE = "Set disk to a folder on a local disk, such as an NVMe drive."


def check(settings: Settings) -> Iterator[Finding]:
    if settings.folder is None:
        yield Finding("disk", "ok", "The disk tier is off.")
        return
    folder = Folder(settings.folder)
    if kind := network_filesystem(folder.root):
        yield Finding("disk", "problem", f"{folder.root} is on a network file system ({kind}).", _MOVE)
        return
    try:
        place = nearest_existing(folder.records)
        direct = _writes_directly(place)
        findings = [_folder(folder), _room(folder, place, settings.disk_size), _direct_io(direct)]
    except OSError as error:
        fix = _MOVE
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "Free some space there; `kvkeep clear` removes kvkeep's records."
        elif isinstance(error, PermissionError):
            fix = "Run as the folder's owner, or set disk to a folder that you can write to."
        findings = [Finding("disk", "problem", f"{folder.root} cannot be used ({error.strerror}).", fix)]
    yield from findings


def _writes_directly(place: Path) -> bool:
    """Write as the tier does, to a file that has no name."""
    with tempfile.TemporaryFile(dir=place, buffering=0) as file:
        write_all(file.fileno(), [allocate(ALIGN)])
        return bool(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT)


def _folder(folder: Folder) -> Finding:
    kind = filesystem(folder.root) or "an unknown file system"
    if kind in ("tmpfs", "ramfs"):
        return Finding("disk", "warning", f"{folder.root} is on {kind}: it takes memory, until a reboot.", _MOVE)
    if not folder.records.exists():
        return Finding("disk", "ok", f"{folder.root} is on {kind}, and will be set up when it is first used.")
    if folder.records.stat().st_mode & 0o077:
        detail = f"Other users may enter {folder.records}, and KV reveals the prompt."
        return Finding("disk", "warning", detail, f"Run: chmod -R go= {shlex.quote(str(folder.records))}")
    return Finding("disk", "ok", f"{folder.root} is on {kind}, and can be written to.")


def _room(folder: Folder, place: Path, explicit: int | None) -> Finding:
    free, cap = shutil.disk_usage(place).free, explicit or folder.read_cap()
    if cap is None:
        return Finding("disk space", "ok", f"The cap will be a tenth of the {format_size(free)} that is free.")
    room = free
    for name in record_names(folder) if cap > free else ():
        with contextlib.suppress(FileNotFoundError):
            room += os.lstat(folder.record(name)).st_size
    detail = f"The cap is {format_size(cap)}, and {format_size(free)} is free."
    if cap <= room:
        return Finding("disk space", "ok", detail)
    fix = f"Set disk_size to {enough(max(room * 9 // 10, MIN_DISK_SIZE))} or less, or free some space."
    return Finding("disk space", "warning", f"{detail} The disk would fill up before anything is evicted.", fix)


def _direct_io(direct: bool) -> Finding:
    if direct:
        return Finding("direct I/O", "ok", "Records bypass the page cache.")
    detail = "The file system refuses direct I/O, so records pass through the page cache and take memory there."
    return Finding("direct I/O", "warning", detail, "Set disk to a folder on ext4 or XFS.")
