"""Repair the index after a crash or a loss, from the record files, which are the truth.

A few differences are settled at once. Many are left to `rebuild`, which runs in the background. Meanwhile the claim
`UNLISTED` keeps the room of the files that the index lacks, so that the cap holds.
"""

import errno
import logging
import os
import time
from collections.abc import Iterator
from itertools import islice

from kvkeep.core.extents import aligned
from kvkeep.tiers.base import Ref
from kvkeep.tiers.disk.database import Database
from kvkeep.tiers.disk.folder import Folder, remove
from kvkeep.tiers.disk.index import UNLISTED, Index, Standing
from kvkeep.tiers.disk.labels import Label, origin
from kvkeep.tiers.record import Header, NewerFormatError, RecordError, head_length

log = logging.getLogger("kvkeep")

_BATCH, _BATCH_PAGES = 256, 8192
"""The files, and the pages in them, that one transaction handles, so that other processes get their turn."""


def reap(folder: Folder, index: Index, names: set[bytes]) -> None:
    """Undo the writes among `names` whose process has died. It may have got as far as the rename."""
    for name in names - {UNLISTED}:
        if not folder.has_writer(name):
            remove(folder.partial(name))
            if not index.has(name):
                folder.delete(name)
            index.unclaim(name)


def reconcile(folder: Folder, database: Database) -> bool:
    """Match the index to the files, if they differ in few. Returns whether a `rebuild` is needed instead."""
    with database.writing() as index:
        reap(folder, index, index.claims() | folder.partial_names())
        index.recount()
        index.check()
    unlisted, gone = _differences(folder, database)
    if len(unlisted) + len(gone) <= _BATCH:
        for _ in _repair(folder, database, unlisted, gone):
            pass
        return False
    sample = [file.st_size for _, file in folder.files(islice(unlisted, _BATCH))]
    with database.writing() as index:
        if UNLISTED not in index.claims():
            index.claim(Ref(UNLISTED, sum(sample) * len(unlisted) // max(len(sample), 1)))
    message = "Rebuilding the index of %s in the background: it lacks %s records, and lists %s that are gone. %s"
    log.warning(message, folder.root, f"{len(unlisted):,}", f"{len(gone):,}", "Requests go on, with fewer hits.")
    return True


def rebuild(folder: Folder, database: Database) -> Iterator[None]:
    """Match the index to the files, in steps."""
    start = time.monotonic()
    yield from _repair(folder, database, *_differences(folder, database))
    log.info("Rebuilt the index of %s in %.1f s.", folder.root, time.monotonic() - start)


def admit(folder: Folder, database: Database, names: set[bytes] | None) -> Iterator[None]:
    """List these records, or all, which were copied in. One that is not whole is left for its copy to end."""
    waiting = list(_differences(folder, database)[0] if names is None else names)
    for start in range(0, len(waiting), _BATCH):
        with database.reading() as index:
            unlisted = [name for name in waiting[start : start + _BATCH] if not index.has(name)]
        headers = [(header, file) for name, file in folder.files(unlisted) if (header := _header(folder, name))]
        if whole := [header for header, file in headers if file.st_size >= head_length(header) + aligned(header.size)]:
            with database.writing() as index:
                for header in whole:
                    if not index.has(header.name):
                        _adopt(folder, index, header.name, header, Standing(0, index.clock()))
        yield


def label(folder: Folder, database: Database) -> Iterator[None]:
    """Label the records that an older kvkeep has listed, in steps."""
    with database.reading() as index:
        names = index.labels.missing()
    for start in range(0, len(names), _BATCH):
        files = folder.files(names[start : start + _BATCH])
        headers = [(head, file.st_mtime) for name, file in files if (head := _header(folder, name))]
        found = [Label(head.name, origin(head), head.saved_by(written)) for head, written in headers]
        with database.writing() as index:
            index.labels.add(found)
        yield


def _differences(folder: Folder, database: Database) -> tuple[set[bytes], set[bytes]]:
    """The records that the index lacks, and those that it lists although their files are gone."""
    with database.reading() as index:
        listed = index.labels.all_names()
    return folder.compare(listed)


def _repair(folder: Folder, database: Database, unlisted: set[bytes], gone: set[bytes]) -> Iterator[None]:
    """The newest files come first, since they are the likeliest to be hit. Other processes go on meanwhile."""
    files, forgotten = [], list(gone)
    for name, file in folder.files(unlisted):
        files.append((file.st_mtime, name, file.st_size))
        if not len(files) % (16 * _BATCH):
            yield
    files.sort()
    for start in range(0, len(forgotten), _BATCH):
        with database.writing() as index:
            for name in forgotten[start : start + _BATCH]:
                if not os.path.lexists(folder.record(name)):
                    index.remove(name)
        yield
    left = sum(size for _, _, size in files)
    with database.writing() as index:
        score = index.clock()
        _keep_room(index, left)
    while files:
        batch, pages = list[tuple[bytes, Header | None, int]](), 0
        while files and len(batch) < _BATCH and pages < _BATCH_PAGES:
            _, name, size = files.pop()
            batch.append((name, header := _header(folder, name), score))
            pages, score, left = pages + (len(header.keys) if header else 0), score - size, left - size
        with database.writing() as index:
            for name, header, age in batch:
                if not index.has(name):
                    _adopt(folder, index, name, header, Standing(0, age))
            _keep_room(index, left)
        yield


def _keep_room(index: Index, size: int) -> None:
    index.unclaim(UNLISTED)
    if size:
        index.claim(Ref(UNLISTED, size))


def _adopt(folder: Folder, index: Index, name: bytes, header: Header | None, standing: Standing) -> None:
    """A header that could not be read before the transaction is read again, now that nobody can replace its file."""
    path = folder.record(name)
    try:
        header, file = header or folder.read_header(name), os.stat(path)
    except NewerFormatError:
        index.add_foreign(Ref(name, os.path.getsize(path)))
    except (RecordError, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise  # That says nothing about the file.
        folder.delete(name)
    else:
        index.add(header, file.st_size, standing, file.st_mtime)


def _header(folder: Folder, name: bytes) -> Header | None:
    try:
        return folder.read_header(name)
    except (RecordError, OSError):
        return None
