"""Run a step's work through a model, in forward passes whose rows have equally many new tokens.

Rows are aligned on the right, as `generate` pads them, so the model builds its own masks:

    row 0     ############ nn
    row 1     .......##### nn        . padding    # in the pages    n new
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from transformers import DynamicCache

from kvkeep.engine.paged_kv import Slots, Workspace
from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS, CacheSpec, first_attended
from kvkeep.integrations.transformers.model_inputs import make_batch
from kvkeep.paged.cache import PagedCache
from kvkeep.paged.scheduler import Work

_CPU_PADDING, _ACCELERATOR_PADDING = 2048, 1 << 16
"""Padded tokens that take about as long to attend to as another forward pass takes."""


class Pass(NamedTuple):
    """By row: the logits of its last token, and whether all the KV that it wrote is finite."""

    logits: torch.Tensor
    is_finite: list[bool]


class Runner:
    """Runs the model with its KV in the pages. Without `can_pad`, only rows of equal length share a pass."""

    def __init__(self, model: Any, spec: CacheSpec, cache: PagedCache, workspace: Workspace, can_pad: bool) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        self._is_eager = self._config._attn_implementation == "eager"
        self._spec = spec
        self._workspace = workspace
        self._accepted = inspect.signature(type(model).forward).parameters
        self._padding = (_CPU_PADDING if model.device.type == "cpu" else _ACCELERATOR_PADDING) if can_pad else 0
        self._windows = [layers[0].window for layers in spec.attention_groups]
        self._states = [
            (state, cache.tensor(len(self._windows), at, state.tensor.dtype, state.tensor.shape))
            for at, state in enumerate(spec.states)
        ]

    def passes(self, step: Sequence[Work]) -> Iterator[list[Work]]:
        """Split a step so that each pass fits the workspace, padding included."""

        def shape(work: Work) -> tuple[int, bool]:
            return work.stop - work.start, work.start > 0

        for _, alike in groupby(sorted(step, key=lambda work: (shape(work), -work.start)), shape):
            rows: list[Work] = []
            for work in alike:
                if rows and not self._fits([*rows, work]):
                    yield rows
                    rows = []
                rows.append(work)
            yield rows

    def run(self, rows: Sequence[Work], wait_for_layer: Callable[[int, int], None]) -> Pass:
        """Fill the rows' pages. The longest row comes first. If this raises, the same rows can be run again."""
        past, columns, device = rows[0].start, rows[0].stop, self._model.device
        pads = [past - work.start for work in rows]
        positions = np.arange(columns) - np.array(pads)[:, None]
        ids = np.zeros(positions.shape, np.int64)
        for row, work in zip(ids, rows, strict=True):
            row[columns - work.stop :] = work.request.tokens[: work.stop]
        batch = make_batch(torch.from_numpy(ids).to(device), pads, self._accepted)
        cache = self._placeholder_cache(len(rows), past)
        slots = [self._slots(rows, group, positions) for group in range(len(self._windows))]
        pending = set(self._workspace.tensors)
        sums: list[torch.Tensor] = []

        def update(key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
            if layer_idx not in pending:
                raise UnsupportedError(
                    f"layer {layer_idx} of the model wrote to its cache in a way that was not expected"
                )
            pending.remove(layer_idx)
            group, keys, values = self._workspace.tensors[layer_idx]
            wait_for_layer(group, values.last_segment)
            sums.extend(map(_row_sums, (key_states, value_states)))
            attended = keys.update(key_states, *slots[group]), values.update(value_states, *slots[group])
            if self._is_eager:  # Its products would copy them anyway, and some models take views that need this.
                attended = attended[0].contiguous(), attended[1].contiguous()
            _set_layer(cache.layers[layer_idx], *attended, columns)
            return attended

        cache.update = update
        try:
            live = [self._state_page(work) for work in rows if self._states]
            for state, pages in self._states if past else ():
                state.of(cache).copy_(pages[live])
            logits: torch.Tensor = batch.run(self._model, cache, past, columns).logits[:, -1]
        finally:
            del cache.update
        if pending:
            raise UnsupportedError(f"layer {min(pending)} of the model did not write to its cache")
        for state, pages in self._states:
            pages[live] = state.of(cache)
            sums.append(_row_sums(state.of(cache)))
        return Pass(logits, torch.stack(sums).isfinite().all(0).tolist())

    def erase(self, work: Work) -> None:
        """Clear what a failed row wrote. Nothing would read it, but it could reach a tier in a page's unused part."""
        positions = np.arange(work.stop)[None]
        written = [self._slots([work], group, positions)[0] for group in range(len(self._windows))]
        for group, keys, values in self._workspace.tensors.values():
            keys.erase(written[group])
            values.erase(written[group])
        for _, pages in self._states:
            pages[self._state_page(work)] = 0

    def _state_page(self, work: Work) -> int:
        return int(work.sequence.table(len(self._windows))[0])

    def _fits(self, rows: list[Work]) -> bool:
        longest = rows[0]
        padding = sum(longest.start - work.start for work in rows)
        return padding * (longest.stop - longest.start) <= self._padding and all(
            len(rows) * (longest.stop - first_attended(window, longest.start)) <= room
            for window, room in zip(self._windows, self._workspace.tokens, strict=True)
        )

    def _slots(self, rows: Sequence[Work], group: int, positions: npt.NDArray[np.int64]) -> tuple[Slots, Slots]:
        """Where the new tokens go, and where all the attended ones are. Padding repeats a row's first token."""
        attended = positions[:, first_attended(self._windows[group], rows[0].start) :].clip(0)
        pages = np.stack(
            [work.sequence.table(group)[row // PAGE_TOKENS] for work, row in zip(rows, attended, strict=True)]
        )
        both = torch.from_numpy(np.stack([pages, attended % PAGE_TOKENS])).to(self._model.device)
        return Slots(*both[:, :, rows[0].start - rows[0].stop :]), Slots(*both)

    def _placeholder_cache(self, rows: int, past: int) -> Any:
        """A cache that reports `past` tokens, and has no keys or values of its own."""
        cache: Any = DynamicCache(config=self._config)
        if past:
            self._spec.create_states(cache, rows)
            self._spec.resume_states(cache, past)
        blanks: dict[object, torch.Tensor] = {}
        for layer in self._spec.attention:
            if layer.keys not in blanks:
                heads, width = layer.keys.shape
                blank = torch.full((1, 1, 1, 1), torch.nan, dtype=layer.keys.dtype, device=layer.keys.device)
                blanks[layer.keys] = blank.expand(rows, heads, past, width)
            _set_layer(cache.layers[layer.layer], blanks[layer.keys], blanks[layer.keys], past)
        return cache


def _row_sums(tensor: torch.Tensor) -> torch.Tensor:
    """A sum is finite only if all of its terms are, and it takes one kernel and no temporary tensor."""
    return tensor.sum(tuple(range(1, tensor.ndim)), dtype=torch.float32)


def _set_layer(layer: Any, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
    layer.keys, layer.values, layer.device, layer.is_initialized = keys, values, keys.device, True
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length = length
