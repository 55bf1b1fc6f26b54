"""The hit rule: a length is reusable only if every group has all that it needs there."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from kvkeep.core.layout import Layout
from kvkeep.core.retention import Full, first_recent

Present = npt.NDArray[np.bool_]
"""One flag for each page of a group, from the start of the sequence."""


def absent(layout: Layout, tokens: int) -> list[Present]:
    """Cleared flags for every group's whole pages in the first `tokens` tokens."""
    return [np.zeros(tokens // group.page_tokens, np.bool_) for group in layout.groups]


def holes(present: Present) -> list[range]:
    """The runs of pages that are missing."""
    edges = np.flatnonzero(np.diff(present, prepend=True, append=True)).tolist()
    return list(map(range, edges[::2], edges[1::2]))


def first_hole(present: Present) -> int:
    """How many pages there are from the start on."""
    at = present.tobytes().find(0)
    return len(present) if at < 0 else at


def hit_limit(layout: Layout, tokens: int) -> int:
    """The longest possible hit. One token is left to compute, because its logits are not stored."""
    return max(tokens - 1, 0) // layout.hit_tokens * layout.hit_tokens


def longest_hit(layout: Layout, present: Sequence[Present], limit: int) -> int:
    """The greatest reusable length up to `limit`, or 0.

    Windows and states make this non-monotonic: 64 may be reusable where 48 is not. So the groups' valid lengths are
    intersected; the minimum of each group's best would be wrong.
    """
    others = []
    for group, pages in zip(layout.groups, present, strict=True):
        if isinstance(group.retention, Full):
            limit = min(limit, first_hole(pages) * group.page_tokens)
        else:
            others.append((group, pages))
    if not others:
        return limit - limit % layout.hit_tokens
    lengths = np.arange(layout.hit_tokens, limit + 1, layout.hit_tokens)
    for group, pages in others:
        holes_before = np.concatenate(([0], np.cumsum(~pages)))
        end = lengths // group.page_tokens
        sinks = np.minimum(-(-group.retention.sinks // group.page_tokens), end)
        recent = np.maximum(first_recent(group.retention, lengths), 0) // group.page_tokens
        lengths = lengths[(holes_before[sinks] == 0) & (holes_before[end] == holes_before[recent])]
    return int(lengths[-1]) if lengths.size else 0
