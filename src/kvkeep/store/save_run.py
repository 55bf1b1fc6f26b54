"""Keep one rank's pages: first in RAM, then in each lower tier that lacks them.

device --> RAM extent --> tier        where RAM has room; the device pages are free after the first hop
device --> staging ----> tier         where it has none
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kvkeep.core.extents import aligned
from kvkeep.core.placement import Placement
from kvkeep.devices.base import Fence, Move
from kvkeep.host.memory import PIECE, Bytes
from kvkeep.store.gate import Gate
from kvkeep.store.jobs import Ended, Filled, Keep, Released, Result, SaveJob
from kvkeep.store.rank import Rank, WatchedTier
from kvkeep.store.runs import CopyRun, batches
from kvkeep.tiers.record import Header

_Wants = Sequence[tuple[WatchedTier, float]]
"""The tiers that lack a chunk, each with the score to write it with."""


class _Fill(NamedTuple):
    offset: int
    size: int
    placement: Placement


class SaveRun(CopyRun):
    def __init__(self, rank: Rank, job: SaveJob, fence: Fence, report: Callable[[Result], None]) -> None:
        super().__init__(rank, job.seconds, fence, report)
        self._job = job
        self._complete = False
        self._dropped: str | None = None
        self._filling = Gate(self._filled)
        self._ending = Gate(self._ended)
        self._extents = Gate(self._ending.finish)
        for _ in (Filled, Released):  # `Ended` is the last result.
            self._ending.expect()
        self._failed: set[WatchedTier] = set()

    def start(self) -> None:
        self._spawn(self._rank.saver, self._filling, self._fill)
        self._filling.finish()

    def stop(self, reason: str) -> None:
        self._dropped = reason
        for gate in (self._filling, self._pages, self._extents):
            gate.shut()

    def _fill(self) -> None:
        fresh = [
            _Fill(extent.offset, self._size(chunk.group, extent.pages), placement)
            for chunk, extent, placement in self._job.keeps
            if extent and placement
        ]
        for batch in batches(fresh, lambda fill: fill.size):
            with self._device() as device, self._filling.passage():
                device.to_host([Move(_pad(self._in_ram(offset, size), size), where) for offset, size, where in batch])
        with self._filling.passage():
            self._complete = True
        if fresh:
            self._count("saved_bytes", "ram", sum(fill.size for fill in fresh))
            ahead = max(fill.offset + fill.size for fill in fresh) + PIECE
            self._rank.saver.submit(partial(self._rank.ram.reserve, ahead, self._pinner))

    def _filled(self) -> None:
        self._report(Filled(self._job.id, self._complete))
        tiers = self._usable(self._rank.tiers) if self._complete else []
        staged = tiers and any(keep.placement and not keep.extent for keep in self._job.keeps)
        if tiers:
            self._rank.lane.enter(partial(self._write_all, tiers))
        if not staged:
            self._pages.shut()
        if not tiers:
            self._extents.shut()
        self._ending.finish()

    def _usable(self, tiers: Sequence[WatchedTier]) -> list[WatchedTier]:
        usable = [watched for watched in tiers if watched.writes.available()]
        if len(usable) < len(tiers):
            self._dropped = "rested"
        return usable

    def _write_all(self, tiers: Sequence[WatchedTier]) -> None:
        writing = Gate(self._written)
        headers = [self._header(keep.chunk, self._job.model) for keep in self._job.keeps]
        wants: list[list[tuple[WatchedTier, float]]] = [[] for _ in headers]
        for watched in [] if self._extents.is_shut else self._usable(tiers):
            with self._surviving(), watched.writes.watch():
                for want, score in zip(wants, watched.tier.refresh(headers), strict=True):
                    if score is not None:
                        want.append((watched, score))
        for keep, header, want in zip(self._job.keeps, headers, wants, strict=True):
            if want and (keep.extent or keep.placement):
                self._spawn(self._rank.writers, writing, partial(self._write, keep, header, want))
        writing.finish()

    def _write(self, keep: Keep, header: Header, want: _Wants) -> None:
        if all(watched in self._failed for watched, _ in want):
            return
        if keep.extent is not None:
            with self._extents.passage():
                self._write_payload(header, self._in_ram(keep.extent.offset, header.size), want)
        elif keep.placement is not None:
            with self._rank.write_staging.borrow(header.size, self._pinner, self.deadline) as payload:
                with self._device() as device:
                    device.to_host([Move(_pad(payload, header.size), keep.placement)])
                self._write_payload(header, payload, want)

    def _write_payload(self, header: Header, payload: Bytes, want: _Wants) -> None:
        for watched, score in want:
            kept = False
            with self._surviving():
                with watched.writes.watch(header.size):
                    kept, evicted = watched.tier.write(header, payload, score)
                self._count("evictions", watched.tier.name, evicted)
                self._count("saved_bytes", watched.tier.name, header.size * kept)
            if not kept:  # What follows is worth less, or useless without this chunk.
                self._failed.add(watched)
                self._dropped = self._dropped or "no_room"

    def _in_ram(self, offset: int, size: int) -> Bytes:
        return self._rank.ram.view(offset, aligned(size), self._pinner)

    def _fault(self, kind: str) -> None:
        super()._fault(kind)
        self._dropped = self._dropped or "fault"

    def _written(self) -> None:
        self._pages.shut()
        self._extents.shut()
        self._rank.lane.leave()

    def _pages_released(self) -> None:
        self._report(Released(self._job.id))
        self._ending.finish()

    def _ended(self) -> None:
        if self._dropped:
            self._count("dropped_saves", self._dropped)
        self._report(Ended(self._job.id, self._counted()))


def _pad(payload: Bytes, size: int) -> Bytes:
    """Clear the padding, which goes to the tiers and may hold another request's bytes. Returns the chunk."""
    payload[size:] = 0
    return payload[:size]
