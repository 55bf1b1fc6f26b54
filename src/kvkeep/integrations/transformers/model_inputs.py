"""The inputs of a prefill: which of them can be cached, and how to run the model on a part of them."""

import contextlib
from collections.abc import Container, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.adapters import RowAdapters
from kvkeep.integrations.transformers.images import FEATURES, Images, content_digest

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""What the cache is called, by the version of transformers and by model."""

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_PER_TOKEN = ("attention_mask", "position_ids", *_TOKEN_TYPES)
_HARMLESS = ("use_cache", "logits_to_keep", "tokenizer", "assistant_tokenizer")

in_own_pass = ContextVar("in_own_pass", default=False)
"""Whether kvkeep itself is running the model. An attachment leaves such a pass alone."""


@dataclass(frozen=True)
class Batch:
    """A batch of left-padded prompts. `arguments` holds the model's other keywords, less the cache."""

    ids: torch.Tensor
    pads: list[int]
    arguments: dict[str, Any]
    cache_name: str
    images: Images | None = None
    adapters: RowAdapters | None = None
    kept: int = 1
    """How many of the last columns have to be computed, because their logits are wanted."""
    right_pads: Sequence[int] = ()
    """Only a direct call may have padding on the right too. It lies within the last `kept` columns."""

    @property
    def columns(self) -> int:
        return self.ids.shape[1]

    @property
    def variant(self) -> str:
        """What enters the keys besides the tokens: some models add an embedding even for token types of zero."""
        return "token_type_ids" if self.arguments.get("token_type_ids") is not None else ""

    @cached_property
    def tokens(self) -> list[npt.NDArray[np.int64]]:
        return [row[pad:] for row, pad in zip(self.ids.cpu().numpy(), self.pads, strict=True)]

    def right_pad(self, row: int) -> int:
        return self.right_pads[row] if self.right_pads else 0

    def adapter(self, row: int) -> str | None:
        return self.adapters.names[row] if self.adapters and self.adapters.names else None

    def media(self, row: int) -> dict[int, bytes]:
        """By the position of its first token, a digest of each image of a row, with its positions and token types."""
        if self.images is None:
            return {}
        alone, media = self.row(row), {}
        per_token = {name: value for name in _PER_TOKEN if (value := alone.arguments.get(name)) is not None}
        for run, content in self.images.row(row, self.pads[row]).runs(0):
            marks = {name: value[..., run.start : run.stop].long() for name, value in per_token.items()}
            media[run.start] = content_digest([content, marks])
        return media

    def can_stop_at(self, column: int) -> bool:
        """Whether a pass may end before this column. An image's tokens may attend to its later ones."""
        return column <= self.columns - self.kept and not (self.images and self.images.spans(column))

    def row(self, index: int) -> "Batch":
        """One prompt alone, without the padding on its left."""
        pad, right_pad, arguments = self.pads[index], self.right_pad(index), dict(self.arguments)
        for name in _PER_TOKEN:
            if (value := arguments.get(name)) is not None:
                own = index if value.shape[-2] > 1 else 0
                is_needed = name != "attention_mask" or right_pad
                arguments[name] = value[..., own : own + 1, pad:] if is_needed else None
        images = self.images and self.images.row(index, pad)
        adapters = self.adapters and self.adapters.choose([str(self.adapter(index))])
        ids = self.ids[index : index + 1, pad:]
        return Batch(ids, [0], arguments, self.cache_name, images, adapters, self.kept, [right_pad])

    def run(self, model: Any, cache: Any, start: int, stop: int) -> Any:
        """Compute columns `start` to `stop`, the way `generate` continues from a cache that it is given."""
        arguments = {
            name: value[..., :stop] if name in _PER_TOKEN and value is not None else value
            for name, value in self.arguments.items()
        }
        arguments[self.cache_name] = cache
        if stop < self.columns and "logits_to_keep" in arguments:
            arguments["logits_to_keep"] = 1
        if self.images:
            arguments[FEATURES] = self.images.features(start, stop)
        inputs = model.prepare_inputs_for_generation(
            self.ids[:, :stop], next_sequence_length=stop - start, is_first_iteration=True, **arguments
        )
        if "logits_to_keep" in arguments:  # Some hybrid models have replaced it with a field of their configuration.
            inputs["logits_to_keep"] = arguments["logits_to_keep"]
        before = in_own_pass.get()
        try:
            in_own_pass.set(True)
            with self.adapters.applied() if self.adapters else contextlib.nullcontext():
                return model(**inputs, return_dict=True)
        finally:
            in_own_pass.set(before)


