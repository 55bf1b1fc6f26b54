"""What the store asks of a device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from kvkeep.core.layout import Layout
from kvkeep.core.placement import Placement
from kvkeep.host.memory import Bytes, Pinner


class Move(NamedTuple):
    """One chunk in host memory, whole, and the device pages that go to or come from some of its slots."""

    chunk: Bytes
    placement: Placement


class Copier(Protocol):
    """Copies between device pages and chunks in host memory."""

    def to_host(self, moves: Sequence[Move]) -> None:
        """Fill chunks from pages. Worker threads call this; when it returns or raises, nothing is in flight."""

    def to_device(self, moves: Sequence[Move]) -> None:
        """Fill pages from chunks, on the same terms."""


class Device(Copier, Protocol):
    """An engine's pages. The engine owns them; the store only copies."""

    @property
    def layout(self) -> Layout: ...

    @property
    def pinner(self) -> Pinner | None:
        """How to pin host memory for this device, if that helps it."""

    def page_count(self, group: int) -> int: ...

    def fence(self) -> "Fence":
        """Mark the work issued so far. Call it on the compute thread, after the pages' last reader and writer."""


class LayeredDevice(Device, Protocol):
    """A device that can load a few layers at a time."""

    @property
    def overlaps(self) -> bool:
        """Whether it can compute at full speed while a copy runs."""

    def to_segments(self, moves: Sequence[Move], segments: Sequence[range]) -> None:
        """As `to_device`, but for each group only these segments of the pages."""


class Fence(Protocol):
    """Proof that a device has finished the work before it (guarantee 1)."""

    @property
    def device(self) -> Device:
        """The pages as they were when the fence was recorded. Jobs reach a device through here only."""

    def wait(self, seconds: float) -> bool:
        """Whether the work finished within `seconds`."""


class BoundFence(Fence, Protocol):
    """One job's own fence, on a device that replaces its buffers. The engine's fence then has `bind(check)`.

    `check` raises once the job has been stopped, which ends any wait in its copies.
    """

    def snapshot(self, sources: Sequence[Placement]) -> bool:
        """Resolve the live buffers, and start copying out of them. Whether that leaves no need for the pages."""

    def close(self) -> None:
        """The job's copies have ended."""


def using(fence: Fence, copier: str) -> Fence:
    """The fence, with its device's pages copied as the `copier` setting asks, if the device has a choice."""
    chosen: Fence = fence.using(copier) if hasattr(fence, "using") else fence
    return chosen


def batch_bytes(device: Device) -> int | None:
    """How much a device wants in one call, if it overlaps a call's copies by itself and needs no threads for that."""
    return getattr(device, "batch_bytes", None)


def bind(fence: Fence, check: Callable[[], None]) -> BoundFence | None:
    bound: BoundFence | None = fence.bind(check) if hasattr(fence, "bind") else None
    return bound
