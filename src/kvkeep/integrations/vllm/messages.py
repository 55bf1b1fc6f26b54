"""What passes between vLLM's scheduler and its workers. vLLM pickles these."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvkeep.core.shares import Cut
from kvkeep.core.tier_stats import TierStats
from kvkeep.store.jobs import JobId, LoadJob, LookupJob, PrefetchOrder, Result, SaveJob


@dataclass(frozen=True)
class Handshake(base.KVConnectorHandshakeMetadata):
    """What a rank tells the scheduler about itself at the start."""

    fingerprint: bytes | None
    """Of all that decides this rank's bytes; None if its weights cannot be identified."""
    setup: bytes
    """The same, but for the weights."""
    page_bytes: tuple[int, ...]
    ram: int
    """Its share if its replica were alone on the host. It commits only its part of that."""
    tiers: tuple[str, ...]
    """Its tiers below RAM, the nearest first."""
    learnt: bytes
    """What the RAM tier's policy had learnt before this start, as far as this rank's tiers have kept it."""
    cuts: tuple[Cut, ...] = ()
    """With `kv_shards`, how its groups are cut."""
    slices: dict[str, str] = field(default_factory=dict)
    """With `kv_shards`, the digests of the slices of weight files that it has read. `fingerprint` leaves those out."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Its set-up, for people."""
    weights: bytes = b""
    """The weights' part of `fingerprint`."""
    shared_ram: str | None = None
    """The identity of its shared RAM tier, if it has one."""
    parts: tuple[str, ...] = ()
    """By group, what tells its chunks from those of other ranks."""


class AdapterUse(NamedTuple):
    """The adapter that a request's keys assume. Only a worker knows which one it has really loaded."""

    id: int
    digest: bytes
    reuses_blocks: bool
    """Whether the request started from vLLM's own prefix cache, which knows adapters by name only."""


@dataclass
class Orders(base.KVConnectorMetadata):
    """One step's work for every rank. Copies come with the id of their request."""

    lookups: list[LookupJob] = field(default_factory=list)
    prefetches: list[PrefetchOrder] = field(default_factory=list)
    loads: list[tuple[str, LoadJob, AdapterUse | None]] = field(default_factory=list)
    saves: list[tuple[str, SaveJob]] = field(default_factory=list)
    cancelled: list[JobId] = field(default_factory=list)
    adapters: dict[str, AdapterUse] = field(default_factory=dict)
    """Of the requests that this step computes."""
    holds_saves: bool = False
    """Whether this step's saves wait for a verdict."""
    verdicts: dict[JobId, bool] = field(default_factory=dict)
    """For saves that have waited, whether vLLM found their request's logits free of NaN."""
    is_idle: bool = False
    """Whether the engine has nothing to compute until some job ends."""


@dataclass
class Results(base.KVConnectorWorkerMetadata):
    """The results that ranks send back with a step's output."""

    results: list[Result]
    tiers: dict[int, dict[str, TierStats]] = field(default_factory=dict)
    """By rank, for the gauges."""

    def aggregate(self, other: "Results") -> "Results":
        return Results(self.results + other.results, self.tiers | other.tiers)
