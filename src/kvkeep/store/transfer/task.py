"""The base classes of a job as one rank runs it: they keep its deadline and its counts, and turn faults into misses."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from kvkeep.core.stamps import NO_STAMP, Stamp
from kvkeep.devices.base import Device, Fence, batch_bytes, bind
from kvkeep.host.threads import ThreadPool
from kvkeep.store.jobs import Chunk, Result
from kvkeep.store.metrics.stats import Tally
from kvkeep.store.transfer.copy_guard import CopyGuard, StoppedError
from kvkeep.store.transfer.resources import Resources, WatchedTier
from kvkeep.tiers.base import Tier
from kvkeep.tiers.health import RestingError
from kvkeep.tiers.record import Header, RecordError

log = logging.getLogger("kvkeep")

T = TypeVar("T")

_BATCH_BYTES, _LEAST_BATCH_BYTES = 32 << 20, 8 << 20
_FENCE_POLL_SECONDS = 0.05


class Task:
    """One job on one rank."""

    def __init__(self, rank: Resources, seconds: float, report: Callable[[Result], None]) -> None:
        self.deadline = time.monotonic() + seconds
        self._rank = rank
        self._report = report
        self._lock = threading.Lock()
        self._tally = Tally()
        self._waiting_for: list[WatchedTier] = []

    def start(self) -> None:
        raise NotImplementedError

    def stop(self, reason: str) -> None:
        """Start no further copy, and report as soon as those in flight have ended."""
        raise NotImplementedError

    def _count(self, counter: str, label: str, amount: int = 1) -> None:
        with self._lock:
            self._tally[counter, label] += amount

    def _counted(self) -> Tally:
        """The counts so far. Threads that were stuck may go on counting, so this hands over a copy."""
        with self._lock:
            return self._tally.copy()

    def _spawn(self, pool: ThreadPool, guard: CopyGuard, work: Callable[[], None]) -> None:
        """Run `work` in the background as one of the things that `guard` waits for."""

        def run() -> None:
            with self._surviving():
                if not guard.is_shut:
                    work()
            guard.finish()

        guard.expect()
        pool.submit(run)

    def _readable_tier(self, first: int) -> int | None:
        """The number of the nearest tier, from this one on, that is not resting."""
        for number, watched in enumerate(self._rank.tiers[first:], first):
            if watched.reads.available():
                return number
            self._goes_without(watched.tier.name)
        return None

    @contextlib.contextmanager
    def _reading(self, watched: WatchedTier, size: int = 0) -> Iterator[Tier]:
        self._waiting_for.append(watched)
        try:
            with watched.reads.watch(size):
                yield watched.tier
        finally:
            self._waiting_for.remove(watched)

    def _give_up(self, reason: str) -> None:
        """A tier that has cost this request its deadline is rested, so that the next ones do not pay too."""
        self._fault(reason)
        for watched in {*self._waiting_for} if reason == "timeout" else ():
            watched.reads.blame()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """A fault ends this piece of work, and is counted. Tiers and their health do the logging."""
        try:
            yield
        except StoppedError:
            pass
        except RecordError as error:
            self._fault(error.kind)
        except RestingError as error:
            self._goes_without(error.tier)
        except OSError:
            self._fault("io_error")
        except Exception:
            log.exception("A copy failed, and is treated as a miss.")
            self._fault("error")

    def _goes_without(self, tier: str) -> None:
        with self._lock:
            self._tally["rested", tier] = 1
        self._fault("rested")

    def _fault(self, kind: str) -> None:
        self._count("faults", kind)


class CopyTask(Task):
    """A load or a save: a job that touches device pages."""

    def __init__(self, rank: Resources, seconds: float, fence: Fence, report: Callable[[Result], None]) -> None:
        super().__init__(rank, seconds, report)
        self._bound = bind(fence, self._check)
        self._fence: Fence | None = self._bound or fence
        self._layout, self._pinner = fence.device.layout, fence.device.pinner
        self._batch_bytes = batch_bytes(fence.device)
        self._pages = CopyGuard(self._drop_device)

    @contextlib.contextmanager
    def _device(self) -> Iterator[Device]:
        """The only way to the device: after the fence (guarantee 1), and inside the guard (guarantee 2)."""
        while (fence := self._fence) is not None and not fence.wait(_FENCE_POLL_SECONDS):
            pass  # At the deadline the guard is shut, which drops the fence.
        with self._pages.access():
            assert fence is not None
            yield fence.device

    def _header(self, chunk: Chunk, stamp: Stamp = NO_STAMP, saved: float = 0.0) -> Header:
        size = self._size(chunk.group, len(chunk.keys))
        return Header(self._rank.part(chunk.group), chunk.keys, size, *stamp, saved)

    def _size(self, group: int, pages: int) -> int:
        return pages * self._layout.groups[group].page_bytes

    def _drop_device(self) -> None:
        if self._bound is not None:
            with self._surviving():
                self._bound.close()
        self._fence = self._bound = None  # Work that is still queued must not keep an engine's tensors alive.
        self._on_pages_free()

    def _check(self) -> None:
        if self._pages.is_shut:
            raise StoppedError

    def _on_pages_free(self) -> None:
        """Called once, when no copy can touch the device pages any more."""
        raise NotImplementedError


def even_batch(total: int) -> int:
    """The bytes in a batch of a copy of `total`: few enough that threads share them evenly."""
    return min(max(total // 8, _LEAST_BATCH_BYTES), _BATCH_BYTES)


def batches(items: Sequence[T], size: Callable[[T], int], enough: int | None = None) -> Iterator[list[T]]:
    """Cut a copy into batches of `enough` bytes."""
    enough = enough or even_batch(sum(map(size, items)))
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total >= enough:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
