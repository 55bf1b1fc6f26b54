"""One tier's policy and order together, with the callers' hints. The RAM tier, the disk tier and replays all use it."""

import marshal
import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from kvkeep.eviction.order import Order, Run
from kvkeep.eviction.policy import Policy, Use

R = TypeVar("R", bound=Hashable)

PRIORITY_CAPACITIES = 32
"""A priority above the default lapses after this much traffic with no use, so that it cannot fill a tier for good."""
EXPORT_SECONDS = 60
"""How often a tier keeps what its policy has learnt, which is as much as a crash can lose."""

_OPEN_REQUESTS = 4096


class Ranking(Order):
    """Tells the policy of each request, ranks the request's records by its forecast, and reviews now and then."""

    def __init__(self, policy: Policy, capacity: int) -> None:
        super().__init__()
        self.policy = policy
        self.clock = 0
        self.horizon = PRIORITY_CAPACITIES * capacity
        self._requests: OrderedDict[int, bytes] = OrderedDict()
        """By request: its parts, and its last run's row, serial and fields. As bytes, the collector skips them."""
        self._work = 0
        self._expiry = math.inf
        self._has_priorities = False
        self._exported = -math.inf

    def note(self, use: Use, records: Sequence[int], places: Sequence[int]) -> Sequence[Hashable]:
        """Rank the records that a request uses, resident or not yet. `places` are their blocks' positions, ascending.

        Returns the blocks that the policy has dropped. The tier should `sink` their records.
        """
        dropped: Sequence[Hashable] = ()
        known = self._requests.pop(use.request, None)
        parts, last = marshal.loads(known) if known else ((), ())
        if not parts:
            chain = use.chain or ()
            if not use.stores:  # The policy must not count on blocks that will never be here.
                chain = chain[: places[-1] + 1 if places else 0]
            forecast = self.policy.forecast(chain, use.size, self.clock)
            parts, dropped = tuple(map(tuple, forecast.parts)), forecast.dropped
            self.clock += forecast.ticks
        if use.chain is None and last:
            self._follow(records, places, *last)
        elif row := self._lift_all(use, parts, records, places):
            last = row, self._serial[row], *self._read(row)
        self._requests[use.request] = marshal.dumps((parts, last))
        if len(self._requests) > _OPEN_REQUESTS:
            self._requests.popitem(last=False)
        self._review_if_due(use, len(records))
        return dropped

    def adopt(self, records: Sequence[int], like: Run) -> None:
        """Rank records whose use the policy has not seen, as `like` at least. The last of them goes first."""
        self._lift(records, [0] * len(records), like)
        self._expect(like.level, like.until)

    def export_if_due(self, now: float) -> bytes | None:
        """What the policy has learnt, if there is news and it was last exported `EXPORT_SECONDS` ago."""
        if abs(now - self._exported) < EXPORT_SECONDS or (learnt := self.policy.export()) is None:
            return None
        self._exported = now
        return learnt

    def _follow(self, records: Sequence[int], places: Sequence[int], row: int, serial: int, *fields: Any) -> None:
        """Add new records right behind a request's last run, whatever has happened to that since."""
        if new := [record for old, members in self._by_run(records) if not old for record in members]:
            last = self._read(row) if self._serial[row] == serial and self._size[row] else Run(*fields)
            self._join(self._start(last._replace(height=min(-places[0], last.height - 1))), new)

    def _lift_all(self, use: Use, parts: Sequence[Any], records: Sequence[int], places: Sequence[int]) -> int:
        """Rank each part's records, cutting a part where the time to keep them ends. Returns the last run, or 0."""
        lapse = self.clock + self.horizon * (use.level > 0)
        kept = bisect_left(places, use.kept_blocks) if use.until else 0
        start, last, parent = 0, 0, -1
        for following, (_, kind, worth) in enumerate(parts, 1):
            end = bisect_left(places, parts[following][0]) if following < len(parts) else len(places)
            for stop in (kept, end) if start < kept < end else (end,):
                if stop > start:
                    like = Run(use.until if start < kept else 0, use.level, worth, self.clock, 0, lapse, kind, parent)
                    last = self._lift(records[start:stop], places[start:stop], like)
                    parent, start = self._link(records[stop - 1]), stop
        return last

    def _expect(self, level: int, until: float) -> None:
        """Note hints that a review will have to end."""
        self._has_priorities |= level > 0
        if until:
            self._expiry = min(self._expiry, until)

    def _review_if_due(self, use: Use, count: int) -> None:
        """Review once the records noted since the last time have paid for it, and when a time to keep has run out."""
        self._work += count + 1
        self._expect(use.level, use.until)
        runs = len(self._rows)
        cost = 2 * runs + 64 if self.policy.learns or self._has_priorities else 16 * self.count + 4096
        if not self.unreviewed and (self._work >= cost or (self._expiry <= use.now and 16 * self._work >= runs)):
            self.start_review(self.policy, self.clock)
            self._expiry, self._work = math.inf, 0
        if self.unreviewed:
            self._expiry = min(self._expiry, self.review(use.now))


def unshared(records: Sequence[R], places: Sequence[int], followers: Callable[[R], Iterable[R]]) -> list[R]:
    """The records of one sequence past the last point at which another branches off or goes on, the tail first."""
    own, shared = set(records), -1
    for record, place in zip(records, places, strict=True):
        if not all(map(own.__contains__, followers(record))):
            shared = place
    return [record for record, place in zip(records, places, strict=True) if place > shared][::-1]


def with_followers(records: Iterable[R], followers: Callable[[R], Iterable[R]]) -> list[R]:
    """These records and all that follow them in any prompt, each after its own followers."""
    ordered: dict[R, None] = {}
    for record in records:
        family = [record]
        for member in family:
            family += [follower for follower in followers(member) if follower not in ordered]
        ordered.update(dict.fromkeys(reversed(family)))
    return list(ordered)
