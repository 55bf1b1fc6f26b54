"""One direction of one drive among several. Its work runs on threads of its own, so that a caller can give up on it."""

import errno
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from kvkeep.core.deadlines import allowance
from kvkeep.host.threads import ThreadPool
from kvkeep.tiers.base import StrayTransferError
from kvkeep.tiers.disk.drives import start
from kvkeep.tiers.health import Health, RestingError

R = TypeVar("R")

_SLICES = 8
"""A wait is counted in slices, so that a pause of the whole process uses up only one."""
_PATIENCE = 0.4
"""The share of a transfer's allowance for which a drive may move nothing. At half, the whole tier would be overdue."""


class StalledError(StrayTransferError, RestingError):
    """A drive has not answered in time. It is rested, and the tier as a whole is not to blame."""


class Lane:
    """`operations` names the direction in the log."""

    def __init__(self, operations: str, root: Path, threads: int, timeout: float) -> None:
        self._root, self._timeout = root, timeout
        self._health = Health("disk", f"{operations} {root} in", timeout)
        self._threads = ThreadPool("disk-drive", threads)
        self._abandoned: list[Future[Any]] = []
        self._moving: list[int] = []
        self._moved = 0
        self._has_failed = False

    @property
    def is_stuck(self) -> bool:
        """Whether work that was given up on has yet to end."""
        return not all(future.done() for future in self._abandoned)

    @property
    def is_open(self) -> bool:
        return self._health.available() and not self.is_stuck

    @property
    def is_sound(self) -> bool:
        """Whether it is open, and its last work succeeded."""
        return self.is_open and not self._has_failed

    def start(self, work: Callable[[], R], size: int = 0) -> Future[R]:
        def watched() -> R:
            try:
                with self._health.watch(size):
                    result = work()
            except OSError:
                self._has_failed = True
                raise
            self._has_failed = False
            return result

        return start(self._threads, watched)

    def transfer(self, work: Callable[[], R], size: int) -> R:
        """Do work that moves `size` bytes. A drive that ends other transfers meanwhile is busy, and gets longer."""
        self._moving.append(size)
        try:
            future, moved, idle = self.start(work, size), self._moved, 0
            seconds = allowance(self._timeout, sum(self._moving)) * _PATIENCE / _SLICES
            for _ in range(int(_SLICES / _PATIENCE)):
                if wait([future], seconds).done:
                    self._moved += 1
                    return future.result()
                moved, idle = self._moved, idle + 1 if self._moved == moved else 1
                if idle == _SLICES:
                    break
            raise self.abandon(future)
        finally:
            self._moving.remove(size)

    def abandon(self, future: Future[Any]) -> StalledError:
        self._abandoned = [*(other for other in self._abandoned if not other.done()), future]
        self._health.blame()
        return StalledError(errno.ETIMEDOUT, f"{self._root} does not answer")

    def close(self, deadline: float) -> None:
        self._threads.close(0 if self.is_stuck else deadline)


def ask(questions: Mapping[Lane, Callable[[], R]], seconds: float) -> dict[Lane, R]:
    """The answers that the open lanes give within `seconds`. If there is none, it raises an OSError."""
    futures = {lane: lane.start(question) for lane, question in questions.items() if lane.is_open}
    for _ in range(_SLICES):
        if not wait(futures.values(), seconds / _SLICES).not_done:
            break
    answers: dict[Lane, R] = {}
    fault: OSError = RestingError("all drives are resting")
    for lane, future in futures.items():
        try:
            if not future.done():
                raise lane.abandon(future)
            answers[lane] = future.result()
        except OSError as error:
            fault = error
    if not answers:
        raise fault
    return answers
