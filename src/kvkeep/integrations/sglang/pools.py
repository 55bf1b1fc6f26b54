"""SGLang's KV pools as groups of pages. A pool of a kind that is not listed here is refused by name."""

from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hybrid_cache.linker_pool_assembler import _mamba_device_pool_entry
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from kvkeep.core.layout import Group, Layout
from kvkeep.core.retention import Full, Retention, State, Window
from kvkeep.devices.banks import segment_bytes
from kvkeep.errors import UnsupportedError
from kvkeep.integrations.checked_device import CheckedDevice


class _Pool(NamedTuple):
    """One of them: a tensor for each segment, whose first dimension counts pages."""

    retention: Retention
    tensors: list[torch.Tensor]


class Pools:
    """`names` has SGLang's name for each group of the layout. The first has full attention."""

    def __init__(self, tree: Any, params: Any, copier: str) -> None:
        self._page_tokens: int = params.page_size
        pools = self._find(tree, params.token_to_kv_pool_allocator)
        self.names = list(pools)
        groups = (Group(kept, self._page_tokens, tuple(map(segment_bytes, held))) for kept, held in pools.values())
        self.layout = Layout(tuple(groups))
        self.device = CheckedDevice(self.layout, dict(enumerate(held for _, held in pools.values())), copier=copier)
        self.shapes = [[(tensor.dtype, tensor.shape[1:]) for tensor in held] for _, held in pools.values()]
        """How the bytes lie in each group's page."""
        kv = params.token_to_kv_pool_allocator.get_kvcache()
        self.are_replicated = type(kv) is MLATokenToKVPool
        """Whether all tensor-parallel ranks hold the same bytes."""

    def page_numbers(self, name: PoolName, slots: torch.Tensor) -> torch.Tensor:
        """Start bringing the numbers of these slots' pages to the host. They are there at the stream's next fence."""
        step = 1 if name == PoolName.MAMBA else self._page_tokens
        return (slots[::step] // step).to("cpu", non_blocking=True)

    def _find(self, tree: Any, allocator: Any) -> dict[PoolName, _Pool]:
        kv = allocator.get_kvcache()
        full = kv.full_kv_pool if type(kv) in (SWAKVPool, HybridLinearKVPool) else kv
        pools = {PoolName.KV: _Pool(Full(), self._pages(full))}
        if type(kv) is SWAKVPool and len(windows := tree.window_slots()) == 1:
            # SGLang keeps and loads whole pages of a window.
            pages = -(-tree.components[windows[0]].sliding_window_size // self._page_tokens)
            pools[PoolName.SWA] = _Pool(Window(pages * self._page_tokens + 1), self._pages(kv.swa_kv_pool))
        if any(component.name == "MAMBA" for component in tree.components):
            try:
                states = _mamba_device_pool_entry(allocator.state, kv.start_layer).kv_buffer
            except ValueError as error:
                raise UnsupportedError(f"SGLang does not hand over this model's recurrent states: {error}") from None
            pools[PoolName.MAMBA] = _Pool(State(), states)
        if len(pools) != len(tree.components) or (type(kv) is not type(full) and len(pools) == 1):
            parts = ", ".join(component.name for component in tree.components)
            raise UnsupportedError(f"kvkeep does not support SGLang's {type(kv).__name__} with a tree of {parts}")
        return pools

    def _pages(self, pool: Any) -> list[torch.Tensor]:
        if type(pool) is MHATokenToKVPool and pool.k_scale_buffer is None and pool.layer_num:
            buffers = [buffer for pair in zip(pool.k_buffer, pool.v_buffer, strict=True) for buffer in pair]
            has_pages = pool.kv_cache_layout in ("hnd", "vectorized_5d")
            is_known = has_pages or pool.kv_cache_layout == "nhd"
        elif type(pool) is MLATokenToKVPool and pool.kv_scale_buffer is None and pool.layer_num:
            buffers, has_pages, is_known = pool.kv_buffer, False, True
        else:
            is_known = False
        if not is_known:
            raise UnsupportedError(
                f"kvkeep does not support this {type(pool).__name__} of SGLang's, with {pool.layer_num} layers of "
                f"{pool.dtype}. It needs full attention or MLA in some layer, and KV with no scales"
            )
        size = self._page_tokens
        paged = (
            buffers if has_pages else [rows[: len(rows) // size * size].unflatten(0, (-1, size)) for rows in buffers]
        )
        return [tensor.view(pool.dtype) for tensor in paged]  # 8-bit floats are held as bytes.
