"""Cut an engine's KV heads into the same shares at every tensor-parallel size, as `kv_shards` asks.

    KV heads       0   1   2   3   4   5   6   7
    shares of 4  [   0   |   1   |   2   |   3   ]
    2 ranks      [       0       |       1       ]

A rank gives the store each of its shares as a group of its own, whose segments are views of the engine's pages. So
the copy that moves the bytes also cuts them, and each record holds one share.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kvkeep.core.layout import Layout
from kvkeep.errors import SettingsError


class Cut(NamedTuple):
    """Those layers of one of the engine's groups whose heads make this many shares, across this many ranks."""

    group: int
    shares: int
    ranks: int

    @property
    def held(self) -> int:
        """The shares that each rank holds."""
        return max(self.shares // self.ranks, 1)

    @property
    def replicas(self) -> int:
        """The consecutive ranks that hold each share."""
        return max(self.ranks // self.shares, 1)

    def numbers(self, rank: int) -> range:
        """The shares that this rank holds."""
        first = rank // self.replicas * self.held
        return range(first, first + self.held)


@dataclass(frozen=True)
class CutLayout(Layout):
    """One rank's groups: one for each share that it holds. Its keys are the same for any number of ranks."""

    cuts: tuple[Cut, ...]

    @cached_property
    def identity(self) -> bytes:
        return Layout(tuple(dict(zip(each_share(self.cuts), self.groups, strict=True)).values())).identity


def each_share(cuts: Sequence[Cut]) -> Iterator[Cut]:
    """For each of a rank's groups in the store, the cut that it is a share of."""
    return (cut for cut in cuts for _ in range(cut.held))


def check_ranks(kv_shards: int, ranks: int) -> None:
    if kv_shards % ranks:
        raise SettingsError(
            f"kv_shards: {kv_shards} is not a multiple of the tensor-parallel size, which is {ranks}. Example: {ranks}"
        )


def count_shares(kv_shards: int, heads: int) -> int:
    """The shares of a layer with this many KV heads in all. A head is never split, so few heads make fewer shares."""
    if heads % kv_shards and kv_shards % heads:
        raise SettingsError(
            f"kv_shards: {heads} KV heads cannot be cut into {kv_shards} equal shares. Example: {heads}"
        )
    return min(heads, kv_shards)
