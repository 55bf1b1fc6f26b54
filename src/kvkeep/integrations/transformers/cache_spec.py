"""What a model keeps in its cache, read from the cache's own layers after a short prefill.

The disk tier stores these classes as JSON, so the names of their fields must stay.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from math import prod
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict
from transformers import cache_utils

from kvkeep.core.layout import Group, Layout
from kvkeep.core.retention import Full, State, Window
from kvkeep.devices.torch import check_device
from kvkeep.errors import UnsupportedError

PAGE_TOKENS = 16

_KNOWN_LAYERS = {
    getattr(cache_utils, name, None)
    for name in (
        "DynamicLayer",
        "DynamicSlidingWindowLayer",
        "LinearAttentionLayer",
        "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndSlidingWindowAttentionLayer",
        "DummyLayer",
    )
}
_KNOWN_TENSORS = {
    "keys",
    "values",
    "conv_states",
    "recurrent_states",
    "cumulative_length_linear",
    "_sliding_window_tensor",
}


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class TensorSpec(_Frozen):
    """The shape, dtype and device of a cache tensor, less its batch dimension and any token dimension."""

    shape: tuple[int, ...]
    dtype_name: str
    device: str

    @cached_property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @property
    def size(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class AttentionLayer(_Frozen):
    """A layer with keys and values, shaped [batch, heads, tokens, width]. MLA keeps its latents the same way."""

    layer: int
    window: int | None
    keys: TensorSpec
    values: TensorSpec


class RecurrentState(_Frozen):
    """One state tensor of a recurrent or convolutional layer."""

    layer: int
    kind: Literal["conv", "recurrent"]
    slot: int
    tensor: TensorSpec

    def of(self, cache: Any) -> torch.Tensor:
        """This state's tensor in a transformers cache."""
        state: torch.Tensor = getattr(cache.layers[self.layer], f"{self.kind}_states")[self.slot]
        return state


class CacheSpec(_Frozen):
    """All the tensors in a model's cache, and the layout of pages that follows from them."""

    attention: tuple[AttentionLayer, ...]
    states: tuple[RecurrentState, ...]
    primed: tuple[tuple[int, int], ...]
    """The layers and slots that report a previous state once they have seen a token."""

    @cached_property
    def attention_groups(self) -> list[list[AttentionLayer]]:
        """The attention layers by window. These are the layout's first groups; the states are its last."""
        windows = dict.fromkeys(layer.window for layer in self.attention)
        return [[layer for layer in self.attention if layer.window == window] for window in windows]

    @property
    def keeps_every_token(self) -> bool:
        """Whether a cache can also be resumed at any earlier length."""
        return not self.states and not any(layer.window for layer in self.attention)

    @cached_property
    def layout(self) -> Layout:
        groups = []
        for layers in self.attention_groups:
            retention = Full() if layers[0].window is None else Window(layers[0].window)
            sizes = (kind.size * PAGE_TOKENS for layer in layers for kind in (layer.keys, layer.values))
            groups.append(Group(retention, PAGE_TOKENS, tuple(sizes)))
        if self.states:
            groups.append(Group(State(), PAGE_TOKENS, tuple(state.tensor.size for state in self.states)))
        return Layout(tuple(groups))

    def create_states(self, cache: Any, rows: int) -> None:
        """Give an empty cache the state tensors that it lacks, to be filled from a hit."""
        for state in self.states:
            spec = state.tensor
            like = torch.empty((rows, *spec.shape), dtype=spec.dtype, device=spec.device)
            if getattr(cache.layers[state.layer], f"{state.kind}_states").get(state.slot) is None:
                cache.layers[state.layer].lazy_initialization(**{f"{state.kind}_states": like}, state_idx=state.slot)

    def resume_states(self, cache: Any, length: int) -> None:
        """Tell a cache's recurrent layers that their states stand for `length` tokens."""
        for index, slot in self.primed:
            cache.layers[index].has_previous_state[slot] = True
        for index in {state.layer for state in self.states}:
            if (counter := getattr(cache.layers[index], "cumulative_length_linear", None)) is not None:
                counter.fill_(length)


def first_attended(window: int | None, length: int) -> int:
    """The first of `length` tokens that the next token attends to."""
    return 0 if window is None else max(length - window + 1, 0)


def read_cache_spec(cache: Any, tokens: int) -> CacheSpec:
    """Describe a cache that holds one sequence of `tokens` tokens, or name what is not understood."""
    _refuse_unknown_tensors("the cache", cache, {"layers"})
    attention: list[AttentionLayer] = []
    states: list[RecurrentState] = []
    primed: list[tuple[int, int]] = []
    for index, layer in enumerate(cache.layers):
        where = f"cache layer {index} ({type(layer).__name__})"
        if type(layer) not in _KNOWN_LAYERS:
            raise UnsupportedError(f"{where} is of a kind that kvkeep does not know")
        _refuse_unknown_tensors(where, layer, _KNOWN_TENSORS)
        if getattr(layer, "keys", None) is not None:
            attention.append(_read_attention(where, index, layer, tokens))
        states += _read_states(where, index, layer)
        primed += [(index, slot) for slot, flag in getattr(layer, "has_previous_state", {}).items() if flag]
    if not attention and not states:
        raise UnsupportedError("the model writes nothing to its cache")
    return CacheSpec(attention=tuple(attention), states=tuple(states), primed=tuple(primed))


def _read_attention(where: str, index: int, layer: Any, tokens: int) -> AttentionLayer:
    window = getattr(layer, "sliding_window", None)
    held = tokens if window is None else min(tokens, window - 1)
    specs = []
    for tensor in (layer.keys, layer.values):
        if tensor is None or tensor.ndim != 4 or tensor.shape[2] != held:
            raise UnsupportedError(f"{where} does not hold one key and one value for each token")
        specs.append(_tensor_spec(where, tensor, (tensor.shape[1], tensor.shape[3])))
    return AttentionLayer(layer=index, window=window, keys=specs[0], values=specs[1])


def _read_states(where: str, index: int, layer: Any) -> Iterator[RecurrentState]:
    kind: Literal["conv", "recurrent"]
    for kind in ("conv", "recurrent"):
        for slot, tensor in getattr(layer, f"{kind}_states", {}).items():
            if tensor is not None:
                yield RecurrentState(
                    layer=index, kind=kind, slot=slot, tensor=_tensor_spec(where, tensor, tensor.shape[1:])
                )


def _tensor_spec(where: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> TensorSpec:
    if type(tensor) is not torch.Tensor or tensor.shape[0] != 1 or not tensor.numel():
        raise UnsupportedError(f"{where} holds a {type(tensor).__name__} of shape {tuple(tensor.shape)} for one row")
    check_device(tensor.device)
    return TensorSpec(shape=tuple(shape), dtype_name=str(tensor.dtype).split(".")[1], device=str(tensor.device))


def _refuse_unknown_tensors(where: str, holder: object, known: set[str]) -> None:
    for name, value in vars(holder).items():
        if name not in known and _holds_tensor(value):
            raise UnsupportedError(f"{where} holds a tensor that kvkeep would not restore: {name}")


def _holds_tensor(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    return any(map(_holds_tensor, value)) if isinstance(value, list | tuple) else isinstance(value, torch.Tensor)
