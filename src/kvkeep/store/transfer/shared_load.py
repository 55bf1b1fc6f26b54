"""A load under shared RAM. It takes no lock, and a copy counts only if its chunks outlast it (guarantee 7).

shared extent --> device, then checked
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kvkeep.core.deadlines import allowance
from kvkeep.core.placement import cells
from kvkeep.devices.base import Fence
from kvkeep.host.memory import Bytes
from kvkeep.store.jobs import LoadJob, RamRead, Result, TierRead, unpack
from kvkeep.store.transfer.load import LoadTask
from kvkeep.store.transfer.resources import Resources
from kvkeep.tiers.base import Loan, MemoryTier, Pages

_LOAN_SECONDS = 1.0
"""Beyond the time for its bytes. A process that freezes or dies keeps chunks from eviction for no longer."""


class SharedLoadTask(LoadTask):
    """The manager leaves all pages to the tiers. This finds those that `shared` has, and reads them as RAM."""

    def __init__(
        self, rank: Resources, shared: MemoryTier, job: LoadJob, fence: Fence, report: Callable[[Result], None]
    ) -> None:
        super().__init__(rank, job, fence, report)
        self._shared, self._wanted = shared, job.from_tiers
        self._loan: Loan | None = None

    def start(self) -> None:
        with self._surviving(), self._pages.access():
            self._borrow()
        job = self._job
        self._job = replace(job, from_tiers=self._by_cell(job.from_tiers), stages=1 if job.from_tiers else job.stages)
        super().start()

    def note_use(self) -> None:
        self._rank.saver.submit(self._refresh_shared)
        super().note_use()

    def _borrow(self) -> None:
        size = sum([self._size(span.group, len(keys)) for keys, span in self._wanted])
        runs = [Pages(self._rank.part(span.group), keys) for keys, span in self._wanted]
        self._loan = loan = self._shared.borrow(runs, allowance(_LOAN_SECONDS, size))
        if loan is None:
            return
        loan.note_hit()
        found, missing = [], []
        for read, stretches in zip(self._wanted, loan.stretches, strict=True):
            for run, offsets, first, pages in stretches:
                part = read.span.run[run.start : run.stop]
                if offsets:
                    found.append(RamRead(offsets, read.span.first + first, pages, read.span.within(part)))
                else:
                    missing.append(read.within(part))
        self._job = replace(self._job, from_ram=tuple(found), from_tiers=tuple(missing))

    def _by_cell(self, reads: Sequence[TierRead]) -> tuple[TierRead, ...]:
        sizes = self._job.cell_pages
        return tuple(read.within(cell) for read in reads for cell in cells(read.span.run, sizes[read.span.group]))

    def _ram(self, end: int) -> Bytes:
        assert self._loan is not None
        return self._loan.view(end, self._pinner)

    def _confirm(self, reads: Sequence[RamRead]) -> bool:
        assert self._loan is not None
        if self._loan.is_intact([offset for read in reads for offset in read.offsets]):
            return True
        self._fault("missing")
        if self._job.stages == 1:  # The engine has seen nothing yet, so the lower tiers can stand in.
            spans = [read.span for read in reads]
            again = [
                read.within(span.run)
                for span in spans
                for read in self._wanted
                if read.span.group == span.group and span.first in read.span.run
            ]
            self._search(self._by_cell(again), 0)
        return False

    def _on_pages_free(self) -> None:
        if (loan := self._loan) is not None:
            self._loan = None
            loan.release()
        super()._on_pages_free()

    def _refresh_shared(self) -> None:
        with self._surviving():
            used, use = unpack(self._job.used, self._job.use)
            assert use is not None
            self._shared.refresh([self._header(keep.chunk) for keep in used], use)
