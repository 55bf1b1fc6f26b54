"""Run a folder's long chores in the background, in steps so short that no request and no other process waits."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from kvkeep.host.threads import ThreadPool
from kvkeep.tiers.disk.folder import Folder

Chore = Callable[[], Iterator[None]]
"""It yields between its steps, outside any transaction."""

_POLL_SECONDS = 0.2
_BUSY_SECONDS, _REST_SECONDS = 0.2, 0.11
"""A chore rests this often and this long. A process that waits for SQLite's lock tries again every 0.1 s."""
_STEP_PAUSE_SECONDS = 0.001


class Upkeep:
    """One process at a time does chores in a folder. If it dies, the next goes on. `on_fault` hears of a failed one."""

    def __init__(self, folder: Folder, on_fault: Callable[[OSError], None]) -> None:
        self._folder, self._on_fault = folder, on_fault
        self._thread = ThreadPool("disk-upkeep", 1)
        self._waiting: set[Chore] = set()
        self._is_closed = threading.Event()
        self._unfinished: list[Chore] = []

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def request(self, chore: Chore, *, alone: bool = True) -> None:
        """Run a chore soon, unless it is waiting already. Without `alone`, it does not wait for other processes."""
        if chore not in self._waiting:
            self._waiting.add(chore)
            self._unfinished.append(chore)
            self._thread.submit(partial(self._run, chore, alone))

    def wait(self, seconds: float) -> None:
        """Give the chores so far this long to end."""
        is_over = threading.Event()
        if self._thread.submit(is_over.set):
            is_over.wait(seconds)

    def close(self, deadline: float) -> None:
        """Stop after the step in progress. The next store that opens the folder does the rest."""
        self._is_closed.set()
        self._thread.close(deadline)

    def _run(self, chore: Chore, alone: bool) -> None:
        self._waiting.discard(chore)
        try:
            while not self._is_closed.is_set():
                with self._folder.upkeep_lock() if alone else contextlib.nullcontext(True) as is_ours:
                    if is_ours:
                        return self._pace(chore())
                self._is_closed.wait(_POLL_SECONDS)
        except OSError as error:
            if not self._is_closed.is_set():
                self._on_fault(error)
        finally:
            self._unfinished.remove(chore)

    def _pace(self, steps: Iterator[None]) -> None:
        rested = time.monotonic()
        for _ in steps:
            is_due = time.monotonic() - rested > _BUSY_SECONDS
            if self._is_closed.wait(_REST_SECONDS if is_due else _STEP_PAUSE_SECONDS):
                return
            rested = time.monotonic() if is_due else rested
