"""A model's namespace: a digest of all that decides its KV besides the tokens, as it is at this moment."""

import json
import sys
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import transformers

from kvkeep.core.keys import digest
from kvkeep.core.spelling import spell
from kvkeep.devices.torch import check_device
from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.adapters import describe_adapters, is_adapter_layer
from kvkeep.integrations.transformers.compiling import is_compiled
from kvkeep.integrations.transformers.unused_fields import unused_fields
from kvkeep.integrations.transformers.weights import WeightDigests

_IGNORED_SETTINGS = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}
"""Entries of a configuration that do not change KV, or whose effect the weights already show."""


@dataclass(frozen=True)
class Identity:
    """A model's namespace, and the device of each of its tensors."""

    setup: dict[str, Any] = field(repr=False)
    modules: str = field(repr=False)
    contents: bytes = field(repr=False)
    unused_fields: frozenset[str] = field(repr=False)
    """The fields of its configuration that cannot change KV."""
    dtype: torch.dtype
    has_compiled_parts: bool
    devices: tuple[torch.device, ...]
    rope_limit: int | None
    """From this length on, the model rescales its positions, so KV depends on what follows it."""

    @cached_property
    def namespace(self) -> bytes:
        return self._digest(_IGNORED_SETTINGS)

    @cached_property
    def family(self) -> bytes:
        """A digest that is the same for the namespaces that differ only in unused fields."""
        return self._digest(_IGNORED_SETTINGS | self.unused_fields)

    @property
    def name(self) -> str:
        """A digest of the family and the devices, under which the probe's verdict is kept."""
        return digest(self.family, *map(str, self.devices)).hex()

    @cached_property
    def fields(self) -> dict[str, Any]:
        """What decides the model's KV, in plain values and under names for people."""
        return {
            "KV dtype": str(self.dtype).removeprefix("torch."),
            "weights": digest(self.contents).hex()[:16],
            "modules": digest(self.modules).hex()[:16],
            **json.loads(spell(self.setup, _IGNORED_SETTINGS | self.unused_fields)),
        }

    def is_like(self, other: "Identity") -> bool:
        return all(getattr(self, n) == getattr(other, n) for n in ("namespace", "devices", "has_compiled_parts"))

    def _digest(self, omit: Set[str]) -> bytes:
        return digest("transformers 1", spell(self.setup, omit), self.modules, self.contents)


def identify(model: Any, weights: WeightDigests) -> Identity:
    """Runs before every call. Whatever changes the digest's input makes all stored records miss."""
    rope_limit = min(_rope_limits(model.config.get_text_config(decoder=True)), default=None)
    parts = _Parts()
    _describe(model, "", None, bool(rope_limit), parts)
    placement = tuple(tensor.device for tensor in parts.tensors)
    kinds = sorted({device.type for device in set(placement)})
    setup = {
        "transformers": transformers.__version__,
        "config": model.config.to_dict(),
        "attention": [model.config._attn_implementation, model.config.get_text_config()._attn_implementation],
        "experts": getattr(model.config.get_text_config(), "_experts_implementation", None),
        "devices": {
            kind: str(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else "" for kind in kinds
        },
    }
    contents, unused = b"".join(weights.digests(parts.tensors)), unused_fields(frozenset(parts.kinds))
    modules = "\n".join(parts.facts)
    return Identity(setup, modules, contents, unused, model.dtype, parts.any_compiled, placement, rope_limit)


def generating_part(model: object, caller: str) -> Any:
    """The module that generates: the model itself, or the one inside a wrapper such as PEFT's or torch.compile's."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    inner = next((module for module in modules if isinstance(module, transformers.GenerationMixin)), None)
    if inner is None:
        raise TypeError(f"{caller} needs a transformers model that can generate, not {type(model).__name__}")
    return inner


def context_length(config: Any) -> int:
    """The most tokens that a model takes, by the first field that says so."""
    fields = "max_position_embeddings", "max_seq_len", "max_target_positions"
    return next((length for name in fields if (length := getattr(config, name, None) or 0) > 0), sys.maxsize)


@dataclass
class _Parts:
    """What a model is made of: a line for each module and tensor, the tensors, and the classes of the modules."""

    facts: list[str] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    kinds: set[type] = field(default_factory=set)
    any_compiled: bool = False


def _describe(module: Any, path: str, only: set[str] | None, rescales: bool, parts: _Parts) -> None:
    """Add a module and its children, or `only` those, to `parts`. Adapters that are not in use are left out."""
    in_use, state = describe_adapters(path, module) if is_adapter_layer(module) else (None, "")
    parts.kinds.add(type(module))
    parts.any_compiled |= is_compiled(module)
    parts.facts.append(f"{path} {type(module).__name__} {module.training} {state}")
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        # RoPE that rescales with the length rewrites this buffer as it runs; the configuration decides its first value.
        if tensor is not None and not (rescales and name.endswith("inv_freq") and "original" not in name):
            _check_readable(f"{path}.{name}"[1:], tensor)
            parts.facts.append(name)
            parts.tensors.append(tensor)
    for name, child in module._modules.items():
        if child is not None and (only is None or name in only):
            adapters = in_use if isinstance(child, torch.nn.ModuleDict) else None
            _describe(child, f"{path}.{name}", adapters, rescales, parts)


def _check_readable(name: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
        raise UnsupportedError(f"the contents of {name}, a {type(tensor).__name__}, cannot be fingerprinted")
    if tensor.is_meta:
        raise UnsupportedError(f"{name} is offloaded or not loaded, so its contents cannot be fingerprinted")
    check_device(tensor.device)


def _rope_limits(config: Any) -> Iterator[int]:
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        kind = str(rope.get("rope_type", ""))
        if "dynamic" in kind:
            yield config.max_position_embeddings
        elif kind == "longrope":
            yield rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
