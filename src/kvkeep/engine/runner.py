"""Run a step's work through a model, in forward passes whose rows have equally many new tokens.

Rows are aligned on the right, as `generate` pads them, so the model builds its own masks:

    row 0     ############ nn
    row 1     .......##### nn        . padding    # in the pages    n new
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from transformers import DynamicCache

from kvkeep.engine.planes import Slots, Workspace
from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.anatomy import PAGE_TOKENS, Anatomy
from kvkeep.integrations.transformers.cache import KeptCache
from kvkeep.integrations.transformers.prompts import make_prompts
from kvkeep.paged.cache import PagedCache
from kvkeep.paged.scheduler import Work

_PASS_PADDING = {"cpu": 2048}
_ACCELERATOR_PASS_PADDING = 1 << 16
"""Padded tokens that take about as long to attend to as another forward pass takes."""


class Runner:
    """Without `can_pad`, only rows of equal length share a pass."""

    def __init__(self, model: Any, anatomy: Anatomy, cache: PagedCache, workspace: Workspace, can_pad: bool) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        self._is_eager = self._config._attn_implementation == "eager"
        self._anatomy = anatomy
        self._workspace = workspace
        self._accepted = inspect.signature(type(model).forward).parameters
        self._padding = _PASS_PADDING.get(model.device.type, _ACCELERATOR_PASS_PADDING) if can_pad else 0
        self._windows = [layers[0].window for layers in anatomy.attention_groups]
        self._only_states = Anatomy(attention=(), states=anatomy.states, primed=anatomy.primed)
        self._states = [
            (state, cache.tensor(len(self._windows), at, state.tensor.dtype, state.tensor.shape))
            for at, state in enumerate(anatomy.states)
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

    def run(self, rows: Sequence[Work], wait_for_layer: Callable[[int, int], None]) -> torch.Tensor:
        """Fill the rows' pages, and return the logits of each row's last token. The longest row comes first."""
        past, columns, device = rows[0].start, rows[0].stop, self._model.device
        pads = [past - work.start for work in rows]
        positions = np.arange(columns) - np.array(pads)[:, None]
        ids = np.zeros(positions.shape, np.int64)
        for row, work in zip(ids, rows, strict=True):
            row[columns - work.stop :] = work.request.tokens[: work.stop]
        prompts = make_prompts(torch.from_numpy(ids).to(device), pads, self._accepted)
        stock = self._stock_cache(len(rows), past)
        slots = [self._slots(rows, group, positions) for group in range(len(self._windows))]
        pending = set(self._workspace.planes)
        stock.update = partial(self._update, stock, slots, pending, columns, wait_for_layer)
        try:
            live = [int(work.sequence.table(len(self._windows))[0]) for work in rows if self._states]
            for state, pages in self._states if past else ():
                state.of(stock).copy_(pages[live])
            logits: torch.Tensor = prompts.run(self._model, stock, past, columns).logits[:, -1]
        finally:
            del stock.update
        if pending:
            raise UnsupportedError(f"layer {min(pending)} of the model did not write to its cache")
        for state, pages in self._states:
            pages[live] = state.of(stock)
        return logits

    def _fits(self, rows: list[Work]) -> bool:
        longest = rows[0]
        padding = sum(longest.start - work.start for work in rows)
        return padding * (longest.stop - longest.start) <= self._padding and all(
            len(rows) * (longest.stop - _first_attended(window, longest.start)) <= room
            for window, room in zip(self._windows, self._workspace.tokens, strict=True)
        )

    def _slots(self, rows: Sequence[Work], group: int, positions: npt.NDArray[np.int64]) -> tuple[Slots, Slots]:
        """Where the new tokens go, and where all the attended ones are. Padding repeats a row's first token."""
        attended = positions[:, _first_attended(self._windows[group], rows[0].start) :].clip(0)
        pages = np.stack(
            [work.sequence.table(group)[row // PAGE_TOKENS] for work, row in zip(rows, attended, strict=True)]
        )
        both = torch.from_numpy(np.stack([pages, attended % PAGE_TOKENS])).to(self._model.device)
        return Slots(*both[:, :, rows[0].start - rows[0].stop :]), Slots(*both)

    def _stock_cache(self, rows: int, past: int) -> Any:
        """A cache that reports `past` tokens, and has no keys or values of its own."""
        stock: Any = DynamicCache(config=self._config)
        if past and self._states:
            kept = KeptCache(self._only_states, stock, rows, past, past)
            kept.resume(past)
            kept.let_go()
            stock = kept.stock
        blanks: dict[object, torch.Tensor] = {}
        for layer in self._anatomy.attention:
            if layer.keys not in blanks:
                heads, width = layer.keys.shape
                blank = torch.full((1, 1, 1, 1), torch.nan, dtype=layer.keys.dtype, device=layer.keys.device)
                blanks[layer.keys] = blank.expand(rows, heads, past, width)
            _show(stock.layers[layer.layer], blanks[layer.keys], blanks[layer.keys], past)
        return stock

    def _update(
        self,
        stock: Any,
        slots: list[tuple[Slots, Slots]],
        pending: set[int],
        columns: int,
        wait_for_layer: Callable[[int, int], None],
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if layer_idx not in pending:
            raise UnsupportedError(f"layer {layer_idx} of the model wrote to its cache in a way that was not expected")
        pending.remove(layer_idx)
        group, keys, values = self._workspace.planes[layer_idx]
        wait_for_layer(group, values.last_segment)
        attended = keys.update(key_states, *slots[group]), values.update(value_states, *slots[group])
        if self._is_eager:  # Its products would copy them anyway, and some models take views that need this.
            attended = attended[0].contiguous(), attended[1].contiguous()
        _show(stock.layers[layer_idx], *attended, columns)
        return attended


def _first_attended(window: int | None, past: int) -> int:
    return 0 if window is None else max(past - window + 1, 0)


def _show(layer: Any, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
    layer.keys, layer.values, layer.device, layer.is_initialized = keys, values, keys.device, True
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length = length
