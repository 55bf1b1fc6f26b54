"""A layered load brings a few layers of all its chunks at a time, so that the model can start on the first."""

from kvkeep.core.layout import Group, Layout
from kvkeep.core.retention import State

_MAX_STAGES = 8
"""With this many, all but an eighth of the shorter of loading and computing is hidden. More only cost more calls."""
STRIPE_BYTES = 512 << 10
"""Each stage copies at least this much of a chunk. Less would cross to a GPU sooner than its copy can be issued."""


def stage_count(layout: Layout, chunk_bytes: int) -> int:
    """A model with recurrent states gets one stage, since nothing tells when such a layer is about to run."""
    if any(isinstance(group.retention, State) for group in layout.groups):
        return 1
    return max(min(chunk_bytes // STRIPE_BYTES, max(len(group.segments) for group in layout.groups), _MAX_STAGES), 1)


def stage_segments(group: Group, stage: int, stages: int) -> range:
    """Each group's layers are spread evenly over the stages, as they are over the model."""
    count = len(group.segments)
    return range(-(-count * stage // stages), -(-count * (stage + 1) // stages))


def stage_of(group: Group, segment: int, stages: int) -> int:
    return segment * stages // len(group.segments)
