"""The shape of an engine's KV: its layer groups, their pages, and the grid of chunks."""

import json
import math
from dataclasses import dataclass
from functools import cached_property

from kvkeep.core.retention import Full, Local, Retention, State, Window, needed_pages
from kvkeep.errors import SettingsError

_CHUNK_BYTES, _LEAST_CHUNK_BYTES = 8 << 20, 2 << 20
"""For the largest group and for the smallest. A record's bookkeeping takes as long as a fast disk needs for 2 MiB."""
_MIN_CHUNK_TOKENS, _MAX_CHUNK_TOKENS = 64, 4096


@dataclass(frozen=True)
class Group:
    """Layers with the same retention and page size.

    `segments` holds the bytes that each tensor contributes to one page, in layer order.
    """

    retention: Retention
    page_tokens: int
    segments: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "segments", tuple(self.segments))
        if not isinstance(self.retention, Retention):
            raise TypeError(f"retention must be Full(), Window(size) or State(), not {self.retention!r}")
        if self.page_tokens < 1 or not self.segments or min(self.segments) < 1:
            raise ValueError(f"a group needs at least one token a page and one segment with bytes, not {self}")

    @cached_property
    def page_bytes(self) -> int:
        return sum(self.segments)

    def needed(self, length: int) -> list[range]:
        """The pages that this group needs to continue at `length` tokens."""
        return needed_pages(self.retention, self.page_tokens, length)

    def cell_pages(self, chunk_tokens: int) -> int:
        """Pages in one cell of the chunk grid. Snapshots are sparse and large, so each is a chunk of its own."""
        return 1 if isinstance(self.retention, State) else chunk_tokens // self.page_tokens


@dataclass(frozen=True)
class Layout:
    """All the layer groups of one model."""

    groups: tuple[Group, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(self.groups))
        if not self.groups:
            raise ValueError("a layout needs at least one group")

    @cached_property
    def key_tokens(self) -> int:
        """Tokens between keys, so that every page of every group ends on one."""
        return math.gcd(*(group.page_tokens for group in self.groups))

    @cached_property
    def hit_tokens(self) -> int:
        """Hits are multiples of this, so that they end on a page of every group."""
        return math.lcm(*(group.page_tokens for group in self.groups))

    @cached_property
    def identity(self) -> bytes:
        """The layout as it enters keys. Stored records depend on these exact bytes."""
        return json.dumps(
            [[_spell(group.retention), group.page_tokens, group.segments] for group in self.groups],
            separators=(",", ":"),
        ).encode()

    def chunk_tokens(self, setting: int | None) -> int:
        """Tokens in a full chunk: the `chunk_tokens` setting, or else the fewest that make a record worth its cost."""
        paged = [group for group in self.groups if not isinstance(group.retention, State)]
        tokens = math.lcm(*(group.page_tokens for group in paged))
        if setting is not None:
            check_chunk_tokens(setting, tokens)
            return setting
        while tokens < _MIN_CHUNK_TOKENS or (tokens * 2 <= _MAX_CHUNK_TOKENS and _are_small(paged, tokens)):
            tokens *= 2
        return tokens


def check_chunk_tokens(chunk_tokens: int, page_tokens: int) -> None:
    """A cell of the grid is a whole number of pages."""
    if chunk_tokens % page_tokens:
        raise SettingsError(
            f"chunk_tokens: {chunk_tokens} is not a multiple of the page, which is {page_tokens} tokens. "
            f"Example: {-(-chunk_tokens // page_tokens) * page_tokens}"
        )


def _are_small(groups: list[Group], chunk_tokens: int) -> bool:
    sizes = [group.cell_pages(chunk_tokens) * group.page_bytes for group in groups]
    return bool(sizes) and (max(sizes) < _CHUNK_BYTES or min(sizes) < _LEAST_CHUNK_BYTES)


def _spell(retention: Retention) -> str:
    if isinstance(retention, Window):
        return f"window:{retention.size}:{retention.sinks}"
    if isinstance(retention, Local):
        return f"local:{retention.size}"
    return "full" if isinstance(retention, Full) else "state"
