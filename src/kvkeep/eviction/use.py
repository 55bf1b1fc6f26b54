"""What the tiers learn of a request."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Use(NamedTuple):
    """One load or save of a request, as plain data. A block is one whole cell of the chunk grid, in all groups."""

    request: int
    size: int
    """Bytes that a block takes."""
    chain: Sequence[Hashable] | None
    """The names of the prompt's blocks. None if only new chunks are listed, without their prefix."""
    places: Sequence[int] = ()
    """For each chunk of the job, ascending: the position of its block. Those that only a branch needs come last."""
    parents: Sequence[bytes | None] = ()
    """For each chunk of full attention, the name of the block before it."""
    level: int = 0
    """The priority, less the default."""
    now: float = 0.0
    until: float = 0.0
    """The time until which to keep the first `kept_blocks` blocks, in seconds since the epoch."""
    kept_blocks: float = math.inf
    stores: bool = True
    is_over: bool = False
