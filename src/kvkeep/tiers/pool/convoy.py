"""Join the calls of several threads into one."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Convoy(Generic[T, R]):
    """One batch is under way at a time. The items that arrive meanwhile make the next."""

    def __init__(self, send: Callable[[list[T]], list[R]]) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._waiting: list[tuple[T, Future[R]]] = []
        self._is_under_way = False

    def __call__(self, item: T) -> R:
        result: Future[R] = Future()
        with self._changed:
            self._waiting.append((item, result))
            self._changed.wait_for(lambda: result.done() or not self._is_under_way)
            if result.done():
                return result.result()
            batch, self._waiting, self._is_under_way = self._waiting, [], True
        try:
            for (_, waiter), answer in zip(batch, self._send([item for item, _ in batch]), strict=True):
                waiter.set_result(answer)
        except Exception as error:
            for _, waiter in batch:
                if not waiter.done():
                    waiter.set_exception(error)
        with self._changed:
            self._is_under_way = False
            self._changed.notify_all()
        return result.result()
