"""The interface that a tier below RAM implements."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from kvkeep.core.cover import Piece
from kvkeep.core.keys import Key
from kvkeep.core.position import Position
from kvkeep.eviction.policy import Use
from kvkeep.host.memory import Bytes
from kvkeep.tiers.record import Header


class StrayTransferError(OSError):
    """A read has failed, but may still write to its buffer. The tier keeps that mapped, and nobody may reuse it."""


class Pages(NamedTuple):
    """Consecutive pages of a sequence. `part` names their layer group and shard."""

    part: str
    keys: Sequence[Key]
    position: Position | None = None
    """Given in a lookup, whose runs are all of one sequence. A load's runs each lie within one cell."""


class Ref(NamedTuple):
    """A record's name, and its size with the header."""

    name: bytes
    size: int


class Written(NamedTuple):
    """Whether a tier found room for a record, and how many others it evicted for it."""

    kept: bool
    evicted: int


class Tier(Protocol):
    """Keeps and returns records. Worker threads call it at the same time; a fault of the tier is an OSError."""

    name: str
    """The tier's name in counters and reports."""
    is_shared: bool
    """Whether all ranks reach the same one, wherever they run."""
    keeps_metadata: bool
    """Whether it is a `MetadataTier`."""
    threads: tuple[int, int]
    """How many reads, and how many writes, suit it at once."""

    @property
    def is_degraded(self) -> bool:
        """Whether a part of it is down, so that it may have more than `locate` finds."""

    def locate(self, runs: Sequence[Pages]) -> list[list[Piece[Ref]]]:
        """For each run, the records that seem to hold its pages, and the holes. Pages count from the run's start."""

    def read(self, ref: Ref, buffer: Bytes) -> tuple[Header, Bytes]:
        """Read a record into aligned memory and verify it. After a RecordError, `locate` no longer offers it."""

    def refresh(self, chunks: Sequence[Header], use: Use | None = None) -> list[Any]:
        """Mark these chunks as used by a request. They come in order, the most valuable first.

        Returns None for each chunk that the tier holds. For each other one it returns the score to pass to `write`,
        which only this tier can interpret.
        """

    def write(self, header: Header, payload: Bytes, score: Any) -> Written:
        """Keep a record, unless all that it could replace has a higher score. It is visible only when complete."""

    def close(self) -> None: ...


class MetadataTier(Tier, Protocol):
    """A tier that also keeps short texts by name. It may lose them at any time."""

    def recall(self, name: str) -> str | None: ...

    def remember(self, name: str, text: str) -> None: ...
