"""A scheduler whose requests start before their hits from RAM have all arrived."""

from kvkeep.errors import PagesLostError
from kvkeep.paged.reuse import Loading
from kvkeep.paged.scheduler import Request, Scheduler


class LayeredScheduler(Scheduler):
    """For an engine with one step in flight. It calls `wait_for_layer` before it touches a layer's pages, and
    `wait_for_all` before it completes any work. If either raises PagesLostError, it abandons the step with `recover`.
    """

    def wait_for_layer(self, group: int, segment: int) -> None:
        """Return when this segment, and all before it, have arrived in every page of the group."""
        self._cache._pool.copies.await_layer(group, segment)
        self._check()

    def wait_for_all(self) -> None:
        self._cache._pool.copies.await_arrivals()
        self._check()

    def recover(self) -> None:
        """Requests that have a page which never arrived start again, without the tiers. Younger ones wait for them."""
        copies = self._cache._pool.copies
        copies.await_arrivals()
        for request in self._running:
            request._work = None
        while any(map(self._is_damaged, self._running)):
            self._preempt(self._running[-1])
        copies.lost.clear()

    def _loading(self, request: Request) -> Loading:
        return "none" if "lost" in request._events else "layered"

    def _preempt(self, request: Request) -> None:
        self._cache._pool.copies.await_arrivals()  # Suspending would give a lost page a name again.
        if self._is_damaged(request):
            self._waiting.appendleft(self._running.pop())
            request._events = {*request._events, "lost"} - ({"opened"} if not request.output else set())
            self._drop_pages(request)
        else:
            super()._preempt(request)

    def _is_damaged(self, request: Request) -> bool:
        lost, sequence = self._cache._pool.copies.lost, request._sequence
        return sequence is not None and any(not lost.isdisjoint(table.pages) for table in sequence._tables)

    def _check(self) -> None:
        if self._cache._pool.copies.lost:
            raise PagesLostError("a load ended before all its layers had arrived")
