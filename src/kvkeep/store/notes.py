"""Short texts that a front wants to find again after a restart, such as the result of a model's probe."""

import contextlib
import queue
import time
from collections.abc import Callable

from kvkeep.core.keys import digest
from kvkeep.store.workers import Workers
from kvkeep.tiers.disk.tier import DiskTier


class Notes:
    """A note can be lost at any time. Like every wait for a tier, these end after `timeout`."""

    def __init__(self, disk: DiskTier | None, timeout: float) -> None:
        self._disk = disk
        self._timeout = timeout
        self._worker = Workers("notes", int(disk is not None))

    def recall(self, name: str) -> str | None:
        seal, _, text = (self._call(lambda disk: disk.recall(name)) or "").partition(" ")
        return text if seal == digest(name, text).hex() else None

    def remember(self, name: str, text: str) -> None:
        self._call(lambda disk: disk.remember(name, f"{digest(name, text).hex()} {text}"))

    def close(self) -> None:
        self._worker.close(time.monotonic() + self._timeout)

    def _call(self, operation: Callable[[DiskTier], str | None]) -> str | None:
        if (disk := self._disk) is None:
            return None
        answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()

        def task() -> None:
            answer = None
            with contextlib.suppress(OSError):
                answer = operation(disk)
            answers.put(answer)

        self._worker.submit(task)
        try:
            return answers.get(timeout=self._timeout)
        except queue.Empty:
            return None
