"""Keys and values in pages, the workspace in which a layer reads them, and the sizes of both.

A page holds each tensor as [token, head, width]. A layer writes its new tokens to the pages, and then all that it
attends to is gathered from them, so it sees the same bytes whether they were computed now or reused.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from kvkeep.core.extents import aligned
from kvkeep.core.layout import Layout
from kvkeep.core.retention import State
from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS, AttentionLayer, CacheSpec, TensorSpec
from kvkeep.paged.cache import PagedCache
from kvkeep.paged.claims import peak_pages
from kvkeep.paged.geometry import Geometry
from kvkeep.paged.torch_arena import free_memory

_FP8 = torch.float8_e4m3fn
_SCALE = torch.bfloat16
"""One for each head of each token, so a token's bytes depend on no other. This type has the range of float32."""


class WorkspaceError(RuntimeError):
    """A pass outgrew the workspace. That is the engine's fault, not a request's."""


def page_layout(spec: CacheSpec, fp8: bool) -> Layout:
    """The layout of an engine's pages. In FP8, each tensor has two segments: its bytes and its scales."""
    groups = list(spec.layout.groups)
    for index, layers in enumerate(spec.attention_groups if fp8 else ()):
        sizes = (size * PAGE_TOKENS for spec in _tensor_specs(layers) for size in _fp8_sizes(spec))
        groups[index] = replace(groups[index], segments=tuple(sizes))
    return Layout(tuple(groups))


