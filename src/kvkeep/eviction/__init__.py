"""Eviction policies, by the names that the `policy` setting takes."""

from collections.abc import Callable

from kvkeep.eviction.arc import Arc
from kvkeep.eviction.lru import Lru
from kvkeep.eviction.policy import Policy


def _adaptive(capacity: int) -> Policy:
    from kvkeep.eviction.adaptive import Adaptive  # It needs numpy, which reading the settings does not.

    return Adaptive(capacity)


POLICIES: dict[str, Callable[[int], Policy]] = {"lru": Lru, "arc": Arc, "adaptive": _adaptive}
DEFAULT_POLICY = "adaptive"
