"""Obey erasures, expire old records and note namespaces, in the background, so that no request waits for any of it."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import zip_longest

from kvkeep.core.stamps import Selection
from kvkeep.errors import SettingsError
from kvkeep.host.threads import Alarms, ThreadPool
from kvkeep.settings import Settings
from kvkeep.store.housekeeping.namespaces import Namespaces, is_in_use
from kvkeep.store.housekeeping.notices import Listener
from kvkeep.store.planning.manager import Manager
from kvkeep.store.transfer.worker import Worker
from kvkeep.tiers.base import ExpiringTier
from kvkeep.tiers.shared_ram import contents

_TICK_SECONDS = 0.2
_PATIENT_TICKS = 4


class Housekeeper:
    """Looks after the halves of a store that are in this process, in rounds of chores. With no folder it does nothing.

    While its thread is stuck in a chore, stand-ins do the others, so that a dead drive holds up no other folder.
    """

    def __init__(self, settings: Settings, *, manager: Manager | None = None, worker: Worker | None = None) -> None:
        self._settings, self._manager, self._worker = settings, manager, worker
        self.namespaces = Namespaces(settings)
        self._listeners = [Listener(root, partial(is_in_use, root, settings)) for root in settings.roots]
        chores: list[Callable[[], None]] = [partial(listener.poll, self._obey) for listener in self._listeners]
        if manager is not None:
            manager.on_use = self.namespaces.use
            chores.append(self.namespaces.write)
        if settings.max_age is not None and worker is not None:
            tiers = [each.tier for each in worker.resources.tiers if isinstance(each.tier, ExpiringTier)]
            chores += [partial(_expire, tier, settings.max_age) for tier in tiers]
        self._chores = [(chore, threading.Lock()) for chore in chores]
        self._is_open, self._is_stuck = bool(settings.roots), False
        self._missed_ticks = 0
        if self._is_open:
            self._thread, self._stand_ins = ThreadPool("chores", 1, resident=True), ThreadPool("chores", len(chores))
            self._alarms = Alarms() if worker is None else worker.alarms
            self._tick()
            self._wait_for_round()  # From here on, `clear` knows of this store.

    def flush(self) -> None:
        """Wait until the folders know of all namespaces so far."""
        if self._is_open and self.namespaces.has_news:
            self._wait_for_round()

    def close(self) -> None:
        if self._is_open:
            self._wait_for_round()
            self._is_open = False
            if self._worker is None:
                self._alarms.close()
            deadline = time.monotonic() + (_TICK_SECONDS if self._is_stuck else self._settings.timeout)
            self._thread.close(deadline)
            self._stand_ins.close(deadline)
            self._round()

    def _tick(self) -> None:
        if self._is_open:
            self._missed_ticks += 1
            if self._missed_ticks == 1:
                self._thread.submit(self._own_round)
            elif self._missed_ticks > _PATIENT_TICKS:
                self._stand_ins.submit(self._round)
            self._alarms.set(self, time.monotonic() + _TICK_SECONDS, self._tick)

    def _own_round(self) -> None:
        try:
            self._round()
        finally:
            self._missed_ticks = 0

    def _round(self) -> None:
        """Once this is closed, a round only stops the listeners."""
        for (chore, lock), listener in zip_longest(self._chores, self._listeners):
            if lock.acquire(blocking=False):
                try:
                    with contextlib.suppress(OSError):  # The tiers report a folder's faults.
                        if self._is_open:
                            chore()
                finally:
                    if listener is not None and not self._is_open:
                        listener.close()
                    lock.release()

    def _wait_for_round(self) -> None:
        """After a wait in vain, nobody waits again until that round has ended."""
        ended = queue.SimpleQueue[None]()

        def end() -> None:
            self._is_stuck = False
            ended.put(None)

        if not self._is_stuck:
            self._thread.submit(self._round)
            self._thread.submit(end)
            try:
                ended.get(timeout=self._settings.timeout)
            except queue.Empty:
                self._is_stuck = ended.empty()

    def _obey(self, selection: Selection) -> None:
        if self._manager is not None:
            self._manager.eraser.inbox.append(selection)
        if self._worker is not None:
            self._worker.stop_saves(selection)
            if (folder := self._settings.ram_folder) is not None:  # `clear` may not have been told of it.
                with contextlib.suppress(SettingsError):
                    contents.erase(folder, selection.matches)


def _expire(tier: ExpiringTier, max_age: float) -> None:
    tier.expire(time.time() - max_age)
