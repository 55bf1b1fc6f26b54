"""List, erase and clear the tier from outside a store. Engines may be using it meanwhile, and nothing is created."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kvkeep.core.extents import aligned
from kvkeep.core.stamps import Stamp
from kvkeep.tiers.shared_ram.file import NAME, DamagedFileError, TierFile
from kvkeep.tiers.shared_ram.folder import check_folder
from kvkeep.tiers.shared_ram.locks import ATTACHED, COPYING, IndexHeldError, Locks, is_stopped
from kvkeep.tiers.shared_ram.replacing import replace, retire
from kvkeep.tiers.shared_ram.table import Table

_PATIENCE = 2.0
_TURN_SECONDS, _PAUSE_SECONDS = 0.02, 0.005
"""An erasure locks the index for this long at a time, and then leaves it to the engines for this long."""


class Listed(NamedTuple):
    """One chunk. `size` is the memory that it takes, and `saved` is in seconds since 1970."""

    stamp: Stamp
    size: int
    saved: float


class Survey(NamedTuple):
    """What a folder's tier holds. It has no cap before its first use."""

    cap: int | None
    chunks: list[Listed]
    memory: int = 0
    """What its file takes, with the index and the room that is free."""
    frozen_holder: int | None = None
    """The id of a stopped process that has locked the index."""


def survey(folder: Path) -> Survey:
    if (file := _open(folder)) is None:
        return Survey(None, [])
    table = Table(file)
    chunks = [Listed(table.stamp(row), aligned(table.size[row]), table.saved[row]) for row in table.rows()]
    with contextlib.closing(Locks(file)) as locks:
        holder = locks.holder()
    return Survey(file.cap, chunks, os.fstat(file.fd).st_blocks * 512, holder if is_stopped(holder) else None)


def erase(folder: Path, selects: Callable[[Stamp, float], bool], dry_run: bool = False) -> list[int]:
    """Remove the chunks that `selects` takes by their stamp and time, and return their sizes.

    They are misses at once. Their memory is zeroed, or given back to the system if no engine is running.
    """
    if (file := _open(folder)) is None:
        return []
    table = Table(file)
    rows = [row for row in range(file.header.rows) if table.serial[row] and selects(table.stamp(row), table.saved[row])]
    sizes = [aligned(table.size[row]) for row in rows if table.ready[row]]
    if rows and not dry_run:
        erase_rows(table, rows, _PATIENCE)
        with contextlib.closing(Locks(file)) as locks:
            if locks.take(ATTACHED) and file.is_current():
                replace(file, locks, file.cap)
    return sizes


def clear(folder: Path) -> list[int]:
    """Remove the tier with its cap, and give its memory back. Returns the sizes of the chunks that it held."""
    if (file := _open(folder)) is None:
        with contextlib.suppress(FileNotFoundError):  # It may be damaged.
            (folder / NAME).unlink()
        return []
    table = Table(file)
    sizes = [aligned(table.size[row]) for row in table.rows()]
    with contextlib.closing(Locks(file)) as locks:
        if retire(file, locks):
            file.give_back()
    return sizes


def erase_rows(table: Table, rows: Sequence[int], patience: float) -> None:
    """Hide records, which needs no lock, and then free and zero them. What is left is done by the next save."""
    for row in rows:
        table.erased[row] = True
        table.hide(row)
    with contextlib.closing(Locks(table.file)) as locks, contextlib.suppress(IndexHeldError):
        waiting = list(rows)
        while waiting and locks.take(COPYING, shared=True) and table.file.is_current():
            with locks.index(patience):
                end = time.monotonic() + _TURN_SECONDS
                while waiting and time.monotonic() < end:
                    if table.serial[row := waiting.pop()] and table.erased[row] and not table.owner[row]:
                        table.free(row)
                        table.header.used -= aligned(table.size[row])
            locks.drop(COPYING)
            time.sleep(_PAUSE_SECONDS if waiting else 0)


def _open(folder: Path) -> TierFile | None:
    check_folder(folder)
    try:
        return TierFile.open(folder)
    except DamagedFileError:
        return None
