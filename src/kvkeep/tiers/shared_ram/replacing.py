"""Give a tier's memory back, or move its records into a new file.

Memory is never freed in a file that is still the tier: a device that has pinned it would go on reading the old pages.
"""

import contextlib
import os

from kvkeep.core.extents import aligned
from kvkeep.tiers.shared_ram.file import TierFile
from kvkeep.tiers.shared_ram.locks import COPYING, Locks
from kvkeep.tiers.shared_ram.table import Table

_COPYING_SECONDS = 2.0
"""How long copies in flight are waited for. After that, the memory comes back when their processes let go."""
_CARRIED = "used", "until", "level", "place", "parent"


def retire(file: TierFile, locks: Locks) -> bool:
    """Take a file out of its folder. Returns whether no copy touches it any more."""
    if file.is_current():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(file.path)
    return locks.take(COPYING, seconds=_COPYING_SECONDS)


def replace(file: TierFile, locks: Locks, cap: int) -> None:
    """Put a tier of `cap` bytes in the place of one that nobody uses, with the most valuable of its records."""
    is_idle, old = retire(file, locks), Table(file)
    new = Table(TierFile.create(file.folder, cap))
    new.header.clock = old.header.clock
    rows = sorted(old.rows(), key=lambda row: (-old.until[row], -old.level[row], -old.used[row], old.place[row]))
    room, chosen = cap, []
    for row in rows:
        if (room := room - aligned(old.size[row])) < 0:
            break
        chosen.append(row)
    freed = 0
    with contextlib.suppress(OSError):  # If the file system fills up, the rest is lost.
        for row in sorted(chosen, key=old.offset.__getitem__):
            if is_idle:  # So that the move needs little more memory than the tier had.
                file.give_back(freed, freed := old.offset[row])
            _move(old, row, new)
    if is_idle:
        file.give_back()
    new.file.link()  # If an engine has started meanwhile, its own tier stays.


def _move(old: Table, row: int, new: Table) -> None:
    """Append a record to a table that no other process has yet."""
    header, file = new.header, new.file
    keys, start, size = old.keys(row), old.offset[row], aligned(old.size[row])
    offset, target = header.top, header.serial + 1
    slot = new.slot[target - 1] + new.pages[target - 1] or 1
    if target >= file.geometry.rows or slot + len(keys) > file.geometry.slots:
        return
    file.reserve_rows(target + 1)
    file.reserve_slots(slot + len(keys))
    file.reserve_arena(offset + size)
    file.view("arena")[offset : offset + size] = old.file.view("arena")[start : start + size]
    new.add(target, old.part[row], keys, slot, offset, old.size[row], 0)
    new.set_stamp(target, old.stamp(row), old.saved[row])
    for name in _CARRIED:
        new.columns[name][target] = old.columns[name][row]
    new.ready[target] = True
    header.top = header.used = offset + size
