"""A `DynamicCache` whose contents the store can fill and read as pages."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kvkeep.core.placement import Span
from kvkeep.devices.torch import TorchDevice
from kvkeep.host.memory import allocate
from kvkeep.integrations.checked_device import CheckedDevice
from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS, CacheSpec
from kvkeep.integrations.transformers.kv_buffer import Allocate, KVBuffer


class Checkpoint(NamedTuple):
    """A length at which a row can be resumed, with a copy of its recurrent states there, if it has any."""

    length: int
    states: Sequence[torch.Tensor] = ()


class ManagedCache:
    """Keeps the KV of `inner`, a copy of the empty cache `blank`, in buffers of its own.

    It overrides `update` and `reorder_cache` on that copy. If anything uses `inner` in an unexpected way, it detaches,
    and `inner` carries on as an ordinary cache. Lengths count columns, padding included: a hit will fill it up to
    `resume_at`, and it has room up to `stop`.
    """

    def __init__(
        self,
        spec: CacheSpec,
        blank: Any,
        rows: int,
        resume_at: int,
        stop: int,
        memory: Allocate = allocate,
        copier: str = "auto",
    ) -> None:
        self.spec = spec
        self.inner = copy.deepcopy(blank)
        self.length = 0
        self.on_reorder: Callable[[torch.Tensor], None] | None = None
        self.before_layer: Callable[[int, int], None] | None = None
        """Called with a layer's group and its last segment, before that layer is read."""
        self.rows = rows
        self._copier = copier
        self.buffers: list[KVBuffer] = []
        for layers, group in zip(spec.attention_groups, spec.layout.groups, strict=False):
            slides = hasattr(blank.layers[layers[0].layer], "sliding_window")
            start = group.needed(resume_at)[0].start * PAGE_TOKENS if resume_at and slides else 0
            self.buffers.append(KVBuffer(layers, self.inner, rows, start, stop, memory))
        self._positions = {
            layer.layer: (group, at)
            for group, buffer in enumerate(self.buffers)
            for at, layer in enumerate(buffer.layers)
        }
        if resume_at:
            spec.create_states(self.inner, rows)
        self.inner.update = self._update
        self.inner.reorder_cache = self._reorder

    @property
    def is_managed(self) -> bool:
        return "update" in vars(self.inner)

    def detach(self) -> None:
        """Leave `inner` an ordinary cache. What the buffers hold can still be saved."""
        self.on_reorder = self.before_layer = None
        for name in ("update", "reorder_cache"):
            vars(self.inner).pop(name, None)

    def unshare(self) -> None:
        """Give `inner` its own copy of the buffers, so that its new owner can write to it while saves read them."""
        for index in self._positions:
            layer = self.inner.layers[index]
            if layer.keys is not None:
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()

    def advance(self, length: int) -> bool:
        """Note that a forward pass has brought every layer to `length`. If it has not, detach and return False."""
        recording = any(getattr(layer, "record_past", False) for layer in self.inner.layers[:1])
        if self.is_managed and not recording and all(buffer.holds(length) for buffer in self.buffers):
            self.length = length
        else:
            self.detach()
        return self.is_managed

    def resume(self, length: int) -> None:
        """Declare the cache filled up to `length`."""
        self.length = length
        for buffer in self.buffers:
            buffer.resume(length)
        self.spec.resume_states(self.inner, length)

    def take_row(self, rows: Sequence[int], source: "ManagedCache", pad: int, stop: int) -> None:
        """Fill `rows` up to column `stop` from a cache with one unpadded row."""
        for ours, theirs in zip(self.buffers, source.buffers, strict=True):
            ours.take_row(rows, theirs, pad, stop)
        for state in self.spec.states:
            state.of(self.inner)[list(rows)] = state.of(source.inner)

    def checkpoint(self, row: int, length: int, cache: Any = None) -> Checkpoint:
        """Capture a row that has `length` tokens now, here or in `cache`. States change in place: they are copied."""
        cache = self.inner if cache is None else cache
        return Checkpoint(length, [state.of(cache)[row : row + 1].clone() for state in self.spec.states])

    def is_finite(self) -> bool:
        """Whether all that a resumed pass would read is free of NaN and infinity."""
        layers = [self.inner.layers[index] for index in self._positions]
        tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        tensors += [state.of(self.inner) for state in self.spec.states]
        return all(torch.stack(tensor.aminmax()).isfinite().all() for tensor in tensors if tensor.numel())

    def load_targets(self, length: int) -> tuple[TorchDevice, list[Span]]:
        """Where a load must put what the only row needs at `length`."""
        return self.pages(0, 0, Checkpoint(length, [state.of(self.inner) for state in self.spec.states]))

    def pages(
        self, row: int, pad: int, checkpoint: Checkpoint, *, windows_only: bool = False
    ) -> tuple[TorchDevice, list[Span]]:
        """The pages that this cache has of a row up to a checkpoint, as the store takes them."""
        tensors: dict[int, Sequence[torch.Tensor]] = {}
        spans = []
        for group, buffer in enumerate(self.buffers):
            first, views = buffer.pages(row, pad, checkpoint.length)
            if views and not (windows_only and buffer.window is None):
                tensors[group] = views
                spans.append(Span(group, first, range(len(views[0]))))
        if checkpoint.states:
            tensors[len(self.buffers)] = checkpoint.states
            spans.append(Span(len(self.buffers), checkpoint.length // PAGE_TOKENS - 1, range(1)))
        return CheckedDevice(self.spec.layout, tensors, copier=self._copier), spans

    def size(self) -> int:
        return sum(buffer.size() for buffer in self.buffers) + self.rows * sum(s.tensor.size for s in self.spec.states)

    def _update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if layer_idx in self._positions:
            group, at = self._positions[layer_idx]
            if self.before_layer is not None:
                self.before_layer(group, 2 * at + 1)
            if attended := self.buffers[group].append(at, key_states, value_states):
                return attended
        self.detach()
        return self.inner.update(key_states, value_states, layer_idx, *args, **kwargs)

    def _reorder(self, beam_idx: torch.Tensor) -> None:
        if self.on_reorder is None:
            self.detach()
            self.inner.reorder_cache(beam_idx)
        else:
            self.on_reorder(beam_idx)

    def reorder(self, rows: torch.Tensor, first: int) -> None:
        """Permute rows that are equal before column `first`."""
        for buffer in self.buffers:
            buffer.reorder(rows, first, self.length)
        for state in self.spec.states:
            tensor = state.of(self.inner)
            tensor.copy_(tensor.index_select(0, rows.to(tensor.device)))
