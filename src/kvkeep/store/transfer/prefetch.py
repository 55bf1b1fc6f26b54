"""Bring chunks from the lower tiers into one rank's RAM tier. It is a load whose pages are the slots of RAM's chunks.

tier --> staging, verified --> RAM extent
"""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

from kvkeep.core.extents import aligned
from kvkeep.core.keys import split_keys
from kvkeep.core.layout import Layout
from kvkeep.core.placement import Span
from kvkeep.devices.base import Fence, Move
from kvkeep.host.memory import Bytes
from kvkeep.host.threads import ThreadPool
from kvkeep.store.jobs import Arrival, Chunks, LoadJob, Prefetched, PrefetchJob, Result, TierRead
from kvkeep.store.transfer.copy_guard import CopyGuard
from kvkeep.store.transfer.load import LoadTask
from kvkeep.store.transfer.recut import copy_pages
from kvkeep.store.transfer.resources import Resources

_SLOTS = 1 << 32
"""Slot `s` of a job's chunk `c` is the page with the number `c * _SLOTS + s`."""


class Backlog:
    """Work for a tier's readers that no request waits for yet. It leaves one reader free, and lets others pass."""

    def __init__(self, readers: ThreadPool, threads: int) -> None:
        self._readers = readers
        self._free = max(threads - 1, 1)
        self._line: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], object]) -> None:
        self._line.append(work)
        self._pass_on(freed=0)

    def _pass_on(self, freed: int) -> None:
        with self._lock:
            self._free += freed
            if self._free and self._line:
                self._free -= 1
                self._readers.submit(partial(self._run, self._line.popleft()))

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        finally:
            self._pass_on(freed=1)


class _Extents:
    """Stands in for a load's device and its fence. No device touches an extent that is being filled."""

    pinner = None

    def __init__(self, layout: Layout, chunks: Sequence[Chunks], extent: Callable[[int], Bytes]) -> None:
        self.layout, self._chunks, self._extent = layout, chunks, extent

    @property
    def device(self) -> "_Extents":
        return self

    def wait(self, seconds: float) -> bool:
        return True

    def to_device(self, moves: Sequence[Move]) -> None:
        for record, (group, slots, pages) in moves:
            number, slot = divmod(pages[0], _SLOTS)
            chunk, spec = self._chunks[number], self.layout.groups[group]
            size, extent = chunk.pages * spec.page_bytes, self._extent(number)
            extent[size:] = 0  # The padding goes to the tiers, and may hold another request's bytes.
            copy_pages(spec, record, slots, extent[:size], slot)


class PrefetchTask(LoadTask):
    """Runs one `PrefetchJob`. `backlogs` has one for each tier's readers."""

    def __init__(
        self,
        rank: Resources,
        job: PrefetchJob,
        backlogs: Mapping[ThreadPool, Backlog],
        report: Callable[[Result], None],
    ) -> None:
        reads = tuple(
            TierRead(
                tuple(split_keys(chunk.keys)),
                Span(chunk.group, chunk.first, range(number * _SLOTS, number * _SLOTS + chunk.pages)),
            )
            for number, chunk in enumerate(job.chunks)
        )
        extents = cast("Fence", _Extents(job.layout, job.chunks, self._extent))
        super().__init__(rank, LoadJob(job.id, job.seconds, (), reads, ()), extents, report)
        self._prefetch, self._backlogs = job, backlogs
        self._arrivals: list[Arrival] = []

    def _extent(self, number: int) -> Bytes:
        """The memory for one of the job's chunks, with its padding."""
        chunk = self._prefetch.chunks[number]
        return self._rank.ram.view(cast("int", chunk.offsets[0]), aligned(self._size(chunk.group, chunk.pages)), None)

    def _spawn(self, pool: ThreadPool, guard: CopyGuard, work: Callable[[], None]) -> None:
        super()._spawn(cast("ThreadPool", self._backlogs[pool]), guard, work)

    def _arrived(self, tier: str, runs: Sequence[tuple[int, range]]) -> None:
        self._arrivals += [Arrival(tier, group, run) for group, run in runs]
        self._count("prefetched_bytes", tier, sum(self._size(group, len(run)) for group, run in runs))

    def _on_pages_free(self) -> None:
        self._report(Prefetched(self._job.id, tuple(self._arrivals), self._counted()))
