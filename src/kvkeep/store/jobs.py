"""All that passes between the two halves: plain, picklable data.

Every rank gets every job, and answers each with all of its results, whatever happens:

    LookupJob     Found
    PrefetchJob   Prefetched
    LoadJob       Progressed for some of its stages, then Loaded
    SaveJob       Filled and Released, then Ended
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NewType, TypeVar

from kvkeep.core.hits import Present
from kvkeep.core.keys import Key, split_keys
from kvkeep.core.layout import Layout
from kvkeep.core.placement import Placement, Span, place
from kvkeep.core.position import Position
from kvkeep.core.stamps import Stamp
from kvkeep.eviction.policy import Use
from kvkeep.store.metrics.stats import Tally

JobId = NewType("JobId", int)
T = TypeVar("T")

HOLD_SECONDS = 60.0
"""Shared RAM has no leases, since a process may die with them. It spares a waiting request's chunks for this long."""


class Chunk(NamedTuple):
    """Consecutive pages of one group."""

    group: int
    keys: tuple[Key, ...]
    position: Position | None = None
    """Given in a lookup."""


class Chunks(NamedTuple):
    """Chunks of one group and one length, in consecutive cells of the grid. `unpack` lists them one by one."""

    group: int
    first: int
    """The page of the sequence at which they start."""
    pages: int
    keys: bytes
    """Those of all their pages, joined."""
    places: Sequence[int]
    """Each one's place in the order in which the request's chunks are worth keeping."""
    needs_prefix: bool
    parent: bytes | None
    """With `needs_prefix`, the key of the block before the first, if there is one."""
    offsets: Sequence[int | None] = ()
    """Where each lies in the RAM tier. That is the same on every rank, though the size of a page may differ."""
    span: Span | None = None
    """The device pages to copy them from."""

    @property
    def run(self) -> range:
        return range(self.first, self.first + self.pages * len(self.places))


class RamRead(NamedTuple):
    """Consecutive chunks in the RAM tier, of `pages` pages each from page `first` on, and the pages to fill."""

    offsets: Sequence[int]
    first: int
    pages: int
    span: Span


class TierRead(NamedTuple):
    """Pages to fill from the tiers below RAM, with their keys."""

    keys: tuple[Key, ...]
    span: Span

    def within(self, run: range) -> "TierRead":
        start = run.start - self.span.first
        return TierRead(self.keys[start : start + len(run)], self.span.within(run))


class Keep(NamedTuple):
    """A chunk for the tiers below RAM to have, and where its bytes are.

    With both sources, it is first copied from the device into RAM. With neither, it is only marked as used.
    """

    chunk: Chunk
    offset: int | None
    placement: Placement | None


class Arrival(NamedTuple):
    """Pages that a prefetch has brought into RAM, and the tier that had them."""

    tier: str
    group: int
    run: range


@dataclass(frozen=True)
class LookupJob:
    """Find out which pages of these chunks the tiers below RAM have, within `seconds`."""

    id: JobId
    seconds: float
    chunks: tuple[Chunk, ...]


@dataclass(frozen=True)
class PrefetchJob:
    """Fill these chunks in RAM from the tiers below it, within `seconds`. Each is listed on its own."""

    id: JobId
    seconds: float
    layout: Layout
    chunks: tuple[Chunks, ...]
    used: tuple[Chunks, ...]
    """The other chunks of the hit."""
    use: Use
    stamp: Stamp


@dataclass(frozen=True)
class Cancel:
    """Start no more of a job's copies. `reason` is counted as its fault."""

    job: JobId
    reason: str


@dataclass(frozen=True)
class LoadJob:
    """Fill device pages, within `seconds`."""

    id: JobId
    seconds: float
    from_ram: tuple[RamRead, ...]
    from_tiers: tuple[TierRead, ...]
    used: tuple[Chunks, ...]
    """What the request relies on."""
    use: Use | None = None
    stages: int = 1
    cell_pages: tuple[int, ...] = ()
    """By group. Under shared RAM, `from_tiers` has all pages, and each rank cuts what it lacks there into cells."""


@dataclass(frozen=True)
class SaveJob:
    """Keep these chunks in every tier that lacks them, within `seconds`."""

    id: JobId
    seconds: float
    chunks: tuple[Chunks, ...]
    stamp: Stamp
    use: Use | None = None
    learnt: bytes | None = None
    """Now and then: what the RAM tier's policy has learnt, to keep for the next start."""


@dataclass(frozen=True)
class Found:
    """For each chunk of a lookup, the pages that this rank's tiers have."""

    job: JobId
    present: tuple[Present, ...]
    remote_share: float
    """The fraction of them that only a shared tier has."""
    tally: Tally


@dataclass(frozen=True)
class Prefetched:
    """These pages are in this rank's RAM, and it has stopped writing there."""

    job: JobId
    arrivals: tuple[Arrival, ...]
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
    skips_ram: bool = False
    """Whether shared RAM had no room for some chunk."""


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


Job = LookupJob | PrefetchJob | LoadJob | SaveJob
PrefetchOrder = LookupJob | PrefetchJob | Cancel
Result = Found | Prefetched | Progressed | Loaded | Filled | Released | Ended


def by_place(items: list[T], places: list[int]) -> list[T]:
    """The most valuable first. Items with the same place keep their order."""
    return (
        items if places == sorted(places) else [items[at] for at in sorted(range(len(items)), key=places.__getitem__)]
    )


def unpack(rows: Sequence[Chunks], use: Use | None) -> tuple[list[Keep], Use | None]:
    """A job's chunks, the most valuable first, and its use with the place and the parent of each."""
    keeps, parents, places = [], [], [at for row in rows for at in row.places]
    for row in rows:
        keys, parent = tuple(split_keys(row.keys)), row.parent
        for number, start in enumerate(range(0, len(keys), row.pages)):
            source = place(row.run[start : start + row.pages], row.span) if row.span else None
            chunk = Chunk(row.group, keys[start : start + row.pages])
            keeps.append(Keep(chunk, row.offsets[number] if row.offsets else None, source))
            parents.append(parent)
            parent = chunk.keys[-1] if row.needs_prefix else None
    return by_place(keeps, places), use and use._replace(places=sorted(places), parents=by_place(parents, places))
