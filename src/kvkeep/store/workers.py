"""Threads for the moving half. They are daemons: one that is stuck in a dead disk must not keep the process alive."""

import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

log = logging.getLogger("kvkeep")

Task = Callable[[], object]

MAX_OFFERS = 1024


class Workers:
    """Runs tasks in the order of their arrival."""

    def __init__(self, name: str, count: int) -> None:
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._work, name=f"kvkeep-{name}", daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def submit(self, task: Task) -> None:
        self._tasks.put(task)

    def close(self, deadline: float) -> bool:
        """Finish the queued tasks. Returns whether that happened by the deadline."""
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)

    def _work(self) -> None:
        while task := self._tasks.get():
            _run(task)
            del task  # It may hold the last reference to an engine's tensors.


class Crew:
    """Workers that help a thread with its own tasks. It never waits for one that has not begun."""

    def __init__(self, workers: Workers, count: int) -> None:
        self.workers = workers
        self._count = count

    def run(self, tasks: Iterable[Task]) -> None:
        """Return when every task has ended. If some failed, raise one of their errors."""
        waiting = deque(tasks)
        count, ended = len(waiting), threading.Semaphore(0)
        failures: list[Exception] = []

        def work_off() -> None:
            with contextlib.suppress(IndexError):
                while True:
                    task = waiting.popleft()
                    try:
                        task()
                    except Exception as error:
                        failures.append(error)
                    ended.release()

        for _ in range(min(self._count, count - 1)):
            self.workers.submit(work_off)
        work_off()
        for _ in range(count):
            ended.acquire()
        try:
            if failures:
                raise failures[0]
        finally:
            failures.clear()  # Their tracebacks lead back to this list, and would keep an engine's tensors alive.


class Lane:
    """Lets one piece of work run at a time, without parking a thread. Each must call `leave` when it is over."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._changed = threading.Condition()
        self._line: deque[Task] = deque()

    def enter(self, start: Task) -> None:
        with self._changed:
            self._line.append(start)
            if len(self._line) == 1:
                self._workers.submit(start)

    def offer(self, start: Task) -> None:
        """Enter with work that may be left undone, unless the line is long. A slow tier would let it grow for ever."""
        if len(self._line) < MAX_OFFERS:
            self.enter(start)

    def leave(self) -> None:
        with self._changed:
            self._line.popleft()
            if self._line:
                self._workers.submit(self._line[0])
            self._changed.notify_all()

    def drain(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._line, deadline - time.monotonic())


class Alarms:
    """Calls tasks at their deadlines, whatever the other threads are stuck in."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._set: dict[object, tuple[float, Task]] = {}
        self._next = float("inf")
        self._closed = False
        self._thread = threading.Thread(target=self._watch, name="kvkeep-deadlines", daemon=True)
        self._thread.start()

    def set(self, name: object, deadline: float, task: Task) -> None:
        with self._changed:
            self._set[name] = deadline, task
            if deadline < self._next:
                self._next = deadline
                self._changed.notify()

    def clear(self, name: object) -> None:
        with self._changed:
            self._set.pop(name, None)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closed:
            for task in self._wait_for_due():
                _run(task)

    def _wait_for_due(self) -> list[Task]:
        with self._changed:
            if not self._closed:
                self._changed.wait(min(self._next - time.monotonic(), 3600))
            now = time.monotonic()
            due = [self._set.pop(name)[1] for name, (deadline, _) in list(self._set.items()) if deadline <= now]
            self._next = min((deadline for deadline, _ in self._set.values()), default=float("inf"))
            return due


def _run(task: Task) -> None:
    try:
        task()
    except Exception:
        log.exception("A background task failed.")
