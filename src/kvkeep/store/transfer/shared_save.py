"""A save under shared RAM. Each rank claims room there, and owns it until its lower tiers have their copies.

device --> shared extent --> tier         a new chunk
shared extent --> staging --> tier        one that was there already, and may be evicted at any time
device --> staging --> tier               one that found no room
"""

from collections.abc import Callable
from functools import partial

from kvkeep.devices.base import Fence
from kvkeep.host.memory import Bytes
from kvkeep.store.jobs import Filled, Keep, Result, SaveJob
from kvkeep.store.transfer.recut import copy_pages
from kvkeep.store.transfer.resources import Resources, WatchedTier
from kvkeep.store.transfer.save import Fill, SaveTask, Write
from kvkeep.tiers.base import Claim, MemoryTier, Pages
from kvkeep.tiers.record import Header


class SharedSaveTask(SaveTask):
    """The manager gives no chunk an offset. This gets them from `shared`."""

    def __init__(
        self, rank: Resources, shared: MemoryTier, job: SaveJob, fence: Fence, report: Callable[[Result], None]
    ) -> None:
        super().__init__(rank, job, fence, report)
        self._shared = shared
        self._claim: Claim | None = None

    def _fill(self) -> None:
        keeps, use = self._unpacked
        assert use is not None
        headers, wanted = self._headers, [keep.placement is not None for keep in keeps]
        with self._surviving(), self._extents.access():  # If that fails, the lower tiers still get the chunks.
            self._claim = self._shared.claim(headers, use, self._pinner, wanted)
        claim = self._claim
        buffers = claim.buffers if claim is not None else {}
        fills = [
            Fill(buffer, headers[at].size, where) for at, buffer in buffers.items() if (where := keeps[at].placement)
        ]
        self._copy_all(fills)
        with self._pages.access():
            if claim is not None:
                claim.publish()
                self._count("evictions", "ram", claim.evicted)
            skips_ram = any(wanted) if claim is None else claim.is_short
            if skips_ram and not self._rank.tiers:
                self._dropped = self._dropped or "no_room"
            self._filled(fills, Filled(self._job.id, complete=True, skips_ram=skips_ram))
        if fills:
            self._rank.saver.submit(partial(self._shared.prepare, self._pinner))

    def _is_in_ram(self, at: int, keep: Keep) -> bool:
        return self._claim is not None and (at in self._claim.buffers or at in self._claim.held)

    def _write_from_ram(self, watched: WatchedTier, write: Write) -> None:
        claim = self._claim
        assert claim is not None
        if write.at in claim.buffers:
            with self._extents.access():
                self._write_payload(watched, write, claim.buffers[write.at])
            return
        with watched.write_staging.borrow(write.header.size, self._pinner, self.deadline) as payload:
            if self._read(write.keep.chunk.group, write.header, payload):
                self._write_payload(watched, write, payload)

    def _read(self, group: int, header: Header, payload: Bytes) -> bool:
        """Put a chunk together from the records that hold its pages. False if one has gone."""
        if (loan := self._shared.borrow([Pages(header.part, header.keys)], self._rank.timeout)) is None:
            return False
        spec, chunk, (stretches,) = self._layout.groups[group], payload[: header.size], loan.stretches
        payload[header.size :] = 0
        try:
            for run, offsets, first, pages in stretches:
                for offset, start in zip(offsets, range(first, run.stop, pages or 1), strict=False):
                    part = range(max(start, run.start), min(start + pages, run.stop))
                    record = loan.view(offset + pages * spec.page_bytes, None)[offset:]
                    copy_pages(spec, record, range(part.start - start, part.stop - start), chunk, part.start)
            return all(each.offsets and loan.is_intact(each.offsets) for each in stretches)
        finally:
            loan.release()

    def _on_clear(self) -> None:
        if self._claim is not None:
            self._claim.release()
        super()._on_clear()
