"""The pages that a sequence must have, from its lengths and its status alone (guarantee 4).

    tokens      0    sinks        committed     window's edge     history     capacity
                |####|............|#############|#################|###########|
                     let go       kept until    attended to       being written
                                  committed

A recurrent group has one page, which the engine updates in place.
"""

from kvkeep.core.layout import Layout
from kvkeep.core.retention import Full, State

Claim = tuple[int, int, int]
"""(sinks, first, end): a group's pages below `end`, less those from `sinks` up to `first`."""


class RetentionRules:
    """Computes a layout's claims. It keeps the retentions as plain numbers, since that runs several times a token."""

    def __init__(self, layout: Layout) -> None:
        groups = layout.groups
        self.states = [index for index, group in enumerate(groups) if isinstance(group.retention, State)]
        self.paged = [(index, group.page_tokens) for index, group in enumerate(groups) if index not in self.states]
        """The other groups, with their tokens a page."""
        self.only_full = all(isinstance(group.retention, Full) for group in groups)
        self._groups = [
            (index in self.states, g.page_tokens, g.retention.lookback, -(-g.retention.sinks // g.page_tokens))
            for index, g in enumerate(groups)
        ]

    def claims(self, committed: int, history: int, capacity: int, committing: bool, active: bool) -> list[Claim]:
        """By group, the pages that a sequence with these lengths must hold."""
        if not 0 <= committed <= history <= capacity:
            raise ValueError(
                f"a sequence needs 0 <= committed <= history <= capacity, not {committed}, {history} and {capacity}"
            )
        claims = []
        for is_state, tokens, lookback, sinks in self._groups:
            if is_state or not active:
                claims.append((0, 0, int(active)))
                continue
            edge = history - lookback if history > lookback else 0
            first = committed if committing and committed < edge else edge
            claims.append((sinks, first // tokens, -(-capacity // tokens)))
        return claims


def runs_of(claim: Claim) -> list[range]:
    sinks, first, end = claim
    return [run for run in ([range(end)] if first <= sinks else [range(sinks), range(first, end)]) if run]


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
