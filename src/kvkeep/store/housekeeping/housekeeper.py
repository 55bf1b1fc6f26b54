"""The thread that obeys erasures, expires old records and notes namespaces, so that no request waits for any of it."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable

from kvkeep.core.stamps import Selection
from kvkeep.settings import Settings
from kvkeep.store.housekeeping.namespaces import Namespaces
from kvkeep.store.housekeeping.notices import Listener
from kvkeep.store.planning.manager import Manager
from kvkeep.store.transfer.worker import Worker
from kvkeep.tiers.sealed.key import load_secret

log = logging.getLogger("kvkeep")

_ROUND_SECONDS = 0.25


class Housekeeper:
    """Looks after the halves of a store that are in this process. With no folder, it has no thread."""

    def __init__(self, settings: Settings, *, manager: Manager | None = None, worker: Worker | None = None) -> None:
        self._manager, self._worker, self._timeout = manager, worker, settings.timeout
        self.namespaces = Namespaces(settings.roots, load_secret(settings))
        if manager is not None:
            manager.on_use = self.namespaces.use
        self._listeners = list(map(Listener, settings.roots))
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        """Each starts a round, and is called after it. None makes it the last."""
        self._thread = threading.Thread(target=self._work, name="kvkeep-housekeeper", daemon=True)
        if self._listeners:
            self._thread.start()
            self._wait_for_round()  # From here on, `clear` knows of this store.

    def flush(self) -> None:
        """Wait until the folders know of all namespaces so far."""
        if self.namespaces.has_news:
            self._wait_for_round()

    def close(self) -> None:
        if self._thread.is_alive():
            self._calls.put(None)
            self._thread.join(self._timeout)

    def _wait_for_round(self) -> None:
        if self._thread.is_alive():
            ended = queue.SimpleQueue[None]()
            self._calls.put(lambda: ended.put(None))
            with contextlib.suppress(queue.Empty):
                ended.get(timeout=self._timeout)

    def _work(self) -> None:
        is_last = False
        while not is_last:
            call = None
            with contextlib.suppress(queue.Empty):
                is_last = (call := self._calls.get(timeout=_ROUND_SECONDS)) is None
            try:
                self._round()
            except Exception:
                log.exception("Looking after the folders failed.")
            if call is not None:
                call()
        for listener in self._listeners:
            listener.close()

    def _round(self) -> None:
        for listener in self._listeners:
            with contextlib.suppress(OSError):  # The folder is gone or read-only, so `clear` can do nothing there.
                listener.poll(self._obey)
        self.namespaces.write()

    def _obey(self, selection: Selection) -> None:
        if self._manager is not None:
            self._manager.eraser.inbox.append(selection)
        if self._worker is not None:
            self._worker.stop_saves(selection)
