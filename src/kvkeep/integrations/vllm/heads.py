"""How many KV heads a layer of vLLM has on all ranks together, and where a rank's heads lie in its blocks."""

from collections.abc import Iterable
from typing import Any

import torch

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.vllm import versions

_BY_HEAD = {
    *("CPU_ATTN", "FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLASHINFER_TS", "FLEX_ATTENTION", "XPU_ATTN"),
    *("TRITON_ATTN", "TRITON_ATTN_DIFFKV", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER", "ROCM_AITER_UNIFIED_ATTN"),
}
"""The backends that keep each head's bytes where the cache's shape, [block, head, token, content], says."""
_BY_SIDE = {"ROCM_ATTN"}
"""Those whose blocks are [keys or values, head, ...], whatever their shape says after that."""
_PLAIN_MODES = {"NONE", "FP8_PER_TENSOR", "INT8_PER_TOKEN_HEAD", "FP8_PER_TOKEN_HEAD"}
"""The quantizations with no scales in a block, or with each beside its own head's numbers."""


class HeadCounts:
    """A spec has only the rank's heads. One head there may be the rank's own, or a replica of its neighbour's."""

    def __init__(self, config: Any, models: Iterable[torch.nn.Module]) -> None:
        """`models` are those in memory, as far as they are at hand."""
        self._ranks = config.parallel_config.tensor_parallel_size
        self._layers = config.compilation_config.static_forward_context
        self._parents = {child: module for model in models for module in model.modules() for child in module.children()}
        self.usual = _declared(config.model_config)
        """What the model's configuration says."""
        self._declared = {self.usual, *map(_declared, versions.draft_models(config))}

    def of(self, name: str, spec: Any) -> int:
        if not hasattr(spec, "num_kv_heads"):
            raise _refusal(name, f"it is a recurrent state ({type(spec).__name__}), which has no KV heads")
        if self._ranks == 1:
            return int(spec.num_kv_heads)
        if spec.max_tp_shards == 1 and spec.num_kv_heads == 1:  # MLA's latent.
            return 1
        counts = self._built_with(name) or self._declared
        fitting = [count for count in counts if max(count // self._ranks, 1) == spec.num_kv_heads]
        if len(fitting) != 1 or (fitting[0] % self._ranks and self._ranks % fitting[0]):
            named = " or ".join(map(str, sorted(counts)))
            raise _refusal(name, f"it is not known which of {named} KV heads are this rank's {spec.num_kv_heads}")
        return fitting[0]

    def _built_with(self, name: str) -> set[int]:
        """The count in the module around a layer, or in its projection. Layers may differ from the configuration."""
        parent = self._parents.get(self._layers.get(name))
        modules = [] if parent is None else [parent, *parent.children()]
        return {count for module in modules if type(count := getattr(module, "total_num_kv_heads", None)) is int}


def split_heads(name: str, spec: Any, layer: Any, cache: Any, shares: int) -> list[torch.Tensor]:
    """Views of a layer's cache, one for each of this many equal shares of the rank's heads."""
    backend = layer.get_attn_backend() if layer is not None else None
    kind, heads = backend and backend.get_name(), spec.num_kv_heads
    if backend and (kind not in _BY_HEAD | _BY_SIDE or not backend.get_impl_cls().__module__.startswith("vllm.")):
        raise _refusal(name, f"it is not known where {backend.__name__} ({kind}) keeps each head")
    if spec.kv_quant_mode.name not in _PLAIN_MODES:
        raise _refusal(name, f"it is not known where the format {spec.kv_quant_mode.name} keeps each head")
    if not isinstance(cache, torch.Tensor) or cache.ndim != 4:
        raise _refusal(name, "its cache is not one tensor of blocks, heads, tokens and contents")
    if kind in _BY_SIDE and cache.shape[1] == 2 and cache[0, 0].is_contiguous():
        cache, dim = cache.view(len(cache), 2, heads, -1), 2
    elif kind not in _BY_SIDE and spec.num_head_slots is None and cache.shape[1] == heads:
        dim = 1
    else:
        raise _refusal(name, f"its backend packs {heads} heads into blocks of shape {tuple(cache.shape[1:])}")
    # The stride of a single head is arbitrary, and would put its dimension in another place on other ranks.
    return [view.squeeze(dim) for view in cache.chunk(shares, dim)]


def _declared(model: Any) -> int:
    return 1 if model.use_mla else int(model.get_total_num_kv_heads())


def _refusal(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"kv_shards: the cache of {name} cannot be cut: {reason}. Leave kv_shards off")
