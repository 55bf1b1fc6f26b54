"""Copy pages between two chunks in host memory that may be cut differently."""

from itertools import accumulate

from kvkeep.core.layout import Group
from kvkeep.core.placement import stripe
from kvkeep.host.memory import Bytes


def copy_pages(group: Group, source: Bytes, slots: range, target: Bytes, first: int) -> None:
    """Copy some slots of one chunk to another, from its slot `first` on."""
    if len(source) == len(target) == len(slots) * group.page_bytes:
        target[:] = source
        return
    for before, size in zip(accumulate(group.segments, initial=0), group.segments, strict=False):
        theirs, ours = (chunk[stripe(len(chunk) // group.page_bytes, before, size)] for chunk in (source, target))
        ours[first * size : (first + len(slots)) * size] = theirs[slots.start * size : slots.stop * size]
