"""A prefetch under shared RAM. Each rank claims room there, and publishes the chunks that have arrived whole."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from kvkeep.core.keys import split_keys
from kvkeep.host.memory import Bytes
from kvkeep.host.threads import ThreadPool
from kvkeep.store.jobs import HOLD_SECONDS, PrefetchJob, Result, unpack
from kvkeep.store.transfer.prefetch import Backlog, PrefetchTask
from kvkeep.store.transfer.resources import Resources
from kvkeep.tiers.base import Claim, MemoryTier


class SharedPrefetchTask(PrefetchTask):
    """The manager gives no chunk an offset. This gets them from `shared`, and skips what others have put there."""

    def __init__(
        self,
        rank: Resources,
        shared: MemoryTier,
        job: PrefetchJob,
        backlogs: Mapping[ThreadPool, Backlog],
        report: Callable[[Result], None],
    ) -> None:
        super().__init__(rank, job, backlogs, report)
        self._shared = shared
        self._claim: Claim | None = None
        self._claimed: dict[int, int] = {}
        """By the number of a job's chunk: its position in the claim."""
        self._is_stopped = False

    def start(self) -> None:
        self._spawn(self._rank.tiers[0].readers, self._pages, self._claim_and_read)  # A claim may have to wait.
        self._pages.finish()

    def stop(self, reason: str) -> None:
        self._is_stopped = True
        super().stop(reason)

    def _claim_and_read(self) -> None:
        job, reads = self._prefetch, self._job.from_tiers
        keeps, use = unpack(job.chunks + job.used, job.use)
        assert use is not None
        numbers = {(read.span.group, read.keys): number for number, read in enumerate(reads)}
        ours = [numbers.get((keep.chunk.group, keep.chunk.keys)) for keep in keeps]
        headers = [self._header(keep.chunk, job.stamp, use.now) for keep in keeps]
        with self._pages.access():
            wanted = [number is not None for number in ours]
            self._claim = claim = self._shared.claim(headers, use, None, wanted, is_awaited=True)
            self._claimed = {number: at for at, number in enumerate(ours) if number is not None and at in claim.buffers}
            self._count("evictions", "ram", claim.evicted)
        self._job = replace(self._job, from_tiers=tuple(reads[number] for number in self._claimed))
        self._read_tiers()

    def _extent(self, number: int) -> Bytes:
        assert self._claim is not None
        return self._claim.buffers[self._claimed[number]]

    def _on_pages_free(self) -> None:
        if (claim := self._claim) is not None:
            with self._surviving():
                self._publish(claim)
            claim.release()
        super()._on_pages_free()

    def _publish(self, claim: Claim) -> None:
        chunks, arrived = self._prefetch.chunks, {(group, page) for _, group, run in self._arrivals for page in run}
        whole = [n for n in self._claimed if all((chunks[n].group, page) in arrived for page in chunks[n].run)]
        claim.publish(self._claimed[number] for number in whole)
        for number in whole if not self._is_stopped else ():
            chunk = chunks[number]
            self._shared.spare(self._rank.part(chunk.group), split_keys(chunk.keys), HOLD_SECONDS)
