"""Eviction policies, by the names that the `policy` setting takes."""

from collections.abc import Callable

from kvkeep.eviction.lru import Lru
from kvkeep.eviction.policy import Policy

POLICIES: dict[str, Callable[[], Policy]] = {"lru": Lru}
DEFAULT_POLICY = "lru"
