"""Build the store's halves from the settings: together for `Store`, or in separate processes under vLLM."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence

from kvkeep.eviction import POLICIES
from kvkeep.host.limits import available_memory, memory_limit
from kvkeep.host.sizes import format_size
from kvkeep.settings import Settings
from kvkeep.store.jobs import Result
from kvkeep.store.metrics.trace import TraceWriter
from kvkeep.store.metrics.trace_file import TraceFile
from kvkeep.store.planning.manager import Manager
from kvkeep.store.planning.shared_index import SharedIndex
from kvkeep.store.transfer.resources import Replica, Resources
from kvkeep.store.transfer.worker import Worker
from kvkeep.tiers.registry import open_tiers
from kvkeep.tiers.sealed.key import load_secret
from kvkeep.tiers.shared_ram.opening import open_shared_ram

log = logging.getLogger("kvkeep")


def private_ram(settings: Settings, processes: int) -> int:
    """The size of each private RAM tier, where this many processes divide the host's. It warns if that cannot fit."""
    ram = settings.host_ram()
    share = 0 if settings.ram_folder else ram // processes
    if ram > (limit := memory_limit()):
        _warn_of_ram(ram, f"the memory limit of {format_size(limit)}")
    elif share > (available := available_memory()):
        _warn_of_ram(share, f"the {format_size(available)} that is free within the memory limit")
    return share


def open_trace(settings: Settings, ranks: int = 1) -> TraceWriter | None:
    if settings.trace is None:
        return None
    secret = load_secret(settings)
    file = TraceFile(settings.trace, secret.derive("trace") if secret else None)
    return TraceWriter(file, settings.timeout, settings.chunk_tokens, ranks)


def make_manager(
    settings: Settings,
    *,
    ram: int,
    tiers: Sequence[str],
    trace: TraceWriter | None,
    ranks: int = 1,
    learnt: bytes = b"",
    shared: SharedIndex | None = None,
) -> Manager:
    """The planning half, for `ranks` workers that each have `ram` bytes and these tiers below them.

    `learnt` is from a worker's `Metadata.recall_learnt`. Save jobs take what is learnt later back there.
    """
    manager = Manager(
        ram=ram,
        policy=POLICIES[settings.policy],
        tiers=tiers,
        timeout=settings.timeout,
        chunk_tokens=settings.chunk_tokens,
        ranks=ranks,
        witness=trace,
        stamping=secret.stamping if (secret := load_secret(settings)) else b"",
        max_age=settings.max_age,
        shared=shared,
    )
    manager.ram.ranking.policy.restore(learnt)
    return manager


def open_worker(
    settings: Settings,
    *,
    ram: int,
    report: Callable[[Result], None],
    shards: Mapping[int, str] | None = None,
    replica: Replica | None = None,
) -> Worker:
    """The transfer half for one rank, with its tiers. `Resources` explains `shards` and `replica`."""
    tiers = open_tiers(settings)
    with contextlib.ExitStack() as on_failure:
        for tier in tiers:
            on_failure.callback(tier.close)
        if (shared := open_shared_ram(settings)) is not None:
            on_failure.callback(shared.close)
            shared.map_ahead()
        resources = Resources(ram, tiers, settings.timeout, shards or {}, replica or Replica(), shared)
        on_failure.pop_all()
    return Worker(resources, report)


def _warn_of_ram(size: int, room: str) -> None:
    log.warning(
        "ram: %s is more than %s, so the engine would be killed as the tier fills. Set less, or raise the limit.",
        format_size(size),
        room,
    )
