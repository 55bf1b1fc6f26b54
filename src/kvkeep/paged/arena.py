"""What a paged cache asks of the memory that it owns."""

from collections.abc import Sequence
from typing import Protocol

from kvkeep.devices.base import Device


class Arena(Device, Protocol):
    """One block of device memory, laid out by a `Geometry`."""

    def copy(self, group: int, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy whole pages on the compute stream: after the work issued so far, and before any that follows."""
