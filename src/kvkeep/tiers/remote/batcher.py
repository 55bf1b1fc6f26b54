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
_IDLE_SECONDS = 0.5


class Batcher(Generic[T, R]):
    """Sends one batch at a time, on a thread that ends when idle. The items that arrive meanwhile make the next batch.

    The thread has a low priority, since `send` may spin while it waits for other threads. A batch that takes longer
    than `allowed` fails with StrayTransferError and is left to its thread, and a new thread takes over.
    """

    def __init__(self, send: Callable[[list[T]], list[R]], allowed: Callable[[list[T]], float]) -> None:
        self._send, self._allowed = send, allowed
        self._changed = threading.Condition()
        self._waiting: list[tuple[T, Future[R]]] = []
        self._under_way: list[Future[R]] = []
        self._deadline = 0.0
        self._is_closed = False
        self._thread: threading.Thread | None = None
        self._started: list[threading.Thread] = []
        """The current thread, and earlier ones that may not have ended."""

    def __call__(self, item: T) -> R:
        result: Future[R] = Future()
        with self._changed:
            self._waiting.append((item, result))
            self._changed.notify()
        while not result.done():
            if not self._ensure_thread(result):
                return self._send([item])[0]
            with contextlib.suppress(TimeoutError):
                result.exception(_WATCH_SECONDS)
        return result.result()

    def close(self, deadline: float) -> None:
        """Let the threads end, and wait for that until the deadline."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._started:
            thread.join(max(deadline - time.monotonic(), 0))

    def _ensure_thread(self, wanted: Future[R]) -> bool:
        """Start a thread if there is none, or its batch is overdue. False if the caller must send its own item."""
        with self._changed:
            if self._under_way and time.monotonic() > self._deadline:
                for result in self._under_way:
                    result.set_exception(StrayTransferError("a peer does not answer"))
                self._under_way, self._thread = [], None
            if self._thread is None and not wanted.done():
                thread = threading.Thread(target=self._work, name="kvkeep-pool-transfer", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # Python refuses new threads as it exits, when the last saves are still written.
                    self._waiting = [entry for entry in self._waiting if entry[1] is not wanted]
                    return False
                self._thread, self._started = thread, [*filter(threading.Thread.is_alive, self._started), thread]
            return True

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
            self._changed.wait_for(lambda: self._waiting or self._is_closed or self._is_replaced(), _IDLE_SECONDS)
            if self._is_replaced():
                return []
            if not self._waiting:
                self._thread = None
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
