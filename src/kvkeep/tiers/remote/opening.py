"""Turn the `pool` setting into an open tier."""

from kvkeep.errors import SettingsError, explaining_extras
from kvkeep.host.pool_url import PoolUrl
from kvkeep.settings import Settings
from kvkeep.tiers.remote.backend import Backend, RefusedError
from kvkeep.tiers.remote.monitor import Monitor
from kvkeep.tiers.remote.tier import PoolTier

_MIN_PATIENCE = 2.0
"""The least time for which a worker waits for a server. Requests have their own deadline."""


def open_pool(settings: Settings) -> PoolTier | None:
    """A pool that refuses the settings is an error. One that is down is a warning, and is used once it is up."""
    if (url := settings.pool) is None:
        return None
    patience = patience_of(settings)
    backend = open_backend(url, patience)
    monitor = Monitor(backend, str(url))
    tier = PoolTier(backend, monitor, url.options.get("prefix", "kvkeep"))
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


def open_backend(url: PoolUrl, patience: float) -> Backend:
    """Make the client for a URL. It connects at its first `check`."""
    with explaining_extras():
        if url.scheme == "mooncake":
            from kvkeep.tiers.remote.mooncake import Mooncake

            return Mooncake(url, patience)
        from kvkeep.tiers.remote.valkey import Valkey

        return Valkey(url, patience)
