"""A `DynamicCache` whose contents the store can fill and read as pages."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kvkeep.core.placement import Span
from kvkeep.devices.torch import TorchDevice
from kvkeep.host.memory import allocate
from kvkeep.integrations.transformers.anatomy import PAGE_TOKENS, Anatomy
from kvkeep.integrations.transformers.kv_buffer import Memory, Tape


class Mark(NamedTuple):
    """A length at which a row can be resumed, with a copy of its recurrent states there, if it has any."""

    length: int
    states: Sequence[torch.Tensor] = ()


class KeptCache:
    """Steers `stock`, a copy of the empty cache `blank`, by overriding its `update` and `reorder_cache`.

    Lengths count columns, padding included. The cache is made to be filled up to `resume_at`, and has room up to
    `stop`. If anything uses it in a way that is not expected, it lets go, and `stock` carries on by itself.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        blank: Any,
        rows: int,
        resume_at: int,
        stop: int,
        memory: Memory = allocate,
        copier: str = "auto",
    ) -> None:
        self.anatomy = anatomy
        self.stock = copy.deepcopy(blank)
        self.length = 0
        self.on_reorder: Callable[[torch.Tensor], None] | None = None
        self.before_layer: Callable[[int, int], None] | None = None
        """Told the group and the last segment of each layer that is about to be read."""
        self._rows = rows
        self._copier = copier
        self.tapes = [
            Tape(
                layers,
                self.stock,
                rows,
                group.needed(resume_at)[0].start * PAGE_TOKENS if resume_at else 0,
                stop,
                memory,
            )
            for layers, group in zip(anatomy.attention_groups, anatomy.layout.groups, strict=False)
        ]
        self._homes = {
            layer.layer: (group, at) for group, tape in enumerate(self.tapes) for at, layer in enumerate(tape.layers)
        }
        if resume_at:
            self._create_states()
        self.stock.update = self._update
        self.stock.reorder_cache = self._reorder

    @property
    def is_steering(self) -> bool:
        return "update" in vars(self.stock)

    def let_go(self) -> None:
        """Leave `stock` an ordinary cache. What the tapes hold can still be saved."""
        self.on_reorder = self.before_layer = None
        for name in ("update", "reorder_cache"):
            vars(self.stock).pop(name, None)

    def unshare(self) -> None:
        """Give `stock` its own copy of the tapes, so that its new owner can write to it while saves read them."""
        for index in self._homes:
            layer = self.stock.layers[index]
            if layer.keys is not None:
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()

    def advance(self, length: int) -> bool:
        """Check that a forward pass has brought every layer to `length`."""
        recording = any(getattr(layer, "record_past", False) for layer in self.stock.layers[:1])
        if self.is_steering and not recording and all(tape.holds(length) for tape in self.tapes):
            self.length = length
        else:
            self.let_go()
        return self.is_steering

    def resume(self, length: int) -> None:
        """Declare the cache filled up to `length`."""
        self.length = length
        for tape in self.tapes:
            tape.show(length)
        for index, slot in self.anatomy.primed:
            self.stock.layers[index].has_previous_state[slot] = True
        for index in {state.layer for state in self.anatomy.states}:
            if (counter := getattr(self.stock.layers[index], "cumulative_length_linear", None)) is not None:
                counter.fill_(length)

    def take_row(self, rows: Sequence[int], source: "KeptCache", pad: int) -> None:
        """Fill `rows` from a cache with one unpadded row."""
        for ours, theirs in zip(self.tapes, source.tapes, strict=True):
            ours.take_row(rows, theirs, pad, source.length + pad)
        for state in self.anatomy.states:
            state.of(self.stock)[list(rows)] = state.of(source.stock)

    def mark(self, row: int, length: int) -> Mark:
        """Capture a row that has `length` tokens now. States change in place, so they are copied."""
        return Mark(length, [state.of(self.stock)[row : row + 1].clone() for state in self.anatomy.states])

    def targets(self, length: int) -> tuple[TorchDevice, list[Span]]:
        """Where a load must put what the only row needs at `length`."""
        return self.pages(0, 0, Mark(length, [state.of(self.stock) for state in self.anatomy.states]))

    def pages(self, row: int, pad: int, mark: Mark, *, windows_only: bool = False) -> tuple[TorchDevice, list[Span]]:
        """All that this cache has of a row up to a mark."""
        tensors: dict[int, Sequence[torch.Tensor]] = {}
        spans = []
        for group, tape in enumerate(self.tapes):
            first, views = tape.pages(row, pad, mark.length)
            if views and not (windows_only and tape.window is None):
                tensors[group] = views
                spans.append(Span(group, first, range(len(views[0]))))
        if mark.states:
            tensors[len(self.tapes)] = mark.states
            spans.append(Span(len(self.tapes), mark.length // PAGE_TOKENS - 1, range(1)))
        return TorchDevice(self.anatomy.layout, tensors, copier=self._copier), spans

    def size(self) -> int:
        return sum(tape.size() for tape in self.tapes) + self._rows * sum(s.tensor.size for s in self.anatomy.states)

    def _create_states(self) -> None:
        for state in self.anatomy.states:
            kind = state.tensor
            like = torch.empty((self._rows, *kind.shape), dtype=kind.dtype, device=kind.device)
            self.stock.layers[state.layer].lazy_initialization(**{f"{state.kind}_states": like}, state_idx=state.slot)

    def _update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if layer_idx in self._homes:
            group, at = self._homes[layer_idx]
            if self.before_layer is not None:
                self.before_layer(group, 2 * at + 1)
            if attended := self.tapes[group].append(at, key_states, value_states):
                return attended
        self.let_go()
        return self.stock.update(key_states, value_states, layer_idx, *args, **kwargs)

    def _reorder(self, beam_idx: torch.Tensor) -> None:
        if self.on_reorder is None:
            self.let_go()
            self.stock.reorder_cache(beam_idx)
        else:
            self.on_reorder(beam_idx)

    def reorder(self, rows: torch.Tensor, first: int) -> None:
        """Permute rows that are equal before column `first`."""
        for tape in self.tapes:
            tape.reorder(rows, first, self.length)
        for state in self.anatomy.states:
            tensor = state.of(self.stock)
            tensor.copy_(tensor.index_select(0, rows.to(tensor.device)))
