"""How groups with different page sizes share one block of memory.

The block is cut into equal slabs. A slab holds pages of one group at a time, and any group may take any slab:

    slab        |       0       |       1       |       2       |
    group A     | 0 | 1 | 2 | 3 |               | 8 | 9 | 10| 11|
    group B     |               |   2   |   3   |               |

So each group sees the whole block as one evenly strided array of its own pages, of which it uses some.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kvkeep.core.extents import aligned
from kvkeep.core.layout import Layout
from kvkeep.devices.base import Device
from kvkeep.errors import SettingsError
from kvkeep.host.sizes import enough, format_size

_PADDING = 1 / 16
"""The share of a slab that may go unused. Allowing none would make slabs as large as the sizes' common multiple."""
_MAX_SLAB_PAGES = 32
_ALIGN = 256


@dataclass(frozen=True)
class Geometry:
    """The number and size of the slabs, and how many pages of each group one holds."""

    layout: Layout
    slabs: int
    slab_bytes: int
    slab_pages: tuple[int, ...]
    """By group."""

    @classmethod
    def plan(cls, layout: Layout, size: int) -> "Geometry":
        """Cut `size` bytes into slabs. Their size depends on the layout alone, so a suggested size always suffices."""
        sizes = [group.page_bytes for group in layout.groups]
        unit = math.gcd(_ALIGN, *sizes)
        plans = []
        for largest in range(1, _MAX_SLAB_PAGES + 1):
            floor = largest * max(sizes)
            for least in {floor, *(aligned(floor, page) for page in sizes)}:
                pages = tuple(least // page for page in sizes)
                slab = aligned(least, unit * math.lcm(*pages))
                padding = 1 - min(count * page for count, page in zip(pages, sizes, strict=True)) / slab
                plans.append((max(padding, _PADDING), slab, pages))
        _, slab, pages = min(plans)
        return cls(layout, size // slab, slab, pages)

    @property
    def size(self) -> int:
        return self.slabs * self.slab_bytes

    def page_count(self, group: int) -> int:
        return self.slabs * self.slab_pages[group]

    def stride(self, group: int) -> int:
        """Bytes from one page of a group to the next."""
        return self.slab_bytes // self.slab_pages[group]

    def slabs_for(self, pages: Sequence[int]) -> int:
        """The slabs that hold this many pages of each group."""
        slabs = 0
        for group, each in enumerate(self.slab_pages):
            slabs += -(-pages[group] // each)
        return slabs


class Arena(Device, Protocol):
    """The device memory of a paged cache: one block, laid out by a `Geometry`."""

    def copy(self, group: int, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy whole pages on the compute stream: after the work issued so far, and before any that follows."""


def no_room_error(size: int, free: int, device: object) -> SettingsError:
    return SettingsError(
        f"device_size: {format_size(size)} is more than the {format_size(free)} that {device} has free. "
        f"Example: {enough(free // 2)}"
    )
