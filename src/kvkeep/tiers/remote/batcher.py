"""Join the calls of several threads into one."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from kvkeep.tiers.base import StrayTransferError

T = TypeVar("T")
R = TypeVar("R")

_NICENESS = 10
_WATCH_SECONDS = 0.25


class Batcher(Generic[T, R]):
    """One batch is under way at a time, on a thread of its own. The items that arrive meanwhile make the next.

    The thread gives way to others, since `send` may spin while it waits for them. A batch that takes longer than
    `allowed` fails with StrayTransferError, and is left to its thread. A new one takes over.
    """

    def __init__(self, send: Callable[[list[T]], list[R]], allowed: Callable[[list[T]], float]) -> None:
        self._send, self._allowed = send, allowed
        self._changed = threading.Condition()
        self._waiting: list[tuple[T, Future[R]]] = []
        self._under_way: list[Future[R]] = []
        self._deadline = 0.0
        self._thread: threading.Thread | None = None

    def __call__(self, item: T) -> R:
        result: Future[R] = Future()
        with self._changed:
            self._waiting.append((item, result))
            self._changed.notify()
        while not result.done():
            self._watch()
            with contextlib.suppress(TimeoutError):
                result.exception(_WATCH_SECONDS)
        return result.result()

    def close(self) -> None:
        with self._changed:
            self._thread = None
            self._changed.notify()

    def _watch(self) -> None:
        with self._changed:
            if self._under_way and time.monotonic() > self._deadline:
                for result in self._under_way:
                    result.set_exception(StrayTransferError("a peer does not answer"))
                self._under_way, self._thread = [], None
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="kvkeep-pool-transfer", daemon=True)
                self._thread.start()

    def _work(self) -> None:
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)  # On Linux, this is the thread's own.
        while items := self._next_batch():
            try:
                answers: list[R] | Exception = self._send(items)
            except Exception as error:
                answers = error
            del items
            self._answer(answers)

    def _next_batch(self) -> list[T]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_replaced())
            if self._is_replaced():
                return []
            items, self._under_way = [item for item, _ in self._waiting], [result for _, result in self._waiting]
            self._waiting, self._deadline = [], time.monotonic() + self._allowed(items)
            return items

    def _answer(self, answers: list[R] | Exception) -> None:
        with self._changed:
            if self._is_replaced():
                return
            for at, result in enumerate(self._under_way):
                if isinstance(answers, Exception):
                    result.set_exception(answers)
                else:
                    result.set_result(answers[at])
            self._under_way = []

    def _is_replaced(self) -> bool:
        return self._thread is not threading.current_thread()
