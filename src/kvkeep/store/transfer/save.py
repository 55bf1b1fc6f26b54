"""Keep one rank's pages: first in RAM, then in each lower tier that lacks them, at that tier's own pace.

device --> RAM extent --> tier        where RAM has room; the device pages are free after the first hop
device --> staging ----> tier         where it has none
"""

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from kvkeep.core.extents import aligned
from kvkeep.core.placement import Placement
from kvkeep.core.stamps import Selection
from kvkeep.devices.base import Device, Fence, Move
from kvkeep.eviction.policy import Use
from kvkeep.host.memory import PIECE, Bytes
from kvkeep.store.jobs import Ended, Filled, Keep, Released, Result, SaveJob, unpack
from kvkeep.store.transfer.copy_guard import CopyGuard, StoppedError
from kvkeep.store.transfer.resources import Resources, WatchedTier
from kvkeep.store.transfer.task import CopyTask, batches
from kvkeep.tiers.record import Header

log = logging.getLogger("kvkeep")


class Fill(NamedTuple):
    """A chunk of `size` bytes to copy from the device into RAM. Its `buffer` has the padding too."""

    buffer: Bytes
    size: int
    placement: Placement


class Write(NamedTuple):
    """A chunk that one tier lacks. `at` is its position in the job."""

    at: int
    keep: Keep
    header: Header
    score: Any


