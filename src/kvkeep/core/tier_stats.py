"""What a tier reports about itself, for the gauges."""

from enum import IntEnum
from typing import NamedTuple


class TierState(IntEnum):
    """How well a tier works. The gauge `tier_state` shows these numbers, so the greater is the worse."""

    OK = 0
    DEGRADED = 1
    """It serves hits, but one of its drives or servers is down, or its writes fail."""
    DOWN = 2


class TierStats(NamedTuple):
    """A tier's state, the bytes that it holds, and the most that it may hold. None is for what it does not know."""

    state: TierState = TierState.OK
    used: int | None = None
    cap: int | None = None
