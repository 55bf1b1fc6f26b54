"""`JaxDevice` and its fence."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from kvkeep.core.layout import Layout
from kvkeep.devices.base import Move
from kvkeep.devices.jax.dispatch import Check, deadline_in, no_deadline, poll
from kvkeep.devices.jax.job_copier import JobCopier
from kvkeep.devices.jax.live_arrays import Get, LiveArrays, Put
from kvkeep.errors import SettingsError
from kvkeep.host.sizes import parse_size

STAGING = "256MiB"


class JaxDevice:
    """An engine's pages: for each group, one array for each segment, whose `page_axis` counts pages.

    `get(group)` returns the group's current arrays. A load donates them, and calls `put(group, arrays)` with their
    successors. Any thread may call either, but none does while another is inside `hold()`.
    `staging` is the device memory that saves may use.
    """

    pinner = None

    def __init__(self, layout: Layout, get: Get, put: Put, *, page_axis: int = 0, staging: int | str = STAGING) -> None:
        try:
            size = parse_size(staging)
        except ValueError as error:
            raise SettingsError(f"staging: {error}. Example: {STAGING}") from None
        self.layout = layout
        self.live = LiveArrays(layout, get, put, page_axis, size)

    def hold(self) -> AbstractContextManager[None]:
        """Touch the arrays only in here: from reading them to storing what the step returns. Wait for nothing in it."""
        return self.live.lock.hold()

    def page_count(self, group: int) -> int:
        return self.live.page_count(group)

    def fence(self) -> "JaxFence":
        """Mark the steps dispatched so far. `get` must already return their results."""
        self.live.check()
        return JaxFence(self)

    def to_host(self, moves: Sequence[Move]) -> None:
        JobCopier(self.live, no_deadline).to_host(moves)

    def to_device(self, moves: Sequence[Move]) -> None:
        """The scatters may still be queued when this returns, but they have let go of the chunks."""
        JobCopier(self.live, no_deadline).to_device(moves)


@dataclass(frozen=True)
class JaxFence:
    """Holds no array: XLA orders any copy from the engine's later arrays after the steps that this marks."""

    device: JaxDevice

    def using(self, copier: str) -> "JaxFence":
        if copier == "kernel":
            raise SettingsError("copier: the kernel copies torch tensors, and these are JAX arrays. Example: auto")
        return self

    def bind(self, check: Check) -> JobCopier:
        return JobCopier(self.device.live, check)

    def wait(self, seconds: float) -> bool:
        """Whether the arrays became ready, with any later steps too. Jobs do not call this."""
        check = deadline_in(seconds)
        try:
            poll(lambda: self.device.live.is_ready(check), check)
        except TimeoutError:
            return False
        return True