class SaveTask(CopyTask):
    """It has a guard for each of its two ends, the device pages and the RAM extents, and ends when both are clear."""

    def __init__(self, rank: Resources, job: SaveJob, fence: Fence, report: Callable[[Result], None]) -> None:
        super().__init__(rank, job.seconds, fence, report)
        self._job, self._saved = job, int(time.time() * 1000) / 1000
        self._extents = CopyGuard(self._on_extents_free)
        self._cleared = itertools.count(1)
        self._is_filled = self._is_released = False
        self._dropped: str | None = None
        self._failed: dict[WatchedTier, int] = {}
        """The position of the first chunk that a tier has not kept."""

    @cached_property
    def _unpacked(self) -> tuple[list[Keep], Use | None]:
        """This takes a step for each chunk, so it is left to the first thread that needs it."""
        return unpack(self._job.chunks, self._job.use)

    def is_among(self, selection: Selection) -> bool:
        return selection.matches(self._job.stamp, self._saved)

    @cached_property
    def _headers(self) -> list[Header]:
        return [self._header(keep.chunk, self._job.stamp, self._saved) for keep in self._unpacked[0]]

    def snapshot(self) -> None:
        """On the submitting thread, before `start`. If the device can set all the pages aside, their lease ends now."""
        if self._bound is not None:
            with self._surviving():
                if self._bound.snapshot([keep.placement for keep in self._unpacked[0] if keep.placement]):
                    self._release()

    def start(self) -> None:
        self._spawn(self._rank.saver, self._extents, self._save)
        self._extents.finish()

    def stop(self, reason: str) -> None:
        self._dropped = reason
        self._pages.shut()
        self._extents.shut()

    def _save(self) -> None:
        self._fill()
        if all(self._is_in_ram(at, keep) for at, keep in enumerate(self._unpacked[0]) if keep.placement):
            self._pages.shut()
        for watched in self._rank.tiers:
            if self._is_usable(watched):
                self._extents.expect()
                watched.turns.enter(partial(self._write_all, watched))

    def _fill(self) -> None:
        fills, end = [], 0
        for chunk, offset, placement in self._unpacked[0]:
            if offset is not None and placement:
                size = self._size(chunk.group, len(chunk.keys))
                fills.append(Fill(self._extent(offset, size), size, placement))
                end = max(end, offset + size)
        self._copy_all(fills)
        with self._pages.access():
            if fills:
                self._rank.saver.submit(partial(self._rank.ram.reserve, end + PIECE, self._pinner))
            self._filled(fills, Filled(self._job.id, complete=True))

    def _filled(self, fills: Sequence[Fill], result: Filled) -> None:
        self._is_filled = True
        if fills:
            self._count("saved_bytes", "ram", sum(fill.size for fill in fills))
        self._report(result)

    def _copy_all(self, fills: Sequence[Fill]) -> None:
        shares = batches(fills, lambda fill: fill.size, self._batch_bytes)
        self._rank.fillers.share(partial(self._copy, batch) for batch in shares)

    def _copy(self, batch: Sequence[Fill]) -> None:
        with self._device() as device:
            moves = [Move(_pad(buffer, size), where) for buffer, size, where in batch]
            device.to_host(moves)
            self._inspect(device, moves)

    def _inspect(self, device: Device, moves: Sequence[Move]) -> None:
        """One chunk that is not finite stops the whole save: the others come from the same pass."""
        checks = getattr(device, "checks", self._rank.checks)  # One store may serve devices of several dtypes.
        for chunk, placement in moves:
            if (check := checks.get(placement.group)) is not None and not check(chunk):
                if not self._rank.has_met_nan:
                    self._rank.has_met_nan = True
                    log.warning("The model has written NaN or infinity. Such KV is not kept, and counts as not_finite.")
                self.stop("not_finite")
                raise StoppedError

    def _is_usable(self, watched: WatchedTier) -> bool:
        if not (usable := watched.writes.available()):
            self._failed[watched] = 0
            self._goes_without(watched.tier.name)
        return usable

    def _write_all(self, watched: WatchedTier) -> None:
        """This job's turn at a tier. It lasts until the last of its writes has ended."""
        writes: list[Write] = []
        with self._surviving():
            if not self._extents.is_shut and self._is_usable(watched):
                writes = self._lacking(watched)
        ended = itertools.count()

        def take_part(write: Write | None) -> None:
            with self._surviving():
                if write and not self._extents.is_shut and write.at <= self._failed.get(watched, write.at):
                    self._write(watched, write)
            if next(ended) == len(writes):
                self._extents.finish()
                watched.turns.leave()

        for write in writes:
            watched.writers.submit(partial(take_part, write))
        take_part(None)

    def _lacking(self, watched: WatchedTier) -> list[Write]:
        """Tell a tier of the job's chunks, and list those that it lacks and this rank has the bytes of."""
        (keeps, use), headers = self._unpacked, self._headers
        ours = [at for at, header in enumerate(headers) if self._rank.looks_after(watched, header)]
        with watched.writes.watch():
            scores = watched.tier.refresh([headers[at] for at in ours], use)
        return [
            Write(at, keeps[at], headers[at], score)
            for at, score in zip(ours, scores, strict=True)
            if score is not None and (keeps[at].placement or self._is_in_ram(at, keeps[at]))
        ]

    def _is_in_ram(self, at: int, keep: Keep) -> bool:
        return keep.offset is not None

    def _write_from_ram(self, watched: WatchedTier, write: Write) -> None:
        assert write.keep.offset is not None
        with self._extents.access():
            self._write_payload(watched, write, self._extent(write.keep.offset, write.header.size))

    def _write(self, watched: WatchedTier, write: Write) -> None:
        placement, size = write.keep.placement, write.header.size
        if self._is_in_ram(write.at, write.keep):
            self._write_from_ram(watched, write)
        elif placement is not None:
            with watched.write_staging.borrow(size, self._pinner, self.deadline) as payload:
                moves = [Move(_pad(payload, size), placement)]
                with self._device() as device:
                    device.to_host(moves)
                    self._inspect(device, moves)
                self._write_payload(watched, write, payload)

    def _write_payload(self, watched: WatchedTier, write: Write, payload: Bytes) -> None:
        kept = False
        with self._surviving():
            with watched.writes.watch(write.header.size):
                kept, evicted = watched.tier.write(write.header, payload, write.score)
            self._count("evictions", watched.tier.name, evicted)
            self._count("saved_bytes", watched.tier.name, write.header.size * kept)
        if not kept:  # What follows is worth less, or useless without this chunk.
            with self._lock:
                self._failed[watched] = min(write.at, self._failed.get(watched, write.at))
            self._dropped = self._dropped or "no_room"

    def _extent(self, offset: int, size: int) -> Bytes:
        return self._rank.ram.view(offset, aligned(size), self._pinner)

    def _fault(self, kind: str) -> None:
        if kind == "rested":
            self._dropped = kind
        else:
            super()._fault(kind)
            self._dropped = self._dropped or "fault"

    def _release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self._report(Released(self._job.id))

    def _on_pages_free(self) -> None:
        """Extents are filled only inside the pages' guard, so nothing writes to them any more either."""
        if not self._is_filled:
            self._report(Filled(self._job.id, complete=False))
        self._release()
        self._end_if_clear()

    def _on_extents_free(self) -> None:
        self._pages.shut()
        self._end_if_clear()

    def _end_if_clear(self) -> None:
        if next(self._cleared) == 2:
            self._on_clear()

    def _on_clear(self) -> None:
        if self._dropped:
            self._count("dropped_saves", self._dropped)
        is_shared = self._dropped != "timeout" and not any(watched.tier.is_shared for watched in {*self._failed})
        self._report(Ended(self._job.id, self._counted(), is_shared))


def _pad(payload: Bytes, size: int) -> Bytes:
    """Clear the padding, which goes to the tiers and may hold another request's bytes. Returns the chunk."""
    payload[size:] = 0
    return payload[:size]
