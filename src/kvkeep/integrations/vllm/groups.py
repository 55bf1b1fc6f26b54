"""The groups of vLLM's cache that kvkeep keeps. The store numbers them without the others."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from kvkeep.core.layout import Group, Layout
from kvkeep.core.shares import Cut, CutLayout, each_share
from kvkeep.errors import UnsupportedError
from kvkeep.integrations.vllm import kinds, versions

T = TypeVar("T")


class Groups:
    """Translates between vLLM's groups and the store's. With `kv_shards`, the store has one for each share.

    `cuts` then has each rank's list of them.
    """

    def __init__(self, cache_config: Any, cuts: Iterable[tuple[Cut, ...]] = ()) -> None:
        self.numbers: list[int] = []
        """vLLM's number for each kept group."""
        self.unsized: list[Group] = []
        """Their retentions and block sizes. Only the tensors tell their bytes."""
        self.layers: list[list[tuple[str, Any]]] = []
        """Their layers' names and specs, as of now: vLLM later adds layers that only share another's blocks."""
        for number, group in enumerate(cache_config.kv_cache_groups):
            if (retention := kinds.retention(group)) is not None:
                self.numbers.append(number)
                self.unsized.append(Group(retention, versions.block_size(group), (1,)))
                self.layers.append(list(versions.layer_specs(group).items()))
        if not self.numbers:
            raise UnsupportedError("kvkeep has nothing to keep: no cache of this model outlasts its request")
        self._cuts: tuple[Cut, ...]
        self._cuts, *others = set(cuts) or [()]
        if others:
            raise UnsupportedError("kv_shards: the pipeline stages of this model differ in their numbers of KV heads")
        self._origins = [cut.group for cut in each_share(self._cuts)] or range(len(self.numbers))
        self.sources = [self.numbers[kept] for kept in self._origins]
        """vLLM's number for each of the store's groups."""

    def layout(self, page_bytes: Iterable[int]) -> Layout:
        sized = zip(self._origins, page_bytes, strict=True)
        groups = tuple(replace(self.unsized[kept], segments=(size,)) for kept, size in sized)
        return CutLayout(groups, self._cuts) if self._cuts else Layout(groups)

    def kept(self, by_group: Sequence[T]) -> Sequence[T]:
        """Of something that vLLM has for each of its groups, such as a block table, that of each of the store's."""
        return [by_group[number] for number in self.sources]

    def renumber(self, states: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
        """vLLM's offers of group, block and length, with the store's numbers for the groups."""
        return [(self.sources.index(group), block, length) for group, block, length in states]

    def check_managers(self, kv_cache: Any) -> None:
        """Refuse a group for which vLLM would give a hit more blocks than a load fills."""
        for number, group in zip(self.numbers, self.unsized, strict=True):
            manager = kv_cache.coordinator.single_type_managers[number]
            for pages in (1, 2, 3, 100, 1001, 100_003):
                length = pages * group.page_tokens
                first = min((run.start for run in group.needed(length)), default=pages)
                if manager.get_num_skipped_tokens(length) // group.page_tokens < first:
                    raise UnsupportedError(
                        f"kvkeep does not support this vLLM's {type(manager).__name__}: "
                        f"at {length} tokens it retains more than {group.retention} does"
                    )
