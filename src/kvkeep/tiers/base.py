"""The interfaces of the tiers: `Tier` for one that keeps records, and `MemoryTier` for one that lends its memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from kvkeep.core.cover import Piece
from kvkeep.core.keys import Key
from kvkeep.core.position import Position
from kvkeep.core.tier_stats import TierStats
from kvkeep.eviction.policy import Use
from kvkeep.host.memory import Bytes, Pinner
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

    def stats(self) -> TierStats:
        """Its state, use and cap as it last saw them. It does no I/O, never waits, and works after `close`."""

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


@runtime_checkable
class ExpiringTier(Protocol):
    """A tier that must be told when to apply `max_age`. A pool does that by itself."""

    def expire(self, before: float) -> None:
        """Delete the records that were saved before this time, in seconds since 1970."""


class MetadataTier(Tier, Protocol):
    """A tier that also keeps short texts by name. It may lose them at any time."""

    def recall(self, name: str) -> str | None: ...

    def remember(self, name: str, text: str) -> None: ...


class Stretch(NamedTuple):
    """Pages of a run, in consecutive chunks of `pages` pages each from its page `first` on. A hole has no offsets."""

    run: range
    offsets: list[int]
    first: int
    pages: int


class Loan(Protocol):
    """Chunks to copy from. Another process may reuse their memory at any time, so a copy counts only once checked."""

    stretches: list[list[Stretch]]
    """For each run that was asked for."""

    def view(self, end: int, pinner: Pinner | None) -> Bytes:
        """The tier's memory up to `end`."""

    def note_hit(self) -> None:
        """Have these chunks count as just used, until `refresh` says by which request."""

    def is_intact(self, offsets: Iterable[int]) -> bool:
        """Whether these chunks have been there all along. Ask after the copy has ended."""

    def release(self) -> None: ...


class Claim(Protocol):
    """Room for a job's chunks, which go by their positions. It is the caller's until it is released, however late."""

    buffers: dict[int, Bytes]
    """The memory to fill, with its padding, for each chunk that the tier lacks and has room for."""
    held: set[int]
    """The chunks whose pages the tier has already."""
    is_short: bool
    """Whether some found no room."""
    evicted: int

    def publish(self, filled: Iterable[int] | None = None) -> None:
        """Make these buffers visible, or all."""

    def release(self) -> None:
        """Nothing touches the buffers any more. Those that were not published are given up."""


class Watch(Protocol):
    """Follows pages until the tier has lost them."""

    def add(self, part: str, keys: Sequence[Key]) -> list[Key]:
        """Follow those of these pages that the tier has, and return them."""

    def lost(self) -> list[Pages]:
        """The pages that have gone since the last call."""


class MemoryTier(ABC):
    """A tier that takes the place of the private RAM tier. Devices copy straight to and from its pinned memory.

    Its bytes never leave memory, so they have no header, checksum or cipher. Only `claim` and `refresh` ever wait.
    """

    name: str

    @property
    @abstractmethod
    def capacity(self) -> int: ...

    @property
    @abstractmethod
    def identity(self) -> str:
        """It is the same in two processes if they share the tier."""

    @abstractmethod
    def stats(self) -> TierStats: ...

    @abstractmethod
    def held(self, part: str, keys: Sequence[Key]) -> list[range]:
        """Of these consecutive pages, the ones that it has."""

    @abstractmethod
    def borrow(self, runs: Sequence[Pages], seconds: float) -> Loan | None:
        """Find these pages, and ask that they be left alone for `seconds`. None if it has none at all."""

    @abstractmethod
    def claim(
        self,
        chunks: Sequence[Header],
        use: Use,
        pinner: Pinner | None,
        wanted: Sequence[bool] | None = None,
        *,
        is_awaited: bool = False,
    ) -> Claim:
        """Mark a request's chunks as used, the most valuable first, and make room for the `wanted` that it lacks.

        If a request `is_awaited`, it is about to load them, so they replace anything that hints do not put above them.
        """

    @abstractmethod
    def spare(self, part: str, keys: Sequence[Key], seconds: float) -> None:
        """Ask that these pages be left alone for `seconds` from now, or until a loan of them has ended."""

    def refresh(self, chunks: Sequence[Header], use: Use) -> None:
        """Only mark them as used."""
        self.claim(chunks, use, None, [False] * len(chunks)).release()

    @abstractmethod
    def watch(self) -> Watch: ...

    @abstractmethod
    def map_ahead(self) -> None:
        """This process is going to copy: from now on, map what others fill before a hit needs it."""

    @abstractmethod
    def prepare(self, pinner: Pinner | None, *, is_whole: bool = False) -> None:
        """Make the memory for the next saves ready, or all of it. With a pinner, that starts pinning it."""

    @abstractmethod
    def settle(self) -> None:
        """Wait until the pinning that has been asked for has ended."""

    @abstractmethod
    def close(self) -> None: ...
