"""Run a `Store`'s prefetches. Each result starts the next step at once, however long the engine's own steps take."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from kvkeep.core.hits import Present
from kvkeep.core.keys import Keys
from kvkeep.store.planning.prefetch import PrefetchPlanner
from kvkeep.store.tickets import Prefetch
from kvkeep.store.transfer.worker import Worker


class Prefetcher:
    """The planner's calls, for any thread. `planning` holds the store's lock, and `wait_until` waits for results."""

    def __init__(
        self,
        planner: PrefetchPlanner,
        worker: Worker,
        planning: Callable[[], AbstractContextManager[None]],
        wait_until: Callable[[Callable[[], bool], float], bool],
    ) -> None:
        self._planner, self._worker = planner, worker
        self._planning, self._wait_until = planning, wait_until
        self.is_possible = planner.is_possible

    @property
    def room(self) -> int:
        return self._planner.room

    def add(self, keys: Keys, held: int = 0, on_device: Sequence[Present] = (), *, is_held: bool = True) -> bool:
        with self._planning():
            is_taken = self._planner.add(keys, held, on_device, is_held=is_held)
            self.advance()
        return is_taken

    def hit(self, keys: Keys) -> int | None:
        with self._planning():
            return self._planner.hit(keys)

    def wait(self, keys: Keys, held: int) -> None:
        """A request's turn has come. Wait for what is on its way to RAM, so that it is not read twice."""
        if not self._planner.is_active:
            return
        with self._planning():
            self._planner.withdraw(keys)
            tickets = self._planner.wait_for(keys, held)
            self.advance()
        for ticket in tickets:
            self._wait_for(ticket)

    def end(self, keys: Keys) -> None:
        with self._planning():
            self._planner.end(keys)
            self.advance()

    def close(self) -> None:
        with self._planning():
            self._planner.close()
            self.advance()

    def advance(self) -> None:
        """Hand the worker what is due. The caller holds the lock, so no job is cancelled before it has started."""
        for order in self._planner.plan():
            self._worker.prefetch(order)

    def _wait_for(self, ticket: Prefetch) -> None:
        if not self._wait_until(lambda: ticket.done, ticket.due - time.monotonic()):
            with self._planning():
                self.advance()  # It is overdue, so this cancels it.
