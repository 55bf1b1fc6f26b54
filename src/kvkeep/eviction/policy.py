"""What a tier asks of an eviction policy.

A policy sees prompts as chains of blocks: one name for each whole cell of the chunk grid, whatever the layer groups.
It sorts them into kinds, and says what a kind is worth at each age. The least worth goes first, and among equals the
least recently used. Ages are on the tier's clock, which counts bytes of traffic.
"""

import base64
import math
import zlib
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from kvkeep.eviction.survival import Floats, Ints

UNKNOWN = 0
"""The kind of a block that the policy has not seen, such as another process's."""


_MAX_LEARNT_BYTES = 1 << 20


class Part(NamedTuple):
    """A stretch of a request's blocks, from `start` on, that are of one kind."""

    start: int
    kind: int = UNKNOWN
    worth: float = 0.0


class Forecast(NamedTuple):
    """A policy's answer for one request."""

    ticks: int
    """How far the request moves the clock."""
    parts: Sequence[Part] = (Part(0),)
    """The stretches of the chain. The last also stands for all that follows the chain, such as a reply."""
    dropped: Sequence[Hashable] = ()
    """Blocks that should now go before all others, in this order."""


class Policy:
    """Made for one tier, with its capacity in bytes. This base class is `lru`: it finds all blocks worth the same."""

    learns = False
    """Whether `worths` is ever other than 0."""
    drops = False
    """Whether a forecast ever drops blocks."""

    def __init__(self, capacity: int) -> None:
        self._capacity = max(capacity, 1)

    def forecast(self, chain: Sequence[Hashable], size: int, clock: int) -> Forecast:
        """Note a request, whose blocks take `size` bytes each. It is called once for each."""
        return Forecast((len(chain) + 1) * size)

    def worths(self, kinds: "Ints", ages: "Ints") -> "Floats":
        """The hits to expect for each unit of room, from keeping blocks of these kinds and ages."""
        return (ages * 0).astype("d")

    def export(self) -> bytes | None:
        """What it has learnt, for a later process to `restore`. None if there is nothing new since the last call."""
        return None

    def restore(self, learnt: bytes) -> None:
        """Start from what `export` gave, before the first request. Anything else is ignored."""


def to_text(learnt: bytes) -> str:
    """An export as a tier's metadata: compressed, and with zlib's checksum."""
    return base64.b64encode(zlib.compress(learnt)).decode()


def from_text(text: str | None) -> bytes:
    """The export again, or nothing if the text is damaged."""
    stream = zlib.decompressobj()
    try:
        learnt = stream.decompress(base64.b64decode(text or ""), _MAX_LEARNT_BYTES)
    except (ValueError, zlib.error):
        return b""
    return learnt if stream.eof else b""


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

    def yields_to(self, until: float, level: int) -> bool:
        """Whether a chunk with these hints ranks above this request's own."""
        return (until > self.now, level) > (self.until > 0, self.level)
