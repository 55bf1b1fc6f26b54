"""Background threads. They are daemons: one that is stuck in a dead disk must not keep the process alive."""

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
IDLE_SECONDS = 0.5
"""A thread that has had no task for this long ends."""


class ThreadPool:
    """Runs tasks in the order of their arrival, on up to `size` threads, which start on demand and end when idle.

    A `resident` pool always has one. It spares a request the start of a thread, and finishes the work that is left at
    the program's exit, when Python may refuse new threads.
    """

    def __init__(self, name: str, size: int, *, resident: bool = False) -> None:
        self._name, self._size, self._least = f"kvkeep-{name}", size, int(resident)
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        """All that may be alive, with those that have left the pool and are about to end."""
        self._working = self._unfinished = 0
        self._is_closed = False
        if resident:
            with self._lock:
                self._add_thread()

    def submit(self, task: Task) -> bool:
        """Queue a task. Returns False if no thread will get to it: the pool is closed, or could start none."""
        with self._lock:
            self._unfinished += 1
            self._tasks.put(task)
            if self._working < min(self._unfinished, self._size) and not self._is_closed:
                with contextlib.suppress(RuntimeError):  # The threads that there are will get to it.
                    self._add_thread()
            return self._working > 0 and not self._is_closed

    def share(self, tasks: Iterable[Task]) -> None:
        """Run tasks on the calling thread, helped by the pool's, but never waiting for one of those to become free.

        Returns when every task has ended. If some failed, it raises one of their errors.
        """
        waiting = deque(tasks)
        count, ended = len(waiting), queue.SimpleQueue[None]()
        failures: list[Exception] = []

        def work_off() -> None:
            with contextlib.suppress(IndexError):
                while True:
                    task = waiting.popleft()
                    try:
                        task()
                    except Exception as error:
                        failures.append(error)
                    ended.put(None)

        for _ in range(min(self._size, count - 1)):
            self.submit(work_off)
        work_off()
        for _ in range(count):
            ended.get()
        try:
            if failures:
                raise failures[0]
        finally:
            failures.clear()  # Their tracebacks lead back to this list, and would keep an engine's tensors alive.

    def close(self, deadline: float | None = None) -> bool:
        """Finish the queued tasks. Returns whether that happened by the deadline, if there is one."""
        with self._lock:
            self._is_closed = True
            for _ in range(self._working):
                self._tasks.put(None)
        for thread in self._threads:
            thread.join(None if deadline is None else max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        thread.start()
        self._working += 1
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _work(self) -> None:
        while task := self._next_task():
            _run(task)
            del task  # It may hold the last reference to an engine's tensors.
            with self._lock:
                self._unfinished -= 1

    def _next_task(self) -> Task | None:
        seconds: float | None = IDLE_SECONDS
        while True:
            try:
                return self._tasks.get(timeout=seconds)
            except queue.Empty:
                with self._lock:
                    if self._working > max(self._least, self._unfinished):
                        self._working -= 1
                        return None
                    seconds = IDLE_SECONDS if self._working > self._least else None


class SerialQueue:
    """Lets one piece of work run at a time, without parking a thread. Each must call `leave` when it is over."""

    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool
        self._changed = threading.Condition()
        self._line: deque[Task] = deque()

    def enter(self, start: Task) -> None:
        with self._changed:
            self._line.append(start)
            if len(self._line) == 1:
                self._pool.submit(start)

    def offer(self, start: Task) -> None:
        """Enter optional work, or drop it if the line is long. Behind a slow tier, the line would grow for ever."""
        if len(self._line) < MAX_OFFERS:
            self.enter(start)

    def leave(self) -> None:
        with self._changed:
            self._line.popleft()
            if self._line:
                self._pool.submit(self._line[0])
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
