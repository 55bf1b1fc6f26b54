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

_Stream = deque[Callable[[], object]]


class SimulatedDevice:
    """`pages[group][number]` holds a page's bytes. An engine touches them only in work that it gives to `launch`.

    Nothing runs until someone waits, and then one step at a time, from streams drawn at random.
    """

    def __init__(self, layout: Layout, page_count: int, seed: int = 0, pinner: Pinner | None = None) -> None:
        self.layout = layout
        self.pinner = pinner
        self.pages = [np.zeros((page_count, group.page_bytes), np.uint8) for group in layout.groups]
        self._random = random.Random(seed)
        self._lock = threading.RLock()
        self._compute: _Stream = deque()
        self._streams = [self._compute]

    def page_count(self, group: int) -> int:
        return len(self.pages[group])

    def launch(self, work: Callable[[], object]) -> None:
        """Queue work on the compute stream."""
        with self._lock:
            self._compute.append(work)

    def fence(self) -> "SimulatedFence":
        reached = threading.Event()
        self.launch(reached.set)
        return SimulatedFence(self, reached)

    def run_until(self, done: Callable[[], bool]) -> None:
        while not done():
            with self._lock:
                if busy := [stream for stream in self._streams if stream]:
                    self._random.choice(busy).popleft()()

    def to_host(self, moves: Sequence[Move]) -> None:
        self._run_side_stream(deque(partial(np.copyto, host, page) for host, page in self._fragments(moves)))

    def to_device(self, moves: Sequence[Move]) -> None:
        self._run_side_stream(deque(partial(np.copyto, page, host) for host, page in self._fragments(moves)))

    def _run_side_stream(self, stream: _Stream) -> None:
        with self._lock:
            self._streams.append(stream)
        self.run_until(lambda: not stream)
        with self._lock:  # Also waits for the last step, which another thread may be running.
            self._streams = [other for other in self._streams if other is not stream]

    def _fragments(self, moves: Sequence[Move]) -> Iterator[tuple[Bytes, Bytes]]:
        for chunk, (index, slots, numbers) in moves:
            group = self.layout.groups[index]
            count = len(chunk) // group.page_bytes
            for size, end in zip(group.segments, accumulate(group.segments), strict=True):
                rows = chunk[stripe(count, end - size, size)].reshape(count, size)
                for slot, number in zip(slots, numbers, strict=True):
                    yield rows[slot], self.pages[index][number, end - size : end]


@dataclass(frozen=True)
class SimulatedFence:
    device: SimulatedDevice
    reached: threading.Event

    def wait(self, seconds: float) -> bool:
        self.device.run_until(self.reached.is_set)
        return True
