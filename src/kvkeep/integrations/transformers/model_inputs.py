"""The inputs of a prefill: which of them can be cached, and how to run the model on a part of them."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from transformers import DynamicCache

from kvkeep.errors import UnsupportedError

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""What the cache is called, by the version of transformers and by model."""

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_PER_TOKEN = ("attention_mask", "position_ids", *_TOKEN_TYPES)
_HARMLESS = ("use_cache", "logits_to_keep")


@dataclass(frozen=True)
class Batch:
    """A batch of left-padded prompts. `arguments` holds the model's other keywords, less the cache."""

    ids: torch.Tensor
    pads: list[int]
    arguments: dict[str, Any]
    cache_name: str

    @property
    def columns(self) -> int:
        return self.ids.shape[1]

    @property
    def variant(self) -> str:
        """What enters the keys besides the tokens: some models add an embedding even for token types of zero."""
        return "token_type_ids" if self.arguments.get("token_type_ids") is not None else ""

    def tokens(self) -> list[npt.NDArray[np.int64]]:
        return [row[pad:] for row, pad in zip(self.ids.cpu().numpy(), self.pads, strict=True)]

    def row(self, index: int) -> "Batch":
        """One prompt alone, without its padding."""
        pad, arguments = self.pads[index], dict(self.arguments)
        for name in _PER_TOKEN:
            if (value := arguments.get(name)) is not None:
                own = index if value.shape[-2] > 1 else 0
                arguments[name] = None if name == "attention_mask" else value[..., own : own + 1, pad:]
        return Batch(self.ids[index : index + 1, pad:], [0], arguments, self.cache_name)

    def run(self, model: Any, cache: Any, start: int, stop: int) -> Any:
        """Compute columns `start` to `stop`, the way `generate` continues from a cache that it is given."""
        arguments = {
            name: value[..., :stop] if name in _PER_TOKEN and value is not None else value
            for name, value in self.arguments.items()
        }
        arguments[self.cache_name] = cache
        inputs = model.prepare_inputs_for_generation(
            self.ids[:, :stop], next_sequence_length=stop - start, is_first_iteration=True, **arguments
        )
        return model(**inputs, return_dict=True)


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


def read_batch(ids: torch.Tensor, config: Any, arguments: dict[str, Any]) -> Batch:
    """The batch of a call of `generate`.

    Raises UnsupportedError unless its tokens alone decide its KV, and skipping part of it changes no output.
    """
    cache_name = next((name for name in CACHE_NAMES if arguments.get(name) is not None), None)
    if cache_name is None or not config.use_cache:
        raise UnsupportedError("the call uses no cache")
    cache = arguments[cache_name]
    if type(cache) is not DynamicCache or cache.offloading:
        raise UnsupportedError(f"the call uses a {config.cache_implementation or type(cache).__name__} cache")
    if config.is_assistant:
        raise UnsupportedError("the model is drafting for another one")
    for name, value in arguments.items():
        unset = (
            value is None or (value is False and name.startswith("output_")) or (isinstance(value, dict) and not value)
        )
        if not unset and name not in (cache_name, *_PER_TOKEN, *_HARMLESS):
            raise UnsupportedError(f"the call passes {name}, which is not part of the key")
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name, False):
            raise UnsupportedError(f"{name} needs every token to be computed")
    if ids.ndim != 2 or not ids.numel() or ids.dtype not in (torch.int32, torch.int64) or ids.min() < 0:
        raise UnsupportedError("the inputs are not a batch of token ids")
    for name in _PER_TOKEN:
        value = arguments.get(name)
        if value is not None and (value.ndim < 2 or value.shape[-2:] not in (ids.shape, (1, ids.shape[1]))):
            raise UnsupportedError(f"{name} does not have the shape of the inputs")
        if value is not None and name in _TOKEN_TYPES and value.any():
            raise UnsupportedError(f"the call passes {name} other than zero, which are not part of the key")
    rest = {name: value for name, value in arguments.items() if name not in CACHE_NAMES}
    return Batch(ids, _read_pads(ids, arguments), rest, cache_name)


def _read_pads(ids: torch.Tensor, arguments: dict[str, Any]) -> list[int]:
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    mask = torch.ones(ids.shape, device="cpu") if mask is None else mask.cpu().expand(ids.shape)
    pads = (mask == 0).sum(1)
    natural = torch.arange(ids.shape[1], device="cpu") - pads[:, None]
    if (mask != (natural >= 0)).any() or pads.max() == ids.shape[1]:
        raise UnsupportedError("the attention mask hides more than padding on the left")
    if positions is not None and ((positions.cpu() != natural) & (natural >= 0)).any():
        raise UnsupportedError("the call passes position_ids of its own")
    return pads.tolist()
