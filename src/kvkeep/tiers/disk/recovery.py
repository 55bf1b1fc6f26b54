"""Repair the index after a crash or a loss, from the record files, which are the truth."""

import errno
import os

from kvkeep.tiers.base import Ref
from kvkeep.tiers.disk.database import Database
from kvkeep.tiers.disk.folder import Folder, remove
from kvkeep.tiers.disk.index import Index, Standing
from kvkeep.tiers.record import NewerFormatError, RecordError

_BATCH = 256
"""Files handled in one transaction, so that other processes get their turn."""


def reap(folder: Folder, index: Index, names: set[bytes]) -> None:
    """Undo the writes among `names` whose process has died. It may have got as far as the rename."""
    for name in names:
        if not folder.has_writer(name):
            remove(folder.partial(name))
            if not index.has(name):
                remove(folder.record(name))
            index.unclaim(name)


def reconcile(folder: Folder, database: Database) -> None:
    """Forget records whose file is gone, and adopt files that the index does not know, the oldest first."""
    with database.writing() as index:
        reap(folder, index, index.claims() | folder.partial_names())
        index.recount()
        index.check()
        known = index.hex_names()
    suffix = os.path.splitext(folder.record(bytes(1)))[1]
    if set(os.listdir(folder.records)) == {name + suffix for name in known}:  # As usual. It spares parsing each name.
        return
    differences = sorted({*map(bytes.fromhex, known)} ^ folder.record_names(), key=lambda name: _age(folder, name))
    for start in range(0, len(differences), _BATCH):
        with database.writing() as index:
            for name in differences[start : start + _BATCH]:
                # Other processes have gone on since the listing, so look again.
                if not os.path.lexists(folder.record(name)):
                    index.remove(name)
                elif not index.has(name):
                    _adopt(folder, index, name)


def _adopt(folder: Folder, index: Index, name: bytes) -> None:
    path = folder.record(name)
    try:
        header = folder.read_header(name)
    except NewerFormatError:
        index.add_foreign(Ref(name, os.path.getsize(path)))
    except (RecordError, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise  # That says nothing about the file.
        remove(path)
    else:
        index.set_clock(index.clock() + header.size)
        index.add(header, os.path.getsize(path), Standing(0, index.clock()))


def _age(folder: Folder, name: bytes) -> int:
    try:
        return os.stat(folder.record(name)).st_mtime_ns
    except OSError:
        return 0
