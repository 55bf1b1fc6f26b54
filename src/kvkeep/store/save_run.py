"""Keep one rank's pages: first in RAM, then in each lower tier that lacks them, at that tier's own pace.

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
        self._writing = Gate(self._written)
        self._failed: dict[WatchedTier, int] = {}
        """The position of the first chunk that a tier has not kept."""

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
        self._rank.fillers.run(
            partial(self._copy, batch) for batch in batches(fresh, lambda fill: fill.size, self._batch_bytes)
        )
        with self._filling.passage():
            self._complete = True
        if fresh:
            self._count("saved_bytes", "ram", sum(fill.size for fill in fresh))
            ahead = max(fill.offset + fill.size for fill in fresh) + PIECE
            self._rank.saver.submit(partial(self._rank.ram.reserve, ahead, self._pinner))

    def _copy(self, batch: Sequence[_Fill]) -> None:
        with self._device() as device, self._filling.passage():
            device.to_host([Move(_pad(self._in_ram(offset, size), size), where) for offset, size, where in batch])

    def _filled(self) -> None:
        self._report(Filled(self._job.id, self._complete))
        if not any(keep.placement and not keep.extent for keep in self._job.keeps):
            self._pages.shut()
        for watched in self._rank.tiers:
            if self._complete and self._is_usable(watched):
                self._writing.expect()
                watched.lane.enter(partial(self._write_all, watched))
        self._writing.finish()
        self._ending.finish()

    def _is_usable(self, watched: WatchedTier) -> bool:
        if not (usable := watched.writes.available()):
            self._failed[watched] = 0
            self._goes_without(watched.tier.name)
        return usable

    def _write_all(self, watched: WatchedTier) -> None:
        def leave() -> None:
            self._writing.finish()
            watched.lane.leave()

        writing = Gate(leave)
        with self._surviving():
            if not self._extents.is_shut and self._is_usable(watched):
                ours = [(keep, self._header(keep.chunk, self._job.model)) for keep in self._job.keeps]
                ours = [(keep, header) for keep, header in ours if self._rank.looks_after(watched, header)]
                with watched.writes.watch():
                    scores = watched.tier.refresh([header for _, header in ours], self._job.use)
                for at, ((keep, header), score) in enumerate(zip(ours, scores, strict=True)):
                    if score is not None and (keep.extent or keep.placement):
                        self._spawn(watched.writers, writing, partial(self._write, watched, at, keep, header, score))
        writing.finish()

    def _write(self, watched: WatchedTier, at: int, keep: Keep, header: Header, score: float) -> None:
        if at > self._failed.get(watched, at):
            return
        if keep.extent is not None:
            with self._extents.passage():
                self._write_payload(watched, at, header, self._in_ram(keep.extent.offset, header.size), score)
        elif keep.placement is not None:
            with watched.write_staging.borrow(header.size, self._pinner, self.deadline) as payload:
                with self._device() as device:
                    device.to_host([Move(_pad(payload, header.size), keep.placement)])
                self._write_payload(watched, at, header, payload, score)

    def _write_payload(self, watched: WatchedTier, at: int, header: Header, payload: Bytes, score: float) -> None:
        kept = False
        with self._surviving():
            with watched.writes.watch(header.size):
                kept, evicted = watched.tier.write(header, payload, score)
            self._count("evictions", watched.tier.name, evicted)
            self._count("saved_bytes", watched.tier.name, header.size * kept)
        if not kept:  # What follows is worth less, or useless without this chunk.
            with self._lock:
                self._failed[watched] = min(at, self._failed.get(watched, at))
            self._dropped = self._dropped or "no_room"

    def _in_ram(self, offset: int, size: int) -> Bytes:
        return self._rank.ram.view(offset, aligned(size), self._pinner)

    def _fault(self, kind: str) -> None:
        if kind == "rested":
            self._dropped = kind
        else:
            super()._fault(kind)
            self._dropped = self._dropped or "fault"

    def _written(self) -> None:
        self._pages.shut()
        self._extents.shut()

    def _pages_released(self) -> None:
        self._report(Released(self._job.id))
        self._ending.finish()

    def _ended(self) -> None:
        if self._dropped:
            self._count("dropped_saves", self._dropped)
        is_shared = self._dropped != "timeout" and not any(watched.tier.is_shared for watched in {*self._failed})
        self._report(Ended(self._job.id, self._counted(), is_shared))


def _pad(payload: Bytes, size: int) -> Bytes:
    """Clear the padding, which goes to the tiers and may hold another request's bytes. Returns the chunk."""
    payload[size:] = 0
    return payload[:size]
