"""Bring chunks to one rank's device. Several threads each read, verify and copy a record, so the three overlap.

RAM extent --------------------> device
tier --> staging, verified ----> device
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import cast

from kvkeep.core.placement import place, place_in_each
from kvkeep.core.stages import stage_segments
from kvkeep.devices.base import Fence, LayeredDevice, Move
from kvkeep.host.memory import Bytes
from kvkeep.store.jobs import Loaded, LoadJob, Progressed, RamRead, Result, TierRead, unpack
from kvkeep.store.transfer.resources import Resources, WatchedTier
from kvkeep.store.transfer.task import CopyTask, even_batch
from kvkeep.tiers.base import Pages, Ref
from kvkeep.tiers.record import MissingRecordError

_Gone = frozenset[Ref]
"""The records that one tier has offered for some pages, and then not had."""


class LoadTask(CopyTask):
    """Runs one `LoadJob`, and reports the pages that have arrived."""

    def __init__(self, rank: Resources, job: LoadJob, fence: Fence, report: Callable[[Result], None]) -> None:
        super().__init__(rank, job.seconds, fence, report)
        self._job = job
        self._unfinished: list[int] = []
        """The batches of each stage that have not ended."""
        self._runs: list[tuple[int, range]] = []

    def start(self) -> None:
        self._read_tiers()
        stages = self._job.stages
        shares = list(self._batches(self._job.from_ram, stages))
        if stages == 1:
            for batch in shares:
                self._spawn(self._rank.loaders, self._pages, partial(self._from_ram, batch))
        else:
            self._unfinished = [len(shares)] * stages
            for stage, batch in product(range(stages), shares):
                self._spawn(self._rank.loaders, self._pages, partial(self._stage_from_ram, stage, batch))
        self._pages.finish()

    def stop(self, reason: str) -> None:
        self._give_up(reason)
        self._pages.shut()

    def note_use(self) -> None:
        """Tell the tiers of this hit: a hit in any of them is a use in all."""
        for watched in self._rank.tiers:
            if watched.writes.available():
                watched.turns.offer(partial(self._refresh, watched))

    def _from_ram(self, reads: Sequence[RamRead]) -> None:
        with self._device() as device:
            device.to_device(self._moves(reads))
            if self._confirm(reads):
                self._arrived("ram", [(read.span.group, read.span.run) for read in reads])

    def _stage_from_ram(self, stage: int, reads: Sequence[RamRead]) -> None:
        """No page is whole before the last stage, so either all of them arrive or none."""
        segments = [stage_segments(group, stage, self._job.stages) for group in self._layout.groups]
        with self._device() as device:
            cast("LayeredDevice", device).to_segments(self._moves(reads), segments)
            if not self._confirm(reads):
                self._pages.shut()
                return
            with self._lock:
                self._unfinished[stage] -= 1
                is_stage_over, is_over = not self._unfinished[stage], not any(self._unfinished)
            if is_over:
                self._arrived("ram", [(read.span.group, read.span.run) for read in self._job.from_ram])
            if is_stage_over:
                self._report(Progressed(self._job.id, stage))

    def _ram(self, end: int) -> Bytes:
        return self._rank.ram.view(0, end, self._pinner)

    def _confirm(self, reads: Sequence[RamRead]) -> bool:
        """Whether a copy that has ended was of these chunks. In the private tier, their leases see to that."""
        return True

    def _batches(self, reads: Sequence[RamRead], stages: int) -> Iterator[list[RamRead]]:
        """Cut the reads between chunks, as `batches` would cut a list of those, with no step for each."""
        sizes = [max(self._size(read.span.group, read.pages) // stages, 1) for read in reads]
        total = sum(size * len(read.offsets) for read, size in zip(reads, sizes, strict=True))
        room = enough = self._batch_bytes or even_batch(total)
        batch: list[RamRead] = []
        for (offsets, first, pages, span), size in zip(reads, sizes, strict=True):
            while offsets:
                count = min(-(-room // size), len(offsets))
                batch.append(RamRead(offsets[:count], first, pages, span.within(range(first, first + count * pages))))
                offsets, first, room = offsets[count:], first + count * pages, room - count * size
                if room <= 0:
                    yield batch
                    batch, room = [], enough
        if batch:
            yield batch

    def _moves(self, reads: Sequence[RamRead]) -> list[Move]:
        moves: list[Move] = []
        for offsets, first, pages, span in reads:
            size = self._size(span.group, pages)
            ram = self._ram(max(offsets) + size)
            chunks = [ram[offset : offset + size] for offset in offsets]
            moves += map(Move._make, zip(chunks, place_in_each(first, pages, span), strict=True))
        return moves

    def _read_tiers(self) -> None:
        self._search([read for read in self._job.from_tiers if not self._start_if_located(read)], 0)

    def _start_if_located(self, read: TierRead) -> bool:
        """Start reading the record in which a lookup has found all of these pages, if there is one."""
        if (located := self._rank.located.pop((self._rank.part(read.span.group), read.keys[-1]), None)) is None:
            return False
        number, name, size, slot, pages = located
        if is_usable := len(read.keys) <= pages and self._rank.tiers[number].reads.available():
            self._start_read(number, Ref(name, size), read.span.run[-1] - slot, read, _Gone())
        return is_usable

    def _search(self, reads: Sequence[TierRead], first_tier: int) -> None:
        """Look for these pages from this tier on, the nearest first and each on its own threads."""
        if reads and (number := self._readable_tier(first_tier)) is not None:
            self._spawn(self._rank.tiers[number].readers, self._pages, partial(self._locate, number, reads, _Gone()))

    def _locate(self, number: int, reads: Sequence[TierRead], gone: _Gone) -> None:
        """Start a read for each of a tier's records that has some of these pages. The next tier gets the others."""
        with self._surviving():
            with self._reading(self._rank.tiers[number]) as tier:
                covers = tier.locate([Pages(self._rank.part(read.span.group), read.keys) for read in reads])
            missing = []
            for read, pieces in zip(reads, covers, strict=True):
                start = read.span.first
                for run, ref, first in pieces:
                    part = read.within(range(start + run.start, start + run.stop))
                    if ref is None or ref in gone:
                        missing.append(part)
                    else:
                        self._start_read(number, ref, start + first, part, gone)
            reads = missing
            if missing and number == len(self._rank.tiers) - 1:
                self._fault("missing")
        self._search(reads, number + 1)

    def _start_read(self, number: int, ref: Ref, first: int, read: TierRead, gone: _Gone) -> None:
        """`first` is the page of the sequence at which the record starts."""
        watched = self._rank.tiers[number]

        def work() -> None:
            try:
                self._from_tier(watched, ref, first, read)
            except MissingRecordError:  # It was evicted, or it was a tail whose pages are now in a longer record.
                self._locate(number, [read], gone | {ref})

        self._spawn(watched.readers, self._pages, work)

    def _from_tier(self, watched: WatchedTier, ref: Ref, first: int, read: TierRead) -> None:
        group = read.span.group
        with watched.read_staging.borrow(ref.size, self._pinner, self.deadline) as buffer:
            with self._reading(watched, ref.size) as tier:
                header, chunk = tier.read(ref, buffer)
            placement = place(range(first, first + len(header.keys)), read.span)
            # The pointer that led here is only a hint. The verified header decides.
            if (
                header.part != self._rank.part(group)
                or header.keys[placement.slots.start : placement.slots.stop] != read.keys
                or header.size != self._size(group, len(header.keys))
            ):
                raise MissingRecordError("it holds other pages")
            with self._device() as device:
                device.to_device([Move(chunk, placement)])
                self._arrived(watched.tier.name, [(group, read.span.run)])

    def _arrived(self, tier: str, runs: Sequence[tuple[int, range]]) -> None:
        joined = _joined(runs)
        self._runs += joined
        self._count("loaded_bytes", tier, sum(self._size(group, len(run)) for group, run in joined))

    def _on_pages_free(self) -> None:
        job = self._job
        wanted = sum([len(read.span.pages) for read in job.from_ram + job.from_tiers])
        complete = sum(len(run) for _, run in self._runs) == wanted
        self._report(Loaded(job.id, _joined(self._runs), complete, self._counted()))

    def _refresh(self, watched: WatchedTier) -> None:
        with self._surviving(), watched.writes.watch():
            used, use = unpack(self._job.used, self._job.use)
            headers = [self._header(keep.chunk) for keep in used]
            ours = [header for header in headers if self._rank.looks_after(watched, header)]
            watched.tier.refresh(ours, use)
        watched.turns.leave()


def _joined(runs: Sequence[tuple[int, range]]) -> tuple[tuple[int, range], ...]:
    """Adjacent runs of one group as one, which spares the manager a step for each chunk."""
    joined: list[tuple[int, range]] = []
    for group, run in sorted(runs, key=lambda pair: (pair[0], pair[1].start)):
        follows = joined and joined[-1][0] == group and joined[-1][1].stop == run.start
        joined.append((group, range(joined.pop()[1].start, run.stop) if follows else run))
    return tuple(joined)
