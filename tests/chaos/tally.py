"""Counters in shared memory, so that a process that is killed loses none."""

import mmap
import threading

import numpy as np

FAULTS = (
    "kill",
    "frozen process",
    "full disk",
    "file size limit",
    "I/O error",
    "short transfer",
    "lost write",
    "stalled write",
    "stalled read",
    "flipped file",
    "cut file",
    "swapped file",
    "deleted file",
    "damaged index",
    "cleared folder",
    "read-only folder",
    "frozen pool",
    "restarted pool",
    "damaged pool value",
    "throttled request",
    "expired credentials",
    "cut-off body",
    "failed pinning",
    "abort",
)
_FIELDS = (
    *FAULTS,
    *(f"met {kind}" for kind in FAULTS),
    "operations",
    "loads",
    "checked bytes",
    "from ram",
    "from disk",
    "from pool",
    "stores",
    "denials",
    "pool calls",
    "read-only turns",
    "at work",
    "spared",
    "overrun ms",
    "warm memory",
    "last memory",
    "stop",
)
_COLUMN = {name: column for column, name in enumerate(_FIELDS)}


class Tally:
    """One row for each process. Row 0 is the parent's."""

    def __init__(self, rows):
        self._table = np.frombuffer(mmap.mmap(-1, rows * len(_FIELDS) * 8), np.int64).reshape(rows, -1)
        self._lock = threading.Lock()
        self.row = 0

    def add(self, name, amount=1):
        with self._lock:
            self._table[self.row, _COLUMN[name]] += amount

    def set(self, name, value):
        self._table[self.row, _COLUMN[name]] = value

    def fault(self, kind, met):
        """Count a fault that has happened. It is met if the product has run into it."""
        self.add(kind)
        self.add(f"met {kind}", bool(met))

    def rows(self, name):
        return self._table[:, _COLUMN[name]].tolist()

    def __getitem__(self, name):
        return sum(self.rows(name))

    def faults(self):
        return int(self._table[:, : len(FAULTS)].sum())