def auto_size(layout: Layout, device: torch.device, batch: int, context: int, step: int) -> int:
    """The default `device_size`: a full batch at the longest context, capped at a share of the free memory."""
    geometry = Geometry.plan(layout, 0)
    full = geometry.slabs_for([batch * pages for pages in peak_pages(layout, context, step)]) * geometry.slab_bytes
    return min(full, free_memory(device) // (4 if device.type == "cpu" else 2))


def workspace_tokens(geometry: Geometry, batch: int, context: int, step: int, attended: int | None) -> list[int]:
    """By attention group, the tokens that one pass may attend to.

    That is never the new tokens alone: one new token after a reused prefix attends to all of it (guarantee 6).
    """
    tokens = []
    for index, group in enumerate(geometry.layout.groups):
        if not isinstance(group.retention, State):
            longest = min(context, group.retention.lookback + step)
            held = geometry.page_count(index) * group.page_tokens
            tokens.append(min(batch * longest, held if attended is None else attended))
    return tokens


class Slots:
    """Places of tokens in one group's pages, shaped [row, token]."""

    def __init__(self, pages: torch.Tensor, offsets: torch.Tensor) -> None:
        self.pages = pages
        self.offsets = offsets
        self._lines: dict[tuple[int, int], torch.Tensor] = {}

    def lines(self, per_page: int, per_token: int) -> torch.Tensor:
        """Each token's index in a `_Segment`'s lines."""
        if (per_page, per_token) not in self._lines:
            self._lines[per_page, per_token] = (self.pages * per_page + self.offsets * per_token).flatten()
        return self._lines[per_page, per_token]


class _Segment:
    """One segment of all of a group's pages, shaped [page, token, head, width]."""

    def __init__(self, pages: torch.Tensor) -> None:
        self._pages = pages
        # Pages and tokens have unrelated strides. Lines that overlap, one for each multiple of the strides' common
        # divisor, give every token a single index, so that one `index_select` gathers whole tokens.
        unit = math.gcd(pages.stride(0), pages.stride(1))
        self._steps = pages.stride(0) // unit, pages.stride(1) // unit
        count = (len(pages) - 1) * self._steps[0] + (PAGE_TOKENS - 1) * self._steps[1] + 1
        self._lines = pages.as_strided((count, pages.stride(1)), (unit, 1))

    def write(self, slots: Slots, tokens: torch.Tensor) -> None:
        self._pages[slots.pages, slots.offsets] = tokens

    def erase(self, slots: Slots) -> None:
        self._pages[slots.pages, slots.offsets] = 0

    def read(self, slots: Slots, scratch: torch.Tensor) -> torch.Tensor:
        lines = slots.lines(*self._steps)
        out = _view_as(scratch, self._pages.dtype, (len(lines), self._lines.shape[1]))
        torch.index_select(self._lines, 0, lines, out=out)
        return out.view(*slots.pages.shape, *self._pages.shape[2:])


class _Scratch(NamedTuple):
    """The workspace of one tensor, as bytes: in the model's dtype, and for FP8 as it is stored."""

    full: torch.Tensor
    fp8: torch.Tensor
    scales: torch.Tensor


class PagedTensor:
    """The keys, or the values, of one layer."""

    def __init__(self, cache: PagedCache, group: int, at: int, spec: TensorSpec, scratch: _Scratch, fp8: bool) -> None:
        """`at` is its position among the group's tensors."""
        shape = (PAGE_TOKENS, *spec.shape)
        self.last_segment = 2 * at + 1 if fp8 else at
        self._dtype = spec.dtype
        self._scratch = scratch
        self._scales = None
        if fp8:
            self._data = _Segment(cache.tensor(group, 2 * at, torch.uint8, shape))
            self._scales = _Segment(cache.tensor(group, 2 * at + 1, _SCALE, (*shape[:-1], 1)))
        else:
            self._data = _Segment(cache.tensor(group, at, spec.dtype, shape))

    def update(self, new: torch.Tensor, written: Slots, attended: Slots) -> torch.Tensor:
        """Store `new`, and return the attended tokens. Both are shaped [row, head, token, width]."""
        tokens = new.transpose(1, 2)
        if self._scales is None:
            self._data.write(written, tokens)
            return self._data.read(attended, self._scratch.full).transpose(1, 2)
        tokens, top = tokens.float(), torch.finfo(_FP8).max
        scales = (tokens.abs().amax(-1, keepdim=True) / top).clamp_(min=torch.finfo(_SCALE).tiny).to(_SCALE)
        self._data.write(written, (tokens / scales).clamp_(-top, top).to(_FP8).view(torch.uint8))
        self._scales.write(written, scales)
        stored = self._data.read(attended, self._scratch.fp8).view(_FP8)
        full = _view_as(self._scratch.full, self._dtype, stored.shape).copy_(stored)
        return full.mul_(self._scales.read(attended, self._scratch.scales)).transpose(1, 2)

    def erase(self, slots: Slots) -> None:
        for segment in filter(None, (self._data, self._scales)):
            segment.erase(slots)


class Workspace:
    """Memory, allocated once, into which one layer of each group gathers up to `tokens[group]` tokens (guarantee 6).

    Groups do not share it, because some models hand the last layer of a group on to later layers.
    """

    def __init__(self, spec: CacheSpec, cache: PagedCache, tokens: Sequence[int], fp8: bool) -> None:
        self.tokens = tokens
        self.size = 0
        self.tensors: dict[int, tuple[int, PagedTensor, PagedTensor]] = {}
        """By layer: its group, its keys and its values."""
        for group, layers in enumerate(spec.attention_groups):
            specs = _tensor_specs(layers)
            scratches = [self._allocate(specs[part::2], tokens[group], fp8) for part in range(2)]
            tensors = [PagedTensor(cache, group, at, each, scratches[at % 2], fp8) for at, each in enumerate(specs)]
            for layer, keys, values in zip(layers, tensors[::2], tensors[1::2], strict=True):
                self.tensors[layer.layer] = group, keys, values

    def _allocate(self, specs: list[TensorSpec], tokens: int, fp8: bool) -> _Scratch:
        per_token = [(spec.size, *(_fp8_sizes(spec) if fp8 else (0, 0))) for spec in specs]
        sizes = [aligned(max(column) * tokens, 8) for column in zip(*per_token, strict=True)]
        self.size += sum(sizes)
        with torch.inference_mode(False):
            return _Scratch(*(torch.empty(size, dtype=torch.uint8, device=specs[0].device) for size in sizes))


def _tensor_specs(layers: Sequence[AttentionLayer]) -> list[TensorSpec]:
    return [spec for layer in layers for spec in (layer.keys, layer.values)]


def _fp8_sizes(spec: TensorSpec) -> tuple[int, int]:
    """Bytes of one token in FP8, and of its scales."""
    return math.prod(spec.shape), spec.shape[0] * _SCALE.itemsize


def _view_as(scratch: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size > len(scratch):
        raise WorkspaceError(f"a layer attends to {size:,} bytes, and the workspace was planned for {len(scratch):,}")
    return scratch[:size].view(dtype).view(*shape)
