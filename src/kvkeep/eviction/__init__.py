"""Eviction policies, by the names that the `policy` setting takes. Reading the settings must not import numpy."""

from collections.abc import Callable

from kvkeep.eviction.policy import Policy


def _arc(capacity: int) -> Policy:
    from kvkeep.eviction.arc import Arc

    return Arc(capacity)


def _adaptive(capacity: int) -> Policy:
    from kvkeep.eviction.adaptive import Adaptive

    return Adaptive(capacity)


POLICIES: dict[str, Callable[[int], Policy]] = {"lru": Policy, "arc": _arc, "adaptive": _adaptive}
DEFAULT_POLICY = "adaptive"