def make_batch(ids: torch.Tensor, pads: list[int], accepted: Container[str]) -> Batch:
    """A batch with the arguments that `generate` would pass to a forward method whose parameters are `accepted`."""
    cache_name = next((name for name in CACHE_NAMES if name in accepted), None)
    if cache_name is None:
        raise UnsupportedError("its forward method takes no cache")
    positions = torch.from_numpy(np.arange(ids.shape[1]) - np.array(pads)[:, None]).to(ids.device)
    offered = {
        "attention_mask": (positions >= 0).long() if any(pads) else None,
        "position_ids": positions.clamp(min=0),
        "logits_to_keep": 1,
    }
    arguments = {name: value for name, value in offered.items() if name in accepted}
    return Batch(ids, pads, {**arguments, "use_cache": True}, cache_name)


def find_cache(arguments: Mapping[str, Any]) -> Any:
    """The cache among a call's keywords, or None."""
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def count_tokens(ids: object, arguments: Mapping[str, Any]) -> int:
    """The tokens of any call, without padding, as far as they can be told."""
    inputs = ids if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    if not isinstance(inputs, torch.Tensor):
        return 0
    if isinstance(mask := arguments.get("attention_mask"), torch.Tensor) and mask.ndim == 2 <= inputs.ndim:
        return int(mask[:, -inputs.shape[1] :].count_nonzero())
    return inputs.shape[:2].numel()


def check_ids(ids: torch.Tensor) -> None:
    if ids.ndim != 2 or not ids.numel() or ids.dtype not in (torch.int32, torch.int64) or ids.min() < 0:
        raise UnsupportedError("the inputs are not a batch of token ids")


def read_batch(ids: torch.Tensor, config: Any, arguments: dict[str, Any], images: Images | None = None) -> Batch:
    """The batch of a call with these keywords. With `images`, its positions must be the model's own.

    Raises UnsupportedError unless its tokens and images alone decide its KV, and skipping part of it changes no output.
    """
    for name, value in arguments.items():
        unset = (
            value is None or (value is False and name.startswith("output_")) or (isinstance(value, dict) and not value)
        )
        if not unset and name not in (*CACHE_NAMES, *_PER_TOKEN, *_HARMLESS):
            raise UnsupportedError(f"the call passes {name}, which is not part of the key")
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name, False):
            raise UnsupportedError(f"{name} needs every token to be computed")
    check_ids(ids)
    for name in _PER_TOKEN:
        if (value := arguments.get(name)) is None:
            continue
        if not isinstance(value, torch.Tensor) or not _fits(value, ids, 3 if name == "position_ids" else 2):
            raise UnsupportedError(f"{name} does not have the shape of the inputs")
        if name in _TOKEN_TYPES and ((value.cpu().numpy() != 0) != (images.which >= 0 if images else False)).any():
            raise UnsupportedError(f"the call passes {name} that mark more than images, and are not part of the key")
    cache_name = next((name for name in CACHE_NAMES if arguments.get(name) is not None), CACHE_NAMES[0])
    rest = {name: value for name, value in arguments.items() if name not in CACHE_NAMES}
    positions = None if images else arguments.get("position_ids")
    pads, right_pads = _read_pads(ids, arguments.get("attention_mask"), positions)
    return Batch(ids, pads, rest, cache_name, images, kept=max(right_pads) + 1, right_pads=right_pads)


def _fits(value: torch.Tensor, ids: torch.Tensor, most_dimensions: int) -> bool:
    return 2 <= value.ndim <= most_dimensions and value.shape[-2:] in (ids.shape, (1, ids.shape[1]))


def _read_pads(
    ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor | None
) -> tuple[list[int], list[int]]:
    """Each row's padding on the left, and on the right."""
    shown = np.ones(ids.shape) if mask is None else mask.expand(ids.shape).cpu().float().numpy()
    pads, right_pads = shown.argmax(1), shown[:, ::-1].argmax(1)
    natural = np.arange(ids.shape[1]) - pads[:, None]
    is_token = (natural >= 0) & (natural < (ids.shape[1] - pads - right_pads)[:, None])
    if (shown != is_token).any():
        raise UnsupportedError("the attention mask hides more than padding")
    if positions is not None and ((positions.cpu().numpy() != natural) & is_token).any():
        raise UnsupportedError("the call passes position_ids of its own")
    return pads.tolist(), right_pads.tolist()
