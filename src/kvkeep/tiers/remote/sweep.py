"""Go through all records of a pool of any kind by their headers, and delete those that the caller chooses."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvkeep.core.extents import aligned
from kvkeep.host.pool_url import OBJECT_SCHEMES, PoolUrl
from kvkeep.tiers.objects.storage import RECORD, UNFINISHED, read_header
from kvkeep.tiers.record import Header, MissingRecordError, NewerFormatError, RecordError, head_length
from kvkeep.tiers.remote.backend import Client
from kvkeep.tiers.remote.opening import open_backend, open_storage
from kvkeep.tiers.remote.tier import drop_dangling_pointers

_BATCH = 1024

Choice = Callable[[Header, float], bool]
"""Whether a record is to go, by its unverified header and the Unix time of its save, which is 0 if nobody knows it."""
Progress = Callable[[int, int], object]


@dataclass
class Swept:
    """What a sweep has deleted, or would delete."""

    chunks: int = 0
    bytes: int = 0
    unreadable: int = 0
    """Records with a damaged header. They go too, since they could be anyone's and would never hit."""
    newer_format: int = 0
    """Records of a later version of kvkeep. They stay."""


class _Contents(NamedTuple):
    """A pool's records, and the means to read and delete them."""

    client: Client
    times: dict[str, float]
    """By a record's name: when the pool says that it was written, or 0."""
    delete: Callable[[str], None]


def sweep_pool(
    url: PoolUrl, patience: float, is_chosen: Choice, *, dry_run: bool = False, progress: Progress | None = None
) -> Swept:
    """Delete the chosen records, beside running engines. If any of the pool cannot be reached, that is an OSError."""
    if url.scheme in OBJECT_SCHEMES:
        with closing(open_storage(url, patience)) as storage:
            storage.check()
            ours = [each for each in storage.list() if RECORD.fullmatch(each.path) or UNFINISHED.fullmatch(each.path)]
            times = {each.path: each.written for each in ours if each.size}
            return _sweep(_Contents(storage, times, storage.delete), is_chosen, dry_run, progress)
    with closing(open_backend(url, patience)) as backend:
        backend.check()
        record = re.compile(rf"{re.escape(url.key_prefix)}:\d+:r:[0-9a-f]{{32}}")
        times = dict.fromkeys(filter(record.fullmatch, backend.names(f"{url.key_prefix}:")), 0.0)
        swept = _sweep(_Contents(backend, times, lambda name: backend.delete([name])), is_chosen, dry_run, progress)
        if not dry_run:
            drop_dangling_pointers(backend, url.key_prefix)
        return swept


def _sweep(pool: _Contents, is_chosen: Choice, dry_run: bool, progress: Progress | None) -> Swept:
    swept, names = Swept(), list(pool.times)
    with ThreadPoolExecutor(pool.client.threads[0]) as threads:
        for start in range(0, len(names), _BATCH):
            pool.client.check()  # A long run may outlive its credentials.
            batch, doomed = names[start : start + _BATCH], []
            for name, header in zip(batch, threads.map(partial(_header, pool.client), batch), strict=True):
                if isinstance(header, Header):
                    if is_chosen(header, header.saved or pool.times[name]):
                        doomed.append(name)
                        swept.chunks += 1
                        swept.bytes += head_length(header) + aligned(header.size)
                elif isinstance(header, NewerFormatError):
                    swept.newer_format += 1
                elif not isinstance(header, MissingRecordError):
                    doomed.append(name)
                    swept.unreadable += 1
            if not dry_run:
                list(threads.map(pool.delete, doomed))
            if progress is not None:
                progress(start + len(batch), len(names))
    return swept


def _header(client: Client, name: str) -> Header | RecordError:
    try:
        return read_header(partial(client.get_start, name))
    except RecordError as error:
        return error
