"""Pass batches through two staging buffers, so that one stream fills a buffer while another empties the last.

    filling     [fill A][fill B]         [fill A]         [fill B]
    emptying            [empty A        ][empty B        ][empty A        ][empty B        ]

Streams run late. The host only issues work and the waits between it, and blocks once, at the end.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

Buffer = TypeVar("Buffer")

_BUFFERS = 2


class Stream(Protocol):
    """An ordered queue of a device's work."""

    def issue(self, work: Callable[[], object]) -> None:
        """Queue the operations that `work` performs."""

    def mark(self) -> Any:
        """An event that is reached when the work issued so far has ended."""

    def wait_for(self, mark: Any) -> None:
        """Hold this stream's later work back until another's event is reached."""

    def block_until(self, mark: Any) -> None:
        """Hold the calling thread back."""


class Batch(NamedTuple, Generic[Buffer]):
    """Work on a buffer of at least `size` bytes."""

    size: int
    fill: Callable[[Buffer], object]
    empty: Callable[[Buffer], object]


class Pipeline(Generic[Buffer]):
    """One direction of one device. Threads share it: one's batches follow another's with no gap."""

    def __init__(self, filling: Stream, emptying: Stream, allocate: Callable[[int], Buffer]) -> None:
        self._filling, self._emptying = filling, emptying
        self._allocate = allocate
        self._issuing = threading.Lock()
        self._size = 0
        self._buffers: list[tuple[Buffer, Any]] = []
        """Each with the event at which it was emptied, the next one first."""

    def run(self, batches: Iterable[Batch[Buffer]]) -> None:
        """When this returns or raises, none of these batches is in flight."""
        with self._issuing:
            try:
                for batch in batches:
                    self._issue(batch)
                last = self._emptying.mark()
            except BaseException:
                self._drain()
                raise
        self._emptying.block_until(last)

    def _issue(self, batch: Batch[Buffer]) -> None:
        if batch.size > self._size:
            self._grow(batch.size)
        buffer, emptied = self._buffers[0]
        self._filling.wait_for(emptied)
        self._filling.issue(partial(batch.fill, buffer))
        self._emptying.wait_for(self._filling.mark())
        self._emptying.issue(partial(batch.empty, buffer))
        self._buffers = [*self._buffers[1:], (buffer, self._emptying.mark())]

    def _grow(self, size: int) -> None:
        self._drain()  # An allocator may hand the old buffers out again at once.
        self._size, self._buffers = 0, []
        fresh: list[Buffer] = []
        # Memory is allocated on the stream that uses it first, which puts it behind the work of its last owner.
        self._filling.issue(lambda: fresh.extend(self._allocate(size) for _ in range(_BUFFERS)))
        self._drain()
        self._size, self._buffers = size, [(buffer, self._emptying.mark()) for buffer in fresh]

    def _drain(self) -> None:
        for stream in (self._filling, self._emptying):
            stream.block_until(stream.mark())
