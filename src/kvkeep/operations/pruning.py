"""`prune`: enforce an age and a size on S3 or a shared folder, which evict nothing by themselves.

It takes no lock. To an engine, a record that goes at any moment is a miss, and its next save writes it again.
"""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvkeep.core.durations import parse_duration
from kvkeep.errors import SettingsError
from kvkeep.host.pool_url import OBJECT_SCHEMES
from kvkeep.host.sizes import parse_size
from kvkeep.operations.scanning import Progress
from kvkeep.settings import load_settings

if TYPE_CHECKING:
    from kvkeep.tiers.objects.storage import Listed, Storage

_ABANDONED_SECONDS = 3600
"""A file that is still unfinished after this long has lost its writer."""
_LEAST_PATIENCE = 30.0
_THREADS = 32
_BATCH = 1024


@dataclass(frozen=True)
class Pruned:
    """The records that `prune` has removed, or would remove, and those that remain."""

    pool: str
    bytes: int
    chunks: int
    kept_bytes: int
    kept_chunks: int
    abandoned: int
    """Unfinished files of writers that have died, which went too."""


def prune(
    *,
    max_age: str | float | None = None,
    max_size: str | int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> Pruned:
    """Remove the records written more than `max_age` ago, and then the oldest, until the rest fit in `max_size`.

    With no `max_age`, the setting of that name applies.
    """
    from kvkeep.tiers.objects.storage import RECORD, UNFINISHED
    from kvkeep.tiers.remote.opening import open_storage

    chosen = load_settings(**settings)
    if (url := chosen.pool) is None or url.scheme not in OBJECT_SCHEMES:
        cause = "prune needs one" if url is None else f"{url} evicts by itself; prune is for s3:// and file://"
        raise SettingsError(f"pool: {cause}. Example: s3://bucket/kv")
    max_age = chosen.max_age if max_age is None else max_age
    if max_age is None and max_size is None:
        raise SettingsError("prune needs an age or a size to enforce. Example: --max-age 7d --max-size 500GB")
    seconds, room, now = _age(max_age), _size(max_size), time.time()
    try:
        with closing(open_storage(url, max(chosen.timeout, _LEAST_PATIENCE))) as storage:
            storage.check()
            listed = list(storage.list())
            old, kept = _divide((each for each in listed if RECORD.fullmatch(each.path)), now - seconds, room)
            abandoned = [e for e in listed if UNFINISHED.fullmatch(e.path) and e.written < now - _ABANDONED_SECONDS]
            if not dry_run:
                _delete(storage, abandoned + old, progress)
    except OSError as error:
        raise SettingsError(f"pool: cannot prune {url}: {error}") from None
    return Pruned(str(url), _total(old), len(old), _total(kept), len(kept), len(abandoned))


def _age(value: str | float | None) -> float:
    try:
        seconds = float("inf") if value is None else parse_duration(str(value))
    except ValueError as error:
        raise SettingsError(f"max_age: {error}") from None
    if not seconds >= 0:
        raise SettingsError(f"max_age: {value!r} is not a time of zero or more. Example: 7d")
    return seconds


def _size(value: str | int | None) -> float:
    try:
        return float("inf") if value is None else parse_size(value)
    except ValueError as error:
        raise SettingsError(f"max_size: {error}. Example: 500GB") from None


def _divide(records: Iterable["Listed"], since: float, room: float) -> tuple[list["Listed"], list["Listed"]]:
    """Those that must go, the oldest first, and those that stay."""
    ranked = sorted(records)
    excess, count = _total(ranked) - room, 0
    while count < len(ranked) and (excess > 0 or ranked[count].written < since):
        excess -= ranked[count].size
        count += 1
    return ranked[:count], ranked[count:]


def _delete(storage: "Storage", objects: list["Listed"], progress: Progress | None) -> None:
    with ThreadPoolExecutor(_THREADS) as threads:
        for start in range(0, len(objects), _BATCH):
            storage.check()  # A long run may outlive its credentials.
            batch = objects[start : start + _BATCH]
            list(threads.map(storage.delete, [each.path for each in batch]))
            if progress is not None:
                progress(start + len(batch), len(objects))


def _total(objects: Iterable["Listed"]) -> int:
    return sum(each.size for each in objects)
