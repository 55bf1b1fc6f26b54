"""One rank's layers as the store's groups under `kv_shards`. `core/shares.py` explains the cut."""

from collections.abc import Iterable, Sequence
from typing import Any

from kvkeep.core.shares import Cut, count_shares
from kvkeep.integrations.vllm.heads import HeadCounts, split_heads
from kvkeep.integrations.vllm.pages import LayerCache
from kvkeep.store.transfer.resources import Replica


class RankShares:
    """Sorts each group's layers by their number of shares, so that MLA beside a drafter's heads is stored once."""

    def __init__(
        self, config: Any, groups: Sequence[Sequence[tuple[str, Any]]], kv_shards: int, models: Iterable[Any]
    ) -> None:
        """`groups` has the names and specs of each kept group's layers, and `models` those in memory."""
        parallel, heads = config.parallel_config, HeadCounts(config, models)
        ranks = parallel.tensor_parallel_size
        self._stage, self._rank = divmod(parallel.rank % parallel.world_size, ranks)
        self._modules = config.compilation_config.static_forward_context
        self._layers: dict[Cut, list[tuple[str, Any]]] = {}
        for group, layers in enumerate(groups):
            for name, spec in layers:
                cut = Cut(group, count_shares(kv_shards, heads.of(name, spec)), ranks)
                self._layers.setdefault(cut, []).append((name, spec))
            if not layers:  # This pipeline stage must still have the groups that the others have.
                self._layers[Cut(group, count_shares(kv_shards, heads.usual), ranks)] = []
        self.cuts = tuple(sorted(self._layers))

    def parts(self) -> dict[str, Replica]:
        """For each of the store's groups: the part that its records name, and this rank's place in its replicas."""
        return {
            f"{index}/stage {self._stage} share {number} of {cut.shares}": Replica(
                self._rank % cut.replicas, cut.replicas
            )
            for index, cut in enumerate(self.cuts)
            for number in cut.numbers(self._rank)
        }

    def split(self, kv_caches: dict[str, Any]) -> list[list[LayerCache]]:
        """For each of the store's groups, its share of each layer."""
        groups = []
        for cut in self.cuts:
            shares: list[list[LayerCache]] = [[] for _ in range(cut.held)]
            for name, spec in self._layers[cut]:
                views = [cache := kv_caches[name]]
                if cut.shares > 1:
                    views = split_heads(name, spec, self._modules.get(name), cache, cut.held)
                for share, view in zip(shares, views, strict=True):
                    share.append(LayerCache(name, spec, view))
            groups += shares
        return groups
