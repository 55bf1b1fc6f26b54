"""Tell which file system holds a folder, and how full it is. On a network one, SQLite's locks cannot be trusted."""

import os
import re
import shutil
from pathlib import Path

_NETWORK = re.compile(
    r"nfs\d?|cifs|smb3|smbfs|9p|afs|ceph|lustre|gpfs|beegfs|wekafs|panfs|pvfs2|ocfs2|gfs2"
    r"|fuse\.(sshfs|s3fs|gcsfuse|rclone|juicefs|glusterfs|ceph-fuse|blobfuse2?|mountpoint-s3|mfs)"
)
_MOUNTS = Path("/proc/self/mounts")
_LEAST_FREE = 1 << 20


def nearest_existing(path: Path) -> Path:
    """The path itself if it exists, and else its nearest parent that does."""
    return next(level for level in (path, *path.parents) if level.exists())


def free_space(path: Path) -> int:
    """The bytes that can still be written at `path`, which need not exist."""
    return shutil.disk_usage(nearest_existing(path)).free


def is_full(path: Path) -> bool:
    """Whether there is next to no room at `path`, for bytes or for files."""
    status = os.statvfs(nearest_existing(path))
    has_no_files = status.f_files > 0 and status.f_favail < 4
    return has_no_files or (status.f_blocks > 0 and status.f_bavail * status.f_frsize < _LEAST_FREE)


def is_nearly_full(path: Path) -> bool:
    """Whether so little is free at `path` that it says nothing of the room there will be: 5%, or 10 MiB."""
    _, used, free = shutil.disk_usage(nearest_existing(path))
    return free < max((used + free) // 20, 10 * _LEAST_FREE)


def network_filesystem(path: Path) -> str | None:
    """The type of the file system that holds `path`, if it is a network one."""
    kind = filesystem(path)
    return kind if _NETWORK.fullmatch(kind) else None


def filesystem(path: Path) -> str:
    """The type of the file system that holds `path`, or an empty string if the system does not tell."""
    return _mount(path)[1]


def mount_point(path: Path) -> Path:
    """Where the file system that holds `path` is mounted."""
    return _mount(path)[0]


def _mount(path: Path) -> tuple[Path, str]:
    path, deepest, kind = Path(os.path.realpath(path)), Path("/"), ""
    try:
        mounts = _MOUNTS.read_text(errors="surrogateescape").split("\n")
    except OSError:
        return deepest, kind
    for line in filter(None, mounts):
        _, escaped, mount_kind, *_ = line.split(" ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        if path.is_relative_to(point) and point.is_relative_to(deepest):
            deepest, kind = point, mount_kind
    return deepest, kind
