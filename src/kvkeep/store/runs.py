"""What the runs of all jobs have in common: a deadline, counters, and turning faults into misses."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from kvkeep.core.placement import Placement
from kvkeep.devices.base import Device, Fence, batch_bytes, bind
from kvkeep.store.gate import Gate, ShutError
from kvkeep.store.jobs import Chunk, Result
from kvkeep.store.rank import Rank, WatchedTier
from kvkeep.store.stats import Tally
from kvkeep.store.workers import Workers
from kvkeep.tiers.base import Tier
from kvkeep.tiers.health import RestingError
from kvkeep.tiers.record import Header, RecordError

log = logging.getLogger("kvkeep")

T = TypeVar("T")

_BATCH_BYTES, _LEAST_BATCH_BYTES = 32 << 20, 8 << 20
_FENCE_POLL_SECONDS = 0.05


class Run:
    """One job on one rank."""

    def __init__(self, rank: Rank, seconds: float, report: Callable[[Result], None]) -> None:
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
        """The counts so far. Workers that were stuck may go on counting, so this hands over a copy."""
        with self._lock:
            return self._tally.copy()

    def _spawn(self, workers: Workers, gate: Gate, work: Callable[[], None]) -> None:
        """Run `work` in the background as one of the things that `gate` waits for."""

        def task() -> None:
            with self._surviving():
                if not gate.is_shut:
                    work()
            gate.finish()

        gate.expect()
        workers.submit(task)

    def _try_tiers(self, gate: Gate, ask: Callable[[WatchedTier], object], is_over: Callable[[], bool]) -> None:
        """Ask one tier after another, the nearest first and each on its own threads, until nothing is left to ask."""
        tiers = iter(self._rank.tiers)

        def turn(watched: WatchedTier) -> None:
            with self._surviving():
                ask(watched)
            proceed()

        def proceed() -> None:
            while not is_over() and (watched := next(tiers, None)) is not None:
                if watched.reads.available():
                    return self._spawn(watched.readers, gate, partial(turn, watched))
                self._goes_without(watched.tier.name)

        proceed()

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
        except ShutError:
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


class CopyRun(Run):
    """A run that touches device pages."""

    def __init__(self, rank: Rank, seconds: float, fence: Fence, report: Callable[[Result], None]) -> None:
        super().__init__(rank, seconds, report)
        self._bound = bind(fence, self._check)
        self._fence: Fence | None = self._bound or fence
        self._needs_pages = True
        self._layout, self._pinner = fence.device.layout, fence.device.pinner
        self._batch_bytes = batch_bytes(fence.device)
        self._pages = Gate(self._release_pages)

    def snapshot(self, sources: Sequence[Placement]) -> None:
        """On the submitting thread, before `start`. If the device can set all the pages aside, their lease ends now."""
        with self._surviving():
            if self._bound is not None and self._bound.snapshot(sources):
                self._needs_pages = False
                self._pages_released()

    @contextlib.contextmanager
    def _device(self) -> Iterator[Device]:
        """The only way to the device: after the fence (guarantee 1), and inside the gate (guarantee 2)."""
        while (fence := self._fence) is not None and not fence.wait(_FENCE_POLL_SECONDS):
            pass  # At the deadline the gate is shut, which drops the fence.
        with self._pages.passage():
            assert fence is not None
            yield fence.device

    def _header(self, chunk: Chunk, model: str = "") -> Header:
        return Header(self._rank.part(chunk.group), chunk.keys, self._size(chunk.group, len(chunk.keys)), model)

    def _size(self, group: int, pages: int) -> int:
        return pages * self._layout.groups[group].page_bytes

    def _release_pages(self) -> None:
        if self._bound is not None:
            with self._surviving():
                self._bound.close()
        self._fence = self._bound = None  # Tasks that are still queued must not keep an engine's tensors alive.
        if self._needs_pages:
            self._pages_released()

    def _check(self) -> None:
        if self._pages.is_shut:
            raise ShutError

    def _pages_released(self) -> None:
        raise NotImplementedError


def batches(items: Sequence[T], size: Callable[[T], int], enough: int | None = None) -> Iterator[list[T]]:
    """Large enough that the device works at full speed, small enough that threads share them and a stop is prompt."""
    enough = enough or min(max(sum(map(size, items)) // 8, _LEAST_BATCH_BYTES), _BATCH_BYTES)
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
