"""All that passes between the two halves: plain, picklable data.

Every rank gets every job, and answers each with all of its results, whatever happens:

    LookupJob   Found
    LoadJob     Progressed for some of its stages, then Loaded
    SaveJob     Filled and Released, then Ended
"""

from dataclasses import dataclass
from typing import NamedTuple, NewType

from kvkeep.core.hits import Present
from kvkeep.core.keys import Key
from kvkeep.core.placement import Placement, Span
from kvkeep.eviction.use import Use
from kvkeep.store.metrics.stats import Tally

JobId = NewType("JobId", int)


class Extent(NamedTuple):
    """Where a chunk lies in the RAM tier. The offset is the same on every rank; the size of a page may differ."""

    offset: int
    pages: int


class Chunk(NamedTuple):
    """Consecutive pages of one group."""

    group: int
    keys: tuple[Key, ...]


class RamRead(NamedTuple):
    extent: Extent
    run: range
    placement: Placement


class TierRead(NamedTuple):
    keys: tuple[Key, ...]
    span: Span

    def within(self, run: range) -> "TierRead":
        start = run.start - self.span.first
        return TierRead(self.keys[start : start + len(run)], self.span.within(run))


class Keep(NamedTuple):
    """A chunk for the tiers below RAM to have, and where its bytes are.

    With both sources, it is first copied from the device into the extent. With neither, it is only marked as used.
    """

    chunk: Chunk
    extent: Extent | None = None
    placement: Placement | None = None


@dataclass(frozen=True)
class LookupJob:
    id: JobId
    seconds: float
    chunks: tuple[Chunk, ...]


@dataclass(frozen=True)
class LoadJob:
    id: JobId
    seconds: float
    from_ram: tuple[RamRead, ...]
    from_tiers: tuple[TierRead, ...]
    used: tuple[Chunk, ...]
    """What the request relies on, the most valuable first."""
    use: Use | None = None
    stages: int = 1


@dataclass(frozen=True)
class SaveJob:
    id: JobId
    seconds: float
    keeps: tuple[Keep, ...]
    """The most valuable first."""
    model: str
    use: Use | None = None


@dataclass(frozen=True)
class Found:
    """For each chunk of a lookup, the pages that this rank's tiers have."""

    job: JobId
    present: tuple[Present, ...]
    remote_share: float
    """The fraction of them that only a shared tier has."""
    tally: Tally


@dataclass(frozen=True)
class Progressed:
    """One more stage of a layered load is on this rank's device."""

    job: JobId
    stage: int


@dataclass(frozen=True)
class Loaded:
    """These runs of (group, pages) are on the device, and this rank has let go of both ends."""

    job: JobId
    runs: tuple[tuple[int, range], ...]
    complete: bool
    tally: Tally


@dataclass(frozen=True)
class Filled:
    """This rank has stopped writing to the save's extents. If `complete`, they hold their chunks."""

    job: JobId
    complete: bool


@dataclass(frozen=True)
class Released:
    """This rank has let go of the save's device pages."""

    job: JobId


@dataclass(frozen=True)
class Ended:
    """This rank has let go of the save's extents too."""

    job: JobId
    tally: Tally
    is_shared: bool = True
    """False if a tier that others share went without some of it."""


Job = LookupJob | LoadJob | SaveJob
Result = Found | Progressed | Loaded | Filled | Released | Ended
