"""A model's namespace: a digest of all that decides its KV besides the tokens, as it is at this moment."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from kvkeep.core.keys import digest
from kvkeep.core.spelling import spell
from kvkeep.devices.torch import check_device
from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.weights import WeightDigests

_IGNORED_SETTINGS = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}
"""Entries of a configuration that do not change KV, or whose effect the weights already show."""


@dataclass(frozen=True)
class Identity:
    """A model's namespace, and the device of each of its tensors."""

    namespace: bytes
    devices: tuple[torch.device, ...]
    rope_limit: int | None
    """From this length on, the model rescales its positions, so KV depends on what follows it."""

    @property
    def name(self) -> str:
        """A digest of the namespace and the devices, under which the probe's verdict is kept."""
        return digest(self.namespace, *map(str, self.devices)).hex()


def identify(model: Any, weights: WeightDigests) -> Identity:
    """Runs before every call. Whatever changes the digest's input makes all stored records miss."""
    rope_limit = min(_rope_limits(model.config.get_text_config(decoder=True)), default=None)
    facts: list[str] = []
    tensors: list[torch.Tensor] = []
    _describe(model, "", None, bool(rope_limit), facts, tensors)
    placement = [tensor.device for tensor in tensors]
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
    contents = b"".join(weights.digests(tensors))
    namespace = digest("transformers 1", spell(setup, _IGNORED_SETTINGS), "\n".join(facts), contents)
    return Identity(namespace, tuple(placement), rope_limit)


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


def _describe(
    module: Any, path: str, only: set[str] | None, rescales: bool, facts: list[str], tensors: list[torch.Tensor]
) -> None:
    """Add a module and its children, or `only` those, to both lists. Adapters that are not in use are left out."""
    is_adapted = _is_adapter_layer(module)
    state = _adapter_state(path, module) if is_adapted else ""
    facts.append(f"{path} {type(module).__name__} {module.training} {state}")
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        # RoPE that rescales with the length rewrites this buffer as it runs; the configuration decides its first value.
        if tensor is not None and not (rescales and name.endswith("inv_freq") and "original" not in name):
            _check_readable(f"{path}.{name}"[1:], tensor)
            facts.append(name)
            tensors.append(tensor)
    for name, child in module._modules.items():
        if child is not None and (only is None or name in only):
            in_use = _adapters_in_use(module) if is_adapted and isinstance(child, torch.nn.ModuleDict) else None
            _describe(child, f"{path}.{name}", in_use, rescales, facts, tensors)


def _is_adapter_layer(module: Any) -> bool:
    return hasattr(type(module), "disable_adapters") and hasattr(type(module), "adapter_layer_names")


def _adapters_in_use(layer: Any) -> set[str]:
    return {*(() if layer.disable_adapters else layer.active_adapters), *getattr(layer, "merged_adapters", ())}


def _adapter_state(path: str, module: Any) -> str:
    """The switches and the plain per-adapter settings, such as the scaling, of one of PEFT's layers."""
    if module._forward_pre_hooks:
        raise UnsupportedError(f"the adapter of {path[1:]} is chosen for each row or token")
    in_use = sorted(_adapters_in_use(module))
    settings = {
        field: [value.get(name) for name in in_use]
        for field, value in sorted(vars(module).items())
        if type(value) is dict
        and not field.startswith("_")
        and all(isinstance(v, int | float | str) for v in value.values())
    }
    return repr((module.disable_adapters, module.active_adapters, getattr(module, "merged_adapters", ()), settings))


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
