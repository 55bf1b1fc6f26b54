"""Short texts that a front wants to find again after a restart, such as the result of a model's probe."""

import contextlib
import queue
import time
from collections.abc import Callable, Sequence
from typing import cast

from kvkeep.core.keys import digest
from kvkeep.eviction.policy import from_text, to_text
from kvkeep.host.interrupts import uninterrupted
from kvkeep.host.threads import ThreadPool
from kvkeep.tiers.base import MetadataTier, Tier

_LEARNT = "learnt in RAM"


class Metadata:
    """It is in the nearest tier that keeps any, and can be lost at any time. Waits end after `timeout`."""

    def __init__(self, tiers: Sequence[Tier], timeout: float) -> None:
        self._tier = next((cast("MetadataTier", tier) for tier in tiers if tier.keeps_metadata), None)
        self._timeout = timeout
        self._worker = ThreadPool("metadata", 1)

    def recall(self, name: str) -> str | None:
        seal, _, text = (self._call(lambda tier: tier.recall(name)) or "").partition(" ")
        return text if seal == digest(name, text).hex() else None

    def remember(self, name: str, text: str) -> None:
        self._call(lambda tier: tier.remember(name, f"{digest(name, text).hex()} {text}"))

    def recall_learnt(self) -> bytes:
        """What the RAM tier's policy had learnt when it was last kept, or nothing."""
        return from_text(self._call(lambda tier: tier.recall(_LEARNT)))

    def keep_learnt(self, learnt: bytes) -> None:
        """Keep that in the background."""

        def task(tier: MetadataTier) -> None:
            with contextlib.suppress(OSError):
                tier.remember(_LEARNT, to_text(learnt))

        if (tier := self._tier) is not None:
            self._worker.submit(lambda: task(tier))

    def close(self) -> None:
        self._worker.close(time.monotonic() + self._timeout)

    def _call(self, operation: Callable[[MetadataTier], str | None]) -> str | None:
        if (tier := self._tier) is None:
            return None
        answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()

        def task() -> None:
            answer = None
            with contextlib.suppress(OSError):
                answer = operation(tier)
            answers.put(answer)

        with uninterrupted():
            self._worker.submit(task)
        try:
            return answers.get(timeout=self._timeout)
        except queue.Empty:
            return None
