"""Append-only storage for the keys and values of one layer group.

`DynamicCache` concatenates, so each step copies all of its KV into fresh memory. A buffer has spare room instead.
A token's bytes do not change once written, so a save can read them while the model goes on.

    column     start      floor                    length          stop
               |..........|########################|...............|
                          valid in every row        spare room
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch

from kvkeep.core.extents import aligned
from kvkeep.host.memory import Bytes
from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS, AttentionLayer, TensorSpec, first_attended

_SLAB_BYTES = 64 << 20
"""Layers share allocations of about this size: one copy moves all of a slab, and growing holds only one twice."""
_ACCELERATOR_SLABS = 4
"""At most, on each accelerator, where every slab adds kernel launches to every chunk's copy."""

Allocate = Callable[[int], Bytes]
"""Where buffers on the CPU get their bytes."""
_Pair = tuple[torch.Tensor, torch.Tensor]


class KVBuffer:
    """The keys and values of one group's layers. The cache's own layers hold views of it, so they look ordinary."""

    def __init__(
        self, layers: Sequence[AttentionLayer], cache: Any, rows: int, start: int, stop: int, memory: Allocate
    ) -> None:
        self.layers = layers
        self.window = getattr(cache.layers[layers[0].layer], "sliding_window", None)
        """None also if attention has a window, but the cache keeps what has left it."""
        self.start = self.floor = start
        self.stop = stop
        self._rows = rows
        self._memory = memory
        self._cache_layers = [cache.layers[layer.layer] for layer in layers]
        self._pairs = list(self._allocate(stop - start))
        self._exposed_keys: list[torch.Tensor | None] = [None] * len(layers)
        self._lengths = [0] * len(layers)

    def append(self, at: int, keys: torch.Tensor, values: torch.Tensor) -> _Pair | None:
        """Add tokens to layer `at`, and return what it attends to. None if they do not fit or it was replaced."""
        before, count = self._lengths[at], keys.shape[-2]
        if before + count > self.stop or self._cache_layers[at].keys is not self._exposed_keys[at]:
            return None
        room = [tensor.narrow(2, before - self.start, count) for tensor in self._pairs[at]]
        for target, new in zip(room, (keys, values), strict=True):
            dtype = torch.promote_types(target.dtype, new.dtype)  # As concatenating would, under autocast.
            if (target.shape, target.dtype, target.device) != (new.shape, dtype, new.device):
                return None
            target.copy_(new)
        attended = self._view(at, first_attended(self.window, before), before + count)
        self._expose(at, before + count, attended if self.window is None else None)
        return attended

    def holds(self, length: int) -> bool:
        """Whether every layer has exactly `length` tokens, all of them through this buffer."""
        untouched = all(
            layer.keys is shown for layer, shown in zip(self._cache_layers, self._exposed_keys, strict=True)
        )
        return untouched and all(held == length for held in self._lengths)

    def resume(self, length: int) -> None:
        """Declare the columns up to `length` filled."""
        for at in range(len(self.layers)):
            self._expose(at, length)

    def grow(self, length: int, stop: int, start: int = 0) -> None:
        """Move to new storage from column `start` at the earliest to `stop`. A save in flight keeps the old storage."""
        # A window also keeps the tokens that the last page boundary needs.
        first = max(first_attended(self.window, length - PAGE_TOKENS), self.start, start)
        old_start, self.start, self.floor, self.stop = self.start, first, max(self.floor, first), stop
        for at, pair in enumerate(self._allocate(stop - first)):
            for new, old in zip(pair, self._pairs[at], strict=True):
                new[:, :, : length - first] = old[:, :, first - old_start : length - old_start]
            self._pairs[at] = pair
            self._expose(at, length)

    def take_row(self, rows: Sequence[int], source: "KVBuffer", pad: int, length: int) -> None:
        """Fill `rows` from a buffer with one unpadded row, so that they end at column `length`."""
        first = max(self.start, source.floor + pad)
        if source.floor:
            self.floor = max(self.floor, first)
        for ours, theirs in zip(self.tensors(), source.tensors(), strict=True):
            for row in rows:
                ours[row, :, : first - self.start] = 0  # Padding is masked, but must be finite.
                ours[row, :, first - self.start : length - self.start] = theirs[
                    0, :, first - pad - source.start : length - pad - source.start
                ]

    def reorder(self, rows: torch.Tensor, first: int, length: int) -> None:
        """Permute the rows in place from column `first` on. No save may be reading those columns."""
        for tensor in self.tensors():
            columns = tensor[:, :, max(first - self.start, 0) : length - self.start]
            columns.copy_(columns.index_select(0, rows.to(tensor.device)))

    def pages(self, row: int, pad: int, length: int) -> tuple[int, list[torch.Tensor]]:
        """The first valid page of a row, and views shaped [page, heads, token, width] from there to `length` tokens."""
        first = -(-max(self.floor - pad, 0) // PAGE_TOKENS)
        count = max(length // PAGE_TOKENS - first, 0)
        column = pad + first * PAGE_TOKENS - self.start
        views = []
        for tensor in self.tensors() if count else ():
            row_stride, head_stride, width, _ = tensor.stride()
            shape = (count, tensor.shape[1], PAGE_TOKENS, width)
            offset = tensor.storage_offset() + row * row_stride + column * width
            views.append(tensor.as_strided(shape, (PAGE_TOKENS * width, head_stride, width, 1), offset))
        return first, views

    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def tensors(self) -> Iterator[torch.Tensor]:
        return (tensor for pair in self._pairs for tensor in pair)

    def _view(self, at: int, first: int, stop: int) -> _Pair:
        (keys, values), first = self._pairs[at], max(first, self.start)
        return keys.narrow(2, first - self.start, stop - first), values.narrow(2, first - self.start, stop - first)

    def _expose(self, at: int, length: int, views: _Pair | None = None) -> None:
        """Point the cache's layer `at` to the tokens that it needs at `length`."""
        layer = self._cache_layers[at]
        keys, values = views or self._view(at, first_attended(self.window, length), length)
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        if self.window is not None:
            layer.cumulative_length = length
        self._exposed_keys[at], self._lengths[at] = keys, length

    def _allocate(self, columns: int) -> Iterator[_Pair]:
        def size(spec: TensorSpec) -> int:
            return self._rows * columns * spec.size

        for device, members in groupby(self.layers, lambda layer: layer.keys.device):
            layers = list(members)
            step = max(_SLAB_BYTES // (size(layers[0].keys) + size(layers[0].values)), 1)
            if device != "cpu":
                step = max(step, -(-len(layers) // _ACCELERATOR_SLABS))
            for at in range(0, len(layers), step):
                specs = [spec for layer in layers[at : at + step] for spec in (layer.keys, layer.values)]
                sizes = [aligned(size(spec), 256) for spec in specs]
                tensors = [
                    part[: size(spec)].view(spec.dtype).view(self._rows, spec.shape[0], columns, spec.shape[1])
                    for spec, part in zip(specs, self._slab(sum(sizes), device).split(sizes), strict=True)
                ]
                yield from zip(tensors[::2], tensors[1::2], strict=True)

    def _slab(self, size: int, device: str) -> torch.Tensor:
        if device == "cpu":
            return torch.from_numpy(self._memory(size))
        return torch.empty(size, dtype=torch.uint8, device=device)
