"""The tiers below RAM. A new one is a folder that implements `Tier`, and a line in `_OPENERS`."""

import contextlib
from collections.abc import Callable

from kvkeep.settings import Settings
from kvkeep.tiers.base import Tier
from kvkeep.tiers.disk.opening import open_disk
from kvkeep.tiers.remote.opening import open_pool
from kvkeep.tiers.sealed.opening import sealer

_OPENERS: dict[str, Callable[[Settings], Tier | None]] = {
    "disk": open_disk,
    "pool": open_pool,
}
"""By the name that reports give the tier, the nearest first. Each returns None if the settings leave it off."""

TIERS = "ram", *_OPENERS


def open_tiers(settings: Settings) -> list[Tier]:
    """The tiers that the settings ask for, the nearest first."""
    seal = sealer(settings)
    tiers: list[Tier] = []
    with contextlib.ExitStack() as on_failure:
        for opener in reversed(_OPENERS.values()):  # If a server refuses the settings, no folder has been touched.
            if (tier := opener(settings)) is not None:
                on_failure.callback(tier.close)
                tiers.insert(0, seal(tier))
        on_failure.pop_all()
    return tiers
