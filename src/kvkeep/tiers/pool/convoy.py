"""Join the calls of several threads into one."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Convoy(Generic[T, R]):
    """One batch is under way at a time, on a thread of its own. The items that arrive meanwhile make the next.

    The thread gives way to others, since `send` may spin while it waits for them.
    """

    def __init__(self, send: Callable[[list[T]], list[R]]) -> None:
        self._send = send
        self._waiting: queue.SimpleQueue[tuple[T, Future[R]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="kvkeep-pool-transfer", daemon=True).start()

    def __call__(self, item: T) -> R:
        result: Future[R] = Future()
        self._waiting.put((item, result))
        return result.result()

    def close(self) -> None:
        """No call may be under way."""
        self._waiting.put(None)

    def _work(self) -> None:
        with contextlib.suppress(OSError):
            os.nice(10)  # On Linux, this is the thread's own.
        while first := self._waiting.get():
            self._answer([first, *filter(None, (self._waiting.get() for _ in range(self._waiting.qsize())))])
            del first

    def _answer(self, batch: list[tuple[T, Future[R]]]) -> None:
        try:
            answers = list(zip(batch, self._send([item for item, _ in batch]), strict=True))
        except Exception as error:
            for _, result in batch:
                result.set_exception(error)
        else:
            for (_, result), answer in answers:
                result.set_result(answer)
