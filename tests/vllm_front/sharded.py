"""The rig around layers with KV heads, which its ranks divide or replicate as vLLM's do.

vLLM groups the layers and lays their tensors out. A head's KV depends on its number in the whole model, so a share
that reaches the wrong rank, or the wrong place in a block, shows at once.
"""

import copy
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from tests.vllm_front import dialect
from tests.vllm_front.rig import BLOCK, Rig, as_worker


class Heads(NamedTuple):
    """A layer with `total` KV heads of `size` numbers each."""

    total: int
    window: int | None = None
    is_latent: bool = False
    backend: str = "FLASH_ATTN"
    """A plugin's is `module:NAME`."""
    size: int = 4
    dtype: torch.dtype = torch.float32
    fields: tuple = ()
    """Further fields of its spec, as pairs."""

    def held_by(self, rank, ranks):
        first = rank * self.total // ranks
        return np.arange(first, first + max(self.total // ranks, 1))

    def cache(self, ranks):
        heads = len(self.held_by(0, ranks))
        fields = {"block_size": BLOCK, "num_kv_heads": heads, "head_size": self.size, "dtype": self.dtype}
        fields |= dict(self.fields)
        if self.backend == "ROCM_ATTN":
            fields |= {"num_head_slots": 2, "state_content_bytes": heads * self.size * self.dtype.itemsize}
        if self.is_latent:
            return dialect.layer("FullAttention", "MLAAttentionSpec", max_tp_shards=1, **fields)
        if self.window:
            return dialect.layer("SlidingWindow", params={"sliding_window": self.window}, **fields)
        return dialect.layer("FullAttention", **fields)

    def by_head(self, cache):
        """The cache as this layer's backend sees it: [block, head, token, ...]."""
        if self.backend == "ROCM_ATTN":
            cache = cache.view(len(cache), 2, -1, self.size, BLOCK).permute(0, 2, 4, 1, 3)
            return cache.view(torch.int32).numpy()
        return cache.view(torch.int32).numpy()[..., None]


class WorkerBase:
    """Stands for vLLM's worker, in which a connector finds the model."""

    def __init__(self, config, layers):
        model = torch.nn.ModuleList()
        for name, layer in layers.items():
            model.append(parent := torch.nn.Module())
            parent.qkv_proj, parent.attn = torch.nn.Module(), torch.nn.Module()
            parent.qkv_proj.total_num_kv_heads = layer.total
            parent.attn.get_attn_backend = lambda layer=layer: _backend(layer.backend)
            config.compilation_config.static_forward_context[name] = parent.attn
        self.model_runner = SimpleNamespace(get_model=lambda: model)

    def connector(self, config, cache_config):
        return KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)


def _backend(name):
    module, _, name = name.rpartition(":")
    kernels = type("Impl", (), {"__module__": module or "vllm.backend"})
    return type("Backend", (), {"get_name": lambda: name, "get_impl_cls": lambda: kernels})


class ShardedRig(Rig):
    """`layers` is a list of `Heads`. `split` turns a layer's tensor into what is registered."""

    def __init__(self, config, layers, layout="LBHNC", *, split=lambda tensor: tensor, blocks=128, **options):
        self._layers = {f"{number}.attn": layer for number, layer in enumerate(layers)}
        self._layout, self._split, self.caches = layout, split, []
        super().__init__(config, [], "v2", blocks=blocks, **options)

    def _start_worker(self, rank, stage, blocks):
        cache_config, ranks = self.config.cache_config, self.config.parallel_config.tensor_parallel_size
        cache_config.kv_cache_layout, cache_config.num_gpu_blocks_override = self._layout, blocks
        config = copy.copy(self.config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        self._planned, ours = dialect.plan(config, {name: layer.cache(ranks) for name, layer in self._layers.items()})
        self._names = [group.layer_names for group in ours.kv_cache_groups]
        self.caches.append(allocate_kv_cache(ours, torch.device("cpu"), KVCacheLayout[self._layout]))
        self.workers.append(WorkerBase(config, self._layers).connector(config, ours))
        passed = SimpleNamespace(wait=lambda _: True)
        self.devices.append(SimpleNamespace(pages=[], launch=lambda work: work(), fence=lambda: passed))
        with as_worker(self.workers[rank]):
            registered = {name: self._split(tensor) for name, tensor in self.caches[rank].items()}
            self.hooks.append(dialect.hooks(config, ours, registered))

    def _start_scheduler(self, *_):
        return super()._start_scheduler(self._planned, *resolve_kv_cache_block_sizes(self._planned, self.config))

    def forget(self):
        """The blocks are overwritten too, so that no stale byte can pass for a loaded one."""
        super().forget()
        for caches in self.caches:
            for tensor in caches.values():
                tensor.fill_(1)

    def _forward(self, name, values, tables, start, rank):
        for table, names in zip(map(np.array, tables), self._names, strict=True):
            for layer_name in names:
                layer = self._layers[layer_name]
                cache = layer.by_head(self.caches[rank][layer_name])
                heads = layer.held_by(rank, len(self.workers))[:, None, None] << 12
                places = np.arange(cache[0, 0, 0].size).reshape(cache.shape[3:]) << 20
                wanted = (values[:, None, None, None] ^ heads ^ places ^ int(layer_name.split(".")[0])) & 0x3FFFFFFF
                size = cache.shape[2]
                past = np.arange(max(start - layer.window + 1, 0) if layer.window else 0, start)
                if not (cache[table[past // size], :, past % size] == wanted[past]).all():
                    self.errors.append((name, start, layer_name, rank))
                new = np.arange(start, len(values))
                cache[table[new // size], :, new % size] = wanted[new]
