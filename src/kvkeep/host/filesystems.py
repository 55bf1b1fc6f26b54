"""Tell which file system holds a folder. On a network one, SQLite's locks cannot be trusted."""

import os
import re
from pathlib import Path

_NETWORK = re.compile(
    r"nfs\d?|cifs|smb3|smbfs|9p|afs|ceph|lustre|gpfs|beegfs|wekafs|panfs|pvfs2|ocfs2|gfs2"
    r"|fuse\.(sshfs|s3fs|gcsfuse|rclone|juicefs|glusterfs|ceph-fuse|blobfuse2?|mountpoint-s3|mfs)"
)
_MOUNTS = Path("/proc/self/mounts")


def nearest_existing(path: Path) -> Path:
    """The path itself if it exists, and else its nearest parent that does."""
    return next(level for level in (path, *path.parents) if level.exists())


def network_filesystem(path: Path) -> str | None:
    """The type of the file system that holds `path`, if it is a network one."""
    kind = filesystem(path)
    return kind if _NETWORK.fullmatch(kind) else None


def filesystem(path: Path) -> str:
    """The type of the file system that holds `path`, or an empty string if the system does not tell."""
    try:
        mounts = _MOUNTS.read_text(errors="surrogateescape").split("\n")
    except OSError:
        return ""
    path = Path(os.path.realpath(path))
    depth, kind = -1, ""
    for line in filter(None, mounts):
        _, escaped, mount_kind, *_ = line.split(" ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        if path.is_relative_to(point) and len(point.parts) >= depth:
            depth, kind = len(point.parts), mount_kind
    return kind
