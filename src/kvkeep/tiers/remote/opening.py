"""Turn the `pool` setting into an open tier."""

from contextlib import closing
from typing import TYPE_CHECKING, cast

from kvkeep.errors import SettingsError, explaining_extras
from kvkeep.host.pool_url import OBJECT_SCHEMES, PoolUrl
from kvkeep.settings import Settings
from kvkeep.tiers.objects.folder import SharedFolder
from kvkeep.tiers.objects.storage import Storage
from kvkeep.tiers.objects.tier import ObjectTier
from kvkeep.tiers.remote.backend import Backend, Client, RefusedError
from kvkeep.tiers.remote.monitor import Monitor
from kvkeep.tiers.remote.tier import PoolTier

if TYPE_CHECKING:
    from kvkeep.tiers.objects.s3 import S3

_MIN_PATIENCE = 2.0
"""The least time for which a worker waits for a server. Requests have their own deadline."""


def open_pool(settings: Settings) -> PoolTier | ObjectTier | None:
    """A pool that refuses the settings is an error. One that is down is a warning, and is used once it is up."""
    if (url := settings.pool) is None:
        return None
    patience = patience_of(settings)
    tier: PoolTier | ObjectTier
    if url.scheme in OBJECT_SCHEMES:
        storage = open_storage(url, patience)
        tier = ObjectTier(storage, monitor := Monitor(storage, str(url)), settings.max_age)
    else:
        backend = open_backend(url, patience, settings.max_age)
        tier = PoolTier(backend, monitor := Monitor(backend, str(url)), url.key_prefix, settings.max_age)
    try:
        monitor.start(patience + 1)
    except BaseException as error:
        tier.close()
        if isinstance(error, RefusedError):
            raise SettingsError(f"pool: {error}") from None
        raise
    return tier


def patience_of(settings: Settings) -> float:
    """Seconds for which one call may wait for a server."""
    return max(settings.timeout, _MIN_PATIENCE)


def examine_pool(url: PoolUrl, patience: float) -> list[str]:
    """Raise an OSError if the pool does not work. Returns the advice on it, and leaves nothing there."""
    with closing(open_client(url, patience)) as client:
        client.check()
        return client.advice() + (cast("S3", client).try_saving() if url.scheme == "s3" else [])


def open_client(url: PoolUrl, patience: float) -> Client:
    """Make the client for any URL. It connects at its first `check`."""
    return open_storage(url, patience) if url.scheme in OBJECT_SCHEMES else open_backend(url, patience)


def open_storage(url: PoolUrl, patience: float) -> Storage:
    """The client for S3 or a shared folder."""
    if url.scheme == "file":
        return SharedFolder(url.path, patience)
    with explaining_extras():
        from kvkeep.tiers.objects.s3 import S3

    return S3(url, patience)


def open_backend(url: PoolUrl, patience: float, max_age: float | None = None) -> Backend:
    """The client for Valkey or Mooncake."""
    with explaining_extras():
        if url.scheme == "mooncake":
            from kvkeep.tiers.remote.mooncake import Mooncake

            return Mooncake(url, patience)
        from kvkeep.tiers.remote.valkey import Valkey

        return Valkey(url, patience, max_age)
