"""The rig around a model's real cache layers: vLLM makes their specs, groups them and lays their tensors out."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from kvkeep.integrations.vllm.versions import layer_specs
from tests.vllm_front import dialect
from tests.vllm_front.rig import Rig, as_worker


class Layer(NamedTuple):
    cache: object
    """As the layer describes it to vLLM."""
    first: Callable[[int], int] = lambda start: 0
    """The first token that a step from `start` on reads."""
    is_ring: bool = False
    is_read_last: bool = False
    """It is read only once the whole prompt is in."""
    lookahead: int = 0
    """Its KV for a token depends on this many tokens after it."""


class PlannedRig(Rig):
    """`describe` gives the layers for a configuration. `split` turns a layer's tensor into what is registered."""

    def __init__(self, config, describe, runner="v2", *, split=lambda tensor: tensor, blocks=512, **options):
        self._describe, self._split = describe, split
        super().__init__(config, [], runner, blocks=blocks, **{"chunk_tokens": None, **options})

    def _start_worker(self, rank, stage, blocks):
        config = self.config
        config.cache_config.kv_cache_layout, config.cache_config.num_gpu_blocks_override = "BLHNC", blocks
        self._layers = self._describe(config)
        self._planned, for_worker = dialect.plan(config, {name: layer.cache for name, layer in self._layers.items()})
        self.caches = allocate_kv_cache(for_worker, torch.device("cpu"), KVCacheLayout.BLHNC)
        self._groups = [layer_specs(group) for group in for_worker.kv_cache_groups]
        self.workers.append(KVConnectorFactory.create_connector(copy.copy(config), KVConnectorRole.WORKER, for_worker))
        self.devices.append(SimpleNamespace(pages=[], launch=lambda work: work(), fence=lambda: _PASSED))
        with as_worker(self.workers[0]):
            registered = {name: self._split(tensor) for name, tensor in self.caches.items()}
            self.hooks.append(dialect.hooks(config, for_worker, registered))

    def _start_scheduler(self, *_):
        return super()._start_scheduler(self._planned, *resolve_kv_cache_block_sizes(self._planned, self.config))

    def forget(self):
        """The blocks are overwritten too, so that no stale byte can pass for a loaded one."""
        super().forget()
        for tensor in self.caches.values():
            tensor.view(torch.uint8).fill_(1)

    def _forward(self, name, values, tables, start, rank):
        text, _, request = self._texts[name]
        # A replay starts before the hit's end. It rebuilds the windows from there on, and leaves the other layers.
        replay = request.replay_start if self.scheduler.prefix_replay_tokens else 0
        for group, specs in enumerate(self._groups):
            table, is_rebuilt = np.array(tables[group]), group in self.scheduler.prefix_replay_group_ids
            for layer_name, spec in specs.items():
                layer, ratio = self._layers[layer_name], spec.tokens_per_state
                rows = self.caches[layer_name].view(torch.uint8).numpy()[:, 0]
                wanted = values + sum(text[ahead:][: len(values)] * np.array(ahead) for ahead in _ahead(layer))
                wanted = ((wanted ^ hash(layer_name) & 0xFFFF).view(np.uint8) & 0x3F).reshape(-1, 8)

                def place(states, table=table, size=rows.shape[1], is_ring=layer.is_ring):
                    return table[states // size * (not is_ring)], states % size

                def contents(states, wanted=wanted, ratio=ratio, width=rows.shape[2]):
                    return np.tile(wanted[(states + 1) * ratio - 1], width // 8 + 1)[:, :width]

                first = layer.first(max(start, request.num_prompt_tokens) if layer.is_read_last else start)
                past = np.arange(max(first, replay * is_rebuilt, 0) // ratio, start // ratio)
                if not (rows[place(past)] == contents(past)).all():
                    self.errors.append((name, start, layer_name))
                new = np.arange(start // ratio, len(values) // ratio)
                new = new[-rows.shape[1] :] if layer.is_ring else new[place(new)[0] > 0]
                rows[place(new)] = contents(new)


def _ahead(layer):
    return range(1, layer.lookahead + 1)


_PASSED = SimpleNamespace(wait=lambda _: True)
