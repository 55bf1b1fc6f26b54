"""What a tier asks of an eviction policy.

A policy sees prompts as chains of blocks: one name for each whole cell of the chunk grid, whatever the layer groups.
It sorts them into kinds, and says what a kind is worth at each age. The least worth goes first, and among equals the
least recently used. Ages are on the tier's clock, which counts bytes of traffic.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

UNKNOWN = 0
"""The kind of a block that the policy has not seen, such as another process's."""


class Part(NamedTuple):
    start: int
    kind: int = UNKNOWN
    worth: float = 0.0


class Forecast(NamedTuple):
    ticks: int
    """How far the request moves the clock."""
    parts: Sequence[Part] = (Part(0),)
    """The stretches of the chain. The last also stands for all that follows the chain, such as a reply."""
    dropped: Sequence[Hashable] = ()
    """Blocks that should now go before all others, in this order."""


class Policy(Protocol):
    """Made for one tier, with its capacity in bytes."""

    learns: bool
    """False if every worth is always 0, so that there is no need to ask."""

    def forecast(self, chain: Sequence[Hashable], size: int, clock: int) -> Forecast:
        """Note a request, whose blocks take `size` bytes each. It is called once for each."""

    def worths(self, kinds: Sequence[int], ages: Sequence[int]) -> list[float]:
        """The hits to expect for each unit of room, from keeping blocks of these kinds and ages."""
