"""Bring chunks to one rank's device. Several threads each read, verify and copy a record, so the three overlap."""

from collections.abc import Callable, Sequence
from functools import partial

from kvkeep.core.index import cover
from kvkeep.core.placement import place
from kvkeep.devices.base import Fence, Move
from kvkeep.store.jobs import Loaded, LoadJob, RamRead, Result, TierRead
from kvkeep.store.rank import Rank, WatchedTier
from kvkeep.store.runs import CopyRun, batches
from kvkeep.tiers.base import Ref
from kvkeep.tiers.record import MissingRecordError


class LoadRun(CopyRun):
    def __init__(self, rank: Rank, job: LoadJob, fence: Fence, report: Callable[[Result], None]) -> None:
        super().__init__(rank, job.seconds, fence, report)
        self._job = job
        self._runs: list[tuple[int, range]] = []

    def start(self) -> None:
        if self._job.from_tiers and self._rank.tiers:
            self._spawn(self._rank.readers, self._pages, self._locate)
        for batch in batches(self._job.from_ram, lambda read: read.extent.size):
            self._spawn(self._rank.loaders, self._pages, partial(self._from_ram, batch))
        self._pages.finish()

    def stop(self, reason: str) -> None:
        self._fault(reason)
        self._pages.shut()

    def _from_ram(self, reads: Sequence[RamRead]) -> None:
        with self._device() as device:
            device.to_device([Move(self._rank.ram.view(*read.extent, self._pinner), read.placement) for read in reads])
            for read in reads:
                self._arrived("ram", read.placement.group, read.run)

    def _locate(self) -> None:
        """Start a read for each record, from the first tier that has its pages."""
        wanted = list(self._job.from_tiers)
        for watched in self._rank.tiers:
            if watched.reads.available():
                with self._surviving():
                    self._locate_in(watched, wanted)
        if wanted:
            self._fault("missing")

    def _locate_in(self, watched: WatchedTier, wanted: list[TierRead]) -> None:
        for read in [*wanted]:
            with watched.reads.watch():
                found = watched.tier.find(self._rank.part(read.span.group), read.keys)
            del wanted[0]
            located = {page: found.get(key) for page, key in zip(read.span.run, read.keys, strict=True)}
            for run, ref, first in cover(read.span.run, located.get):
                if ref is None:
                    wanted.append(read.within(run))
                else:
                    work = partial(self._from_tier, watched, ref, first, read.within(run))
                    self._spawn(self._rank.readers, self._pages, work)

    def _from_tier(self, watched: WatchedTier, ref: Ref, first: int, read: TierRead) -> None:
        group = read.span.group
        with self._rank.read_staging.borrow(ref.size, self._pinner, self.deadline) as buffer:
            with watched.reads.watch(ref.size):
                header, chunk = watched.tier.read(ref, buffer)
            placement = place(range(first, first + len(header.keys)), read.span)
            # The pointer that led here is only a hint. The verified header decides.
            if (
                header.part != self._rank.part(group)
                or header.keys[placement.slots.start : placement.slots.stop] != read.keys
                or header.size != len(header.keys) * self._layout.groups[group].page_bytes
            ):
                raise MissingRecordError("it holds other pages")
            with self._device() as device:
                device.to_device([Move(chunk, placement)])
                self._arrived(watched.tier.name, group, read.span.run)

    def _arrived(self, tier: str, group: int, run: range) -> None:
        self._runs.append((group, run))
        self._count("loaded_bytes", tier, len(run) * self._layout.groups[group].page_bytes)

    def _pages_released(self) -> None:
        if tiers := [watched for watched in self._rank.tiers if watched.writes.available()]:
            self._rank.lane.enter(partial(self._refresh, tiers))
        self._report(Loaded(self._job.id, tuple(self._runs), self._counted()))

    def _refresh(self, tiers: Sequence[WatchedTier]) -> None:
        """A hit in any tier is a use in all of them."""
        for watched in tiers:
            with self._surviving(), watched.writes.watch():
                watched.tier.refresh([self._header(chunk) for chunk in self._job.used])
        self._rank.lane.leave()
