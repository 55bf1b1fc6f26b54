"""What the manager can see of the shared RAM tier. It spares a hit the round trip to the ranks."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from kvkeep.core.keys import Key, Keys, page_key

if TYPE_CHECKING:
    from kvkeep.tiers.base import MemoryTier


class SharedIndex:
    """Its answers are forecasts, since other processes change the tier at any time. Reading it never waits.

    `parts` gives a group's parts on the ranks that use this `tier`. Unless it `sees_all`, there are others too.
    """

    def __init__(self, tier: "MemoryTier", parts: Callable[[int], Sequence[str]], *, sees_all: bool = True) -> None:
        self.tier, self.parts, self.sees_all = tier, parts, sees_all
        self._found: dict[int, tuple[Key, range]] = {}
        """By group: the last run that a lookup found, and the key of its last page."""

    def look_up(self, keys: Keys, group: int, run: range) -> list[range]:
        """The stretches of a run that every rank is known to have."""
        if held := self.held(keys, group, run) if self.sees_all else []:
            self._found[group] = page_key(keys, group, held[-1][-1]), held[-1]
        return held

    def expected(self, keys: Keys, group: int, run: range) -> list[range]:
        """As `held`, for a load, which trusts its lookup."""
        last, found = self._found.pop(group, (None, run))
        is_found = (
            last and found.start <= run.start and run.stop == found.stop and page_key(keys, group, run[-1]) == last
        )
        return [run] if is_found else self.held(keys, group, run)

    def held(self, keys: Keys, group: int, run: range) -> list[range]:
        """The stretches of a run that it has for all of its ranks."""
        parts = self.parts(group)
        runs = [run] if parts and run else []
        for part in parts:
            runs = [
                run[found.start : found.stop] for run in runs for found in self.tier.held(part, keys.pages(group, run))
            ]
        return runs
