"""Keys and values in pages, and the workspace in which a layer reads them.

A page holds each tensor as [token, head, width]. A layer writes its new tokens to the pages, and then all that it
attends to is gathered from them, so it sees the same bytes whether they were computed now or reused.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from kvkeep.core.extents import aligned
from kvkeep.core.layout import Layout
from kvkeep.integrations.transformers.anatomy import PAGE_TOKENS, Anatomy, Attention, TensorKind
from kvkeep.paged.cache import PagedCache

_FP8 = torch.float8_e4m3fn
_SCALE = torch.bfloat16
"""One for each head of each token, so a token's bytes depend on no other. This type has the range of float32."""


def page_layout(anatomy: Anatomy, fp8: bool) -> Layout:
    groups = list(anatomy.layout.groups)
    for index, layers in enumerate(anatomy.attention_groups if fp8 else ()):
        sizes = (size * PAGE_TOKENS for kind in _kinds(layers) for size in _narrow_sizes(kind))
        groups[index] = replace(groups[index], segments=tuple(sizes))
    return Layout(tuple(groups))


class Slots:
    """Places of tokens in one group's pages, shaped [row, token]."""

    def __init__(self, pages: torch.Tensor, offsets: torch.Tensor) -> None:
        self.pages = pages
        self.offsets = offsets
        self._lines: dict[tuple[int, int], torch.Tensor] = {}

    def lines(self, per_page: int, per_token: int) -> torch.Tensor:
        if (per_page, per_token) not in self._lines:
            self._lines[per_page, per_token] = (self.pages * per_page + self.offsets * per_token).flatten()
        return self._lines[per_page, per_token]


class _Segment:
    """Shaped [page, token, head, width]."""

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

    def read(self, slots: Slots, room: torch.Tensor) -> torch.Tensor:
        lines = slots.lines(*self._steps)
        out = _carve(room, self._pages.dtype, (len(lines), self._lines.shape[1]))
        torch.index_select(self._lines, 0, lines, out=out)
        return out.view(*slots.pages.shape, *self._pages.shape[2:])


class _Room(NamedTuple):
    """The workspace of one tensor, as bytes."""

    wide: torch.Tensor
    narrow: torch.Tensor
    scales: torch.Tensor


class Plane:
    """The keys, or the values, of one layer."""

    def __init__(
        self, kind: TensorKind, data: torch.Tensor, scales: torch.Tensor | None, room: _Room, last_segment: int
    ) -> None:
        self.last_segment = last_segment
        self._dtype = kind.dtype
        self._data = _Segment(data)
        self._scales = None if scales is None else _Segment(scales)
        self._room = room

    def update(self, new: torch.Tensor, written: Slots, attended: Slots) -> torch.Tensor:
        """Store `new`, and return the attended tokens. Both are shaped [row, head, token, width]."""
        tokens = new.transpose(1, 2)
        if self._scales is None:
            self._data.write(written, tokens)
            return self._data.read(attended, self._room.wide).transpose(1, 2)
        tokens, top = tokens.float(), torch.finfo(_FP8).max
        scales = (tokens.abs().amax(-1, keepdim=True) / top).clamp_(min=torch.finfo(_SCALE).tiny).to(_SCALE)
        self._data.write(written, (tokens / scales).clamp_(-top, top).to(_FP8).view(torch.uint8))
        self._scales.write(written, scales)
        narrow = self._data.read(attended, self._room.narrow).view(_FP8)
        wide = _carve(self._room.wide, self._dtype, narrow.shape).copy_(narrow)
        return wide.mul_(self._scales.read(attended, self._room.scales)).transpose(1, 2)


class Workspace:
    """Room for one layer of each group to read `tokens[group]` tokens, allocated once (guarantee 6).

    Groups do not share it, because some models hand the last layer of a group on to later layers.
    """

    def __init__(self, anatomy: Anatomy, cache: PagedCache, tokens: Sequence[int], fp8: bool) -> None:
        self.tokens = tokens
        self.size = 0
        self.planes: dict[int, tuple[int, Plane, Plane]] = {}
        """By layer: its group, its keys and its values."""
        for group, layers in enumerate(anatomy.attention_groups):
            kinds = _kinds(layers)
            rooms = [self._allocate(kinds[part::2], tokens[group], fp8) for part in range(2)]
            planes = list(_planes(cache, group, kinds, rooms, fp8))
            for layer, keys, values in zip(layers, planes[::2], planes[1::2], strict=True):
                self.planes[layer.layer] = group, keys, values

    def _allocate(self, kinds: list[TensorKind], tokens: int, fp8: bool) -> _Room:
        per_token = [(kind.size, *(_narrow_sizes(kind) if fp8 else (0, 0))) for kind in kinds]
        sizes = [aligned(max(column) * tokens, 8) for column in zip(*per_token, strict=True)]
        self.size += sum(sizes)
        with torch.inference_mode(False):
            return _Room(*(torch.empty(size, dtype=torch.uint8, device=kinds[0].device) for size in sizes))


def _planes(cache: PagedCache, group: int, kinds: list[TensorKind], rooms: list[_Room], fp8: bool) -> Iterator[Plane]:
    for at, kind in enumerate(kinds):
        shape = (PAGE_TOKENS, *kind.shape)
        if fp8:
            scales = cache.tensor(group, 2 * at + 1, _SCALE, (*shape[:-1], 1))
            yield Plane(kind, cache.tensor(group, 2 * at, torch.uint8, shape), scales, rooms[at % 2], 2 * at + 1)
        else:
            yield Plane(kind, cache.tensor(group, at, kind.dtype, shape), None, rooms[at % 2], at)


def _kinds(layers: Sequence[Attention]) -> list[TensorKind]:
    return [kind for layer in layers for kind in (layer.keys, layer.values)]


def _narrow_sizes(kind: TensorKind) -> tuple[int, int]:
    """Bytes of one token in FP8, and of its scales."""
    return math.prod(kind.shape), kind.shape[0] * _SCALE.itemsize


def _carve(room: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size > len(room):
        raise RuntimeError(f"a layer attends to {size:,} bytes, and the workspace was planned for {len(room):,}")
    return room[:size].view(dtype).view(*shape)
