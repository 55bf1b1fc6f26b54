"""What a caller holds while a job runs. The manager fills these in as results arrive."""

import math
import time
from dataclasses import dataclass, field

from kvkeep.core.hits import Present
from kvkeep.core.keys import Keys
from kvkeep.core.placement import Span
from kvkeep.store.jobs import JobId


@dataclass(eq=False)
class Ticket:
    """The state of one job."""

    id: JobId
    seconds: float = 0.0
    """How long the job may take."""
    done: bool = False
    """Whether a lookup has its answer, or a copy has let go of the device pages."""
    started: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Lookup(Ticket):
    """A lookup, and its answer once it is `done`."""

    tokens: int = 0
    """The longest reusable length. It is a forecast and holds no lease: a load may still miss."""
    is_early: bool = False
    """Whether it found less than was awaited, though every tier answered. It is then not counted."""
    remote_share: float = 0.0
    """Of the pages that were found below RAM, the fraction that only a tier on other hosts has."""


@dataclass(eq=False, kw_only=True)
class Prefetch(Ticket):
    """A job that brings a waiting request's hit into RAM. When it is `done`, lookups find there what has arrived."""

    keys: Keys
    sources: list[Span]
    """The pages of each chunk, the most valuable first. They are on no device, so their numbers mean nothing."""
    size: int
    due: float = math.inf
    """When it is given up, once a request is waiting for it."""

    @property
    def visible(self) -> bool:
        return self.done


@dataclass(eq=False)
class Load(Ticket):
    """A load. Use its pages only when it is `done` and `complete`."""

    complete: bool = False
    """Whether every page arrived, on every rank. The bytes of a page that did not are undefined."""
    present: list[Present] = field(default_factory=list)
    """The pages that did arrive."""
    tiers: tuple[str, ...] = ()
    """Where they came from."""
    ram_share: float = 0.0
    """The fraction of its bytes that is to come from RAM. It is known from the start."""
    prefetched: dict[str, float] = field(default_factory=dict)
    """By tier, the fraction of those bytes that was prefetched from there. They are reported under that tier."""
    stages: int = 1
    """More than one if it is layered."""
    arrived: int = 0
    """How many of its first stages are on the device, while it is not `done`."""


@dataclass(eq=False)
class Save(Ticket):
    """A save. It is `done` when the device pages are free, which may be before the tiers have them."""

    size: int = 0
    """Bytes that it may copy from the device."""
    sources: list[Span] = field(default_factory=list)
    """The device pages that it may read. The others that were offered are kept already."""
    visible: bool = False
    """Whether lookups now find all that this save is going to keep."""
    ended: bool = False
