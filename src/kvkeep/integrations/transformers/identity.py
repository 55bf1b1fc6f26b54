"""All that decides a model's KV besides the tokens, as it is at this moment."""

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

_IDLE_SETTINGS = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}
"""Entries of a configuration that do not change KV, or whose effect the weights already show."""


@dataclass(frozen=True)
class Identity:
    namespace: bytes
    devices: tuple[torch.device, ...]
    rope_limit: int | None
    """From this length on, the model rescales its positions, so KV depends on what follows it."""

    @property
    def name(self) -> str:
        """The namespace as placed on devices. A probe's result holds for one of these."""
        return digest(self.namespace, *map(str, self.devices)).hex()


def identify(model: Any, weights: WeightDigests) -> Identity:
    rope_limit = min(_rope_limits(model.config.get_text_config(decoder=True)), default=None)
    facts: list[str] = []
    tensors: list[torch.Tensor] = []
    for path, module in _modules_in_effect(model, "", None):
        facts.append(f"{path} {type(module).__name__} {module.training} {_adapter_state(path, module)}")
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            # Length-dependent RoPE rewrites this buffer as it runs; the configuration decides its first value.
            if tensor is not None and not (rope_limit and name.endswith("inv_freq") and "original" not in name):
                _check_readable(f"{path}.{name}"[1:], tensor)
                facts.append(name)
                tensors.append(tensor)
    placement = [tensor.device for tensor in tensors]
    kinds = sorted({device.type for device in placement})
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
    namespace = digest("transformers 1", spell(setup, _IDLE_SETTINGS), "\n".join(facts), contents)
    return Identity(namespace, tuple(placement), rope_limit)


def context_length(config: Any) -> int:
    """The most tokens that a model takes, by the first field that says so."""
    fields = "max_position_embeddings", "max_seq_len", "max_target_positions"
    return next((length for name in fields if (length := getattr(config, name, None) or 0) > 0), sys.maxsize)


def _modules_in_effect(module: Any, path: str, adapters: set[str] | None) -> Iterator[tuple[str, Any]]:
    """Every module but those of adapters that are loaded and not in use. `adapters` filters this one's children."""
    yield path, module
    is_adapted = _is_adapter_layer(module)
    for name, child in module._modules.items():
        if child is not None and (adapters is None or name in adapters):
            by_adapter = is_adapted and isinstance(child, torch.nn.ModuleDict)
            yield from _modules_in_effect(child, f"{path}.{name}", _adapters_in_use(module) if by_adapter else None)


def _is_adapter_layer(module: Any) -> bool:
    return hasattr(type(module), "disable_adapters") and hasattr(type(module), "adapter_layer_names")


def _adapters_in_use(layer: Any) -> set[str]:
    return {*(() if layer.disable_adapters else layer.active_adapters), *getattr(layer, "merged_adapters", ())}


def _adapter_state(path: str, module: Any) -> str:
    """The switches and the plain per-adapter settings, such as the scaling, of one of PEFT's layers."""
    if not _is_adapter_layer(module):
        return ""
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
