"""One tier's policy and order together, with the callers' hints. The RAM tier, the disk tier and replays all use it."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from kvkeep.eviction.order import Order, R, Run
from kvkeep.eviction.policy import Part, Policy
from kvkeep.eviction.use import Use

PRIORITY_CAPACITIES = 32
"""A priority above the default lapses after this much traffic with no use, so that it cannot fill a tier for good."""

_OPEN_REQUESTS = 4096


class Ranking(Order[R]):
    def __init__(self, policy: Policy, capacity: int) -> None:
        super().__init__()
        self.policy = policy
        self.clock = 0
        self.horizon = PRIORITY_CAPACITIES * capacity
        self._requests: OrderedDict[int, tuple[Sequence[Part], Run[R] | None]] = OrderedDict()
        self._work = 0
        self._expiry = math.inf
        self._has_priorities = False

    def note(self, use: Use, records: Sequence[R], places: Sequence[int]) -> Sequence[Hashable]:
        """Rank the records that a request uses, resident or not yet. `places` are their blocks' positions, ascending.

        Returns the blocks that the policy has dropped. The tier should `sink` their records.
        """
        dropped: Sequence[Hashable] = ()
        parts, last = self._requests.pop(use.request, ((), None))
        if not parts:
            chain = use.chain or ()
            if not use.stores:  # The policy must not count on blocks that will never be here.
                chain = chain[: places[-1] + 1 if places else 0]
            ticks, parts, dropped = self.policy.forecast(chain, use.size, self.clock)
            self.clock += ticks
        if use.chain is None and last is not None:
            self.follow(records, places[0] if places else 0, last)
        else:
            last = self._lift_all(use, parts, records, places) or last
        self._requests[use.request] = parts, last
        if len(self._requests) > _OPEN_REQUESTS:
            self._requests.popitem(last=False)
        self._keep_up(use, len(records))
        return dropped

    def _lift_all(self, use: Use, parts: Sequence[Part], records: Sequence[R], places: Sequence[int]) -> Run[R] | None:
        like: Run[R] = Run(use.until, use.level, self.clock + self.horizon * (use.level > 0), 0.0, self.clock, 0)
        kept = bisect_left(places, use.kept_blocks) if use.until else 0
        start, last = 0, None
        for following, part in enumerate(parts, 1):
            end = bisect_left(places, parts[following].start) if following < len(parts) else len(places)
            for stop in (kept, end) if start < kept < end else (end,):
                if stop > start:
                    like.until = use.until if start < kept else 0
                    last = self.lift(records[start:stop], places[start:stop], part, like)
                    like.parent, start = records[stop - 1], stop
        return last

    def _keep_up(self, use: Use, count: int) -> None:
        """Review once the records noted since the last time have paid for it, and when a time to keep has run out."""
        self._work += count + 1
        self._has_priorities |= use.level > 0
        if use.until:
            self._expiry = min(self._expiry, use.until)
        has_expired = self._expiry <= use.now
        if self.policy.learns or self._has_priorities:
            is_due = self._work >= 2 * self.heap_size + 64
        else:
            is_due = self._work >= 16 * len(self.runs) + 4096
        if is_due or (has_expired and 16 * self._work >= self.heap_size):
            self._expiry = self.review(self.policy, self.clock, use.now)
            self._work = 0
