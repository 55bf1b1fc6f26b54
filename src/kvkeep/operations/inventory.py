"""Count a folder's records in groups that look alike. The index gives the totals, and one header tells of a group."""

import contextlib
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from kvkeep.operations.removal import connected
from kvkeep.operations.scanning import Progress, record_names, scan
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.disk.labels import Labels, origin
from kvkeep.tiers.record import Header, RecordError

_FEW_RECORDS = 2000
"""Reading the headers of so many is quick, and also finds those that are damaged."""


class Holding(NamedTuple):
    """Records of one origin. `found` is the header of one, or why it cannot be used; `saved` is that of the newest."""

    found: Header | RecordError
    chunks: int
    size: int
    saved: float


def holdings(folder: Folder, progress: Progress | None) -> Iterator[Holding]:
    """Every record's file counts once. Those that the index does not describe are read."""
    try:
        described, unread = _from_index(folder)
    except (sqlite3.Error, OSError, TypeError, ValueError):  # The index is missing, busy, old or damaged.
        described, unread = [], record_names(folder)
    yield from described
    for record in scan(folder, progress, names=unread):
        yield Holding(record.found, 1, record.file.st_size, record.file.st_mtime)


def _from_index(folder: Folder) -> tuple[list[Holding], list[bytes]]:
    with connected(folder) as connection:
        connection.execute("BEGIN")
        labels = Labels(connection)
        if labels.count() <= _FEW_RECORDS:
            return [], record_names(folder)
        unread, gone = folder.compare(labels.all_names())
        unread.update(labels.missing())
        described = []
        for group in labels.origins(without=gone):
            header = None
            with contextlib.suppress(OSError, RecordError):
                header = folder.read_header(group.newest)
            if header and origin(header) == group.origin:
                described.append(Holding(header, group.chunks, int(group.size), float(group.saved)))
            else:
                unread |= labels.names(group.origin)
    return described, sorted(unread)
