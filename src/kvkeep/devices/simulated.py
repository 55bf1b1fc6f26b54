"""A device whose streams run late, in a seeded random order, to expose what synchronous copies hide."""

import random
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np

from kvkeep.core.layout import Layout
from kvkeep.core.placement import stripe
from kvkeep.devices.base import Move
from kvkeep.host.memory import Bytes, Pinner


class Timeline:
    """The streams of one device. Nothing runs until someone waits, and then one step at a time, drawn at random."""

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)
        self._lock = threading.RLock()
        self._queues: dict[SimulatedStream, deque[tuple[Callable[[], object], threading.Event | None]]] = {}

    def add(self, stream: "SimulatedStream", work: Callable[[], object], after: threading.Event | None = None) -> None:
        with self._lock:
            self._queues.setdefault(stream, deque()).append((work, after))

    def run_until(self, done: Callable[[], bool]) -> None:
        while not done():
            with self._lock:
                heads = ((stream, queue[0][1]) for stream, queue in self._queues.items())
                if ready := [stream for stream, after in heads if after is None or after.is_set()]:
                    self._step(self._random.choice(ready))

    def _step(self, stream: "SimulatedStream") -> None:
        work, _ = self._queues[stream].popleft()
        if not self._queues[stream]:
            del self._queues[stream]
        work()


class SimulatedStream:
    """A queue of work that runs only when someone waits for it."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    def issue(self, work: Callable[[], object]) -> None:
        self._timeline.add(self, work)

    def mark(self) -> threading.Event:
        reached = threading.Event()
        self.issue(reached.set)
        return reached

    def wait_for(self, mark: threading.Event) -> None:
        self._timeline.add(self, lambda: None, mark)

    def block_until(self, mark: threading.Event) -> None:
        self._timeline.run_until(mark.is_set)


class SimulatedDevice:
    """`pages[group][number]` holds a page's bytes. An engine touches them only in work that it gives to `launch`."""

    overlaps = True

    def __init__(self, layout: Layout, page_count: int, seed: int = 0, pinner: Pinner | None = None) -> None:
        self.layout = layout
        self.pinner = pinner
        self.pages = [np.zeros((page_count, group.page_bytes), np.uint8) for group in layout.groups]
        self._timeline = Timeline(seed)
        self._compute = SimulatedStream(self._timeline)

    def page_count(self, group: int) -> int:
        return len(self.pages[group])

    def launch(self, work: Callable[[], object]) -> None:
        """Queue work on the compute stream."""
        self._compute.issue(work)

    def fence(self) -> "SimulatedFence":
        return SimulatedFence(self, self._compute.mark())

    def run_until(self, done: Callable[[], bool]) -> None:
        self._timeline.run_until(done)

    def to_host(self, moves: Sequence[Move]) -> None:
        self._run_side_stream([partial(np.copyto, host, page) for host, page in self._fragments(moves)])

    def to_device(self, moves: Sequence[Move]) -> None:
        self._run_side_stream([partial(np.copyto, page, host) for host, page in self._fragments(moves)])

    def to_segments(self, moves: Sequence[Move], segments: Sequence[range]) -> None:
        self._run_side_stream([partial(np.copyto, page, host) for host, page in self._fragments(moves, segments)])

    def _run_side_stream(self, steps: Sequence[Callable[[], object]]) -> None:
        stream = SimulatedStream(self._timeline)
        for step in steps:
            stream.issue(step)
        stream.block_until(stream.mark())

    def _fragments(self, moves: Sequence[Move], segments: Sequence[range] = ()) -> Iterator[tuple[Bytes, Bytes]]:
        for chunk, (index, slots, numbers) in moves:
            group = self.layout.groups[index]
            count = len(chunk) // group.page_bytes
            ends = list(accumulate(group.segments))
            for segment in segments[index] if segments else range(len(ends)):
                size, end = group.segments[segment], ends[segment]
                rows = chunk[stripe(count, end - size, size)].reshape(count, size)
                for slot, number in zip(slots, numbers, strict=True):
                    yield rows[slot], self.pages[index][number, end - size : end]


@dataclass(frozen=True)
class SimulatedFence:
    """A mark on the compute stream. Waiting for it runs the streams until it is reached."""

    device: SimulatedDevice
    reached: threading.Event

    def wait(self, seconds: float) -> bool:
        self.device.run_until(self.reached.is_set)
        return True
