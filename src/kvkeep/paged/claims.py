"""The pages that a sequence must have, from its lengths and its status alone (guarantee 4).

    tokens      0    sinks        committed     window's edge     history     capacity
                |####|............|#############|#################|###########|
                     let go       kept until    attended to       being written
                                  committed

A recurrent group has one page, which the engine updates in place.
"""

from typing import NamedTuple

from kvkeep.core.layout import Group, Layout
from kvkeep.core.retention import State


class Claim(NamedTuple):
    """A group's pages below `end`, less those from `sinks` up to `first`."""

    sinks: int
    first: int
    end: int

    def runs(self) -> list[range]:
        runs = [range(self.end)] if self.first <= self.sinks else [range(self.sinks), range(self.first, self.end)]
        return [run for run in runs if run]


NOTHING = Claim(0, 0, 0)
_LIVE_STATE = Claim(0, 0, 1)


def claim(group: Group, committed: int, history: int, capacity: int, committing: bool, active: bool) -> Claim:
    if not 0 <= committed <= history <= capacity:
        raise ValueError(
            f"a sequence needs 0 <= committed <= history <= capacity, not {committed}, {history} and {capacity}"
        )
    if not active:
        return NOTHING
    retention, tokens = group.retention, group.page_tokens
    if isinstance(retention, State):
        return _LIVE_STATE
    edge = max(history - retention.lookback, 0)
    first = (min(edge, committed) if committing else edge) // tokens
    return Claim(-(-retention.sinks // tokens), first, -(-capacity // tokens))


def peak_pages(layout: Layout, length: int, step: int) -> list[int]:
    """By group, the most pages in use on the way to `length` tokens, in committed steps of up to `step`."""
    peaks = []
    for group in layout.groups:
        retention, tokens = group.retention, group.page_tokens
        if isinstance(retention, State):
            peaks.append(2)  # The live state, and a snapshot that it is copied from or to.
        else:
            window = -(-retention.sinks // tokens) + -(-(retention.lookback + step - 1) // tokens) + 1
            peaks.append(min(window, -(-length // tokens)))
    return peaks


def attended_tokens(layout: Layout, start: int, stop: int) -> int:
    """The most tokens that a layer attends to while it computes `start` to `stop`, reused ones included."""
    if not 0 <= start <= stop:
        raise ValueError(f"a length cannot be negative: tokens {start} to {stop}")
    reaches = [g.retention.sinks + g.retention.lookback for g in layout.groups if not isinstance(g.retention, State)]
    return min(start, max(reaches, default=0)) + stop - start
