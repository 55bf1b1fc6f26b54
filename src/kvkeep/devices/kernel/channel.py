"""Run batches of the kernel in one direction, on two lanes in turns, so that the link is never idle.

    lane 0    [DMA     ][kernel]       [DMA     ][kernel]
    lane 1              [DMA     ][kernel]       [DMA     ][kernel]

The host issues all of a call's batches, and then sleeps until the last has ended.
"""

import threading
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Literal, NamedTuple

from kvkeep.devices.kernel.lanes import Lane
from kvkeep.devices.kernel.tables import Tables

Mode = Literal["direct", "staged"]

DIRECT_PROGRAMS = 32
"""Enough to fill the link. More would only take processors from the model."""
STAGED_PROGRAMS = 1 << 16


class Dma(NamedTuple):
    """One copy between host memory and a lane's staging."""

    host: int
    staged: int
    """The offset in staging."""
    size: int


class Batch(NamedTuple):
    """Without DMAs it is direct. Otherwise the addresses in its tables count from the start of a lane's staging."""

    launches: Sequence[Tables]
    dmas: Sequence[Dma] = ()
    has_gaps: bool = False
    """Whether its chunks have slots that the kernel leaves out."""


class Channel:
    """One direction of one device. Threads share it: one's batches follow another's with no gap."""

    def __init__(self, lanes: Sequence[Lane], *, to_host: bool) -> None:
        self.mode: Mode = "staged"
        """How it copies pinned memory. All other memory is staged."""
        self.staging_bytes = lanes[0].staging_bytes
        self._first, self._turns = lanes[0], cycle(lanes)
        self._to_host = to_host
        self._issuing = threading.Lock()

    def run(self, batches: Iterable[Batch]) -> None:
        """When this returns or raises, none of these batches is in flight."""
        issued: list[tuple[Lane, Batch]] = []
        marks = []
        with self._first.selected():
            try:
                with self._issuing:
                    try:
                        for batch in batches:
                            issued.append((next(self._turns) if batch.dmas else self._first, batch))
                            self._issue(*issued[-1])
                    finally:
                        marks = [lane.mark() for lane in {lane for lane, _ in issued}]
            finally:
                for mark in filter(None, marks):
                    mark.synchronize()

    def _issue(self, lane: Lane, batch: Batch) -> None:
        if batch.has_gaps or not self._to_host:  # Whole chunks go back, so the other slots must keep their bytes.
            for host, staged, size in batch.dmas:
                lane.dma(lane.staging + staged, host, size)
        base, programs = (lane.staging, STAGED_PROGRAMS) if batch.dmas else (0, DIRECT_PROGRAMS)
        for tables in batch.launches:
            lane.launch(tables, base, self._to_host, programs)
        if self._to_host:
            for host, staged, size in batch.dmas:
                lane.dma(host, lane.staging + staged, size)


class Channels(NamedTuple):
    """Both directions of one device."""

    to_host: Channel
    to_device: Channel
