"""Take out of the RAM tier what an operator has erased, and what has reached `max_age`."""

import math
import time
from collections import defaultdict, deque

from kvkeep.core.keys import Keys
from kvkeep.core.stamps import Selection, Stamp
from kvkeep.store.planning.ram_index import RamIndex

_SWEEP_SECONDS = 0.25
"""The least time between two searches for old chunks."""


class Eraser:
    """Any thread may add to `inbox`. The manager calls `catch_up` before it looks anything up or saves it."""

    def __init__(self, ram: RamIndex, max_age: float | None) -> None:
        self.inbox: deque[Selection] = deque()
        self._ram, self._max_age = ram, max_age or math.inf
        self._next_sweep = time.time() + self._max_age
        self._by_tenant: defaultdict[str, list[Selection]] = defaultdict(list)

    def catch_up(self) -> None:
        ram = self._ram
        while self.inbox:
            ram.remove(ram.selected(selection := self.inbox.popleft()))
            for tenant in selection.tenants or ():
                self._by_tenant[tenant].append(selection)
        if (now := time.time()) >= self._next_sweep:
            ram.remove(ram.selected(Selection(before=now - self._max_age)))
            self._next_sweep = max(min(ram.oldest(), now) + self._max_age, now + _SWEEP_SECONDS)

    def forbids(self, keys: Keys, stamp: Stamp) -> bool:
        """Whether a request began before its tenant was erased. It must not put back what has gone."""
        erasures = self._by_tenant.get(stamp.tenant, ())
        return any(selection.matches(stamp, keys.visit.started) for selection in erasures)
