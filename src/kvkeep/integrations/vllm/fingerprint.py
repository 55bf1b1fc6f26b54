"""All that decides one rank's KV besides the tokens.

The weights are identified by their files. The tensors in memory would not do: some backends repack their weights
and drop the originals.
"""

import json
import logging
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import vllm
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER

from kvkeep.core.keys import digest
from kvkeep.core.shares import Cut, each_share
from kvkeep.core.spelling import spell
from kvkeep.integrations import weight_files
from kvkeep.integrations.model_config import IDLE_FIELDS, length_matters
from kvkeep.integrations.vllm import pages, support, versions
from kvkeep.integrations.vllm.pages import LayerCache
from kvkeep.store.metadata import Metadata

log = logging.getLogger("kvkeep")

_FOLDER_FORMATS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"}
_STREAM_FORMATS = {"runai_streamer", "runai_streamer_sharded", "sharded_state"}
"""These read `model_weights` if it is set."""
_IDLE_OPTIONS = {
    *("enable_multithread_load", "num_threads", "enable_weights_track"),
    *("concurrency", "memory_limit", "distributed"),
}
"""The loaders' options that change only how they read."""
_MEDIA_SETTINGS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
)
_RANK_FIELDS = {"num_kv_heads", "page_size_padded", "state_content_bytes", "block_stride_alignment"}
"""The fields of a spec that may depend on the tensor-parallel size. A share's own geometry stands for them."""
_FIELD_NAMES: dict[str, str | tuple[str, ...]] = {
    "vllm": "vLLM",
    "model": ("architecture", "dtype", "quantization", "quantization_config", "model_impl"),
    "code": "model_class_overrides",
    "window": "disable_sliding_window",
    "length": "max_model_len",
    "loading": ("load_format", "ignore_patterns"),
    "media": _MEDIA_SETTINGS,
    "cache": ("kv_cache_dtype", "kv_cache_dtype_skip_layers", "kv_cache_layout"),
    "states": ("mamba_cache_dtype", "mamba_ssm_cache_dtype", "VLLM_SSM_CONV_STATE_LAYOUT"),
    "lora": ("lora_target_modules", "enable_tower_connector_lora"),
    "parallel": ("tensor_parallel_size", "pipeline_parallel_size"),
    "draft": ("draft method", "draft config", "draft quantization"),
}
"""What `status` calls each fact, or each of its items. The facts' own names enter the namespace, and must stay."""


class Weights(NamedTuple):
    """What a rank has read of the weight files: one digest or, under `kv_shards`, one for each slice."""

    digest: bytes
    slices: dict[str, str]


def weights_digest(config: Any, loaded: Any, metadata: Metadata, *, by_slice: bool = False) -> Weights | None:
    """Digest this rank's share of the weight files; None, with a warning, if they may not be what was loaded.

    `loaded` is the model in memory, if it is at hand.
    """
    start = time.monotonic()
    draft_loading = getattr(config.speculative_config, "draft_load_config", None) or config.load_config
    drafts = [(model, draft_loading) for model in versions.draft_models(config)]
    try:
        patterns = getattr(loaded, "allow_patterns_overrides", None) or ()
        if getattr(loaded, "secondary_weights", None) or any("/" in pattern for pattern in patterns):
            raise ValueError(f"{type(loaded).__name__} loads some from other folders")
        models = [(config.model_config, config.load_config), *drafts]
        found = [_weights_of(model, loading, config, metadata, by_slice) for model, loading in models]
    except (OSError, ValueError) as error:
        weight_files.warn_of_unknown(error)
        return None
    log.info("Identified the weights in %.2f s.", time.monotonic() - start)
    if not by_slice:
        return Weights(digest(*map(bytes.fromhex, found)), {})
    slices = {f"{at} {name}": value for at, text in enumerate(found) for name, value in json.loads(text).items()}
    return Weights(b"", slices)


def _source(model: Any, loading: Any) -> str:
    """The folder, or the name on the Hub, that a loader reads. Only the loaders and options listed here are known."""
    name = loading.load_format
    if name not in _FOLDER_FORMATS | _STREAM_FORMATS:
        raise ValueError(f"kvkeep does not know which files the load format {name} reads")
    if options := sorted(set(loading.model_loader_extra_config or ()) - _IDLE_OPTIONS):
        raise ValueError(f"the loader's option {options[0]} may choose other files")
    if not (loader := _LOAD_FORMAT_TO_MODEL_LOADER[name]).__module__.startswith("vllm."):
        raise ValueError(f"a plugin's {loader.__name__} loads them")
    if model.model_weights and name not in _STREAM_FORMATS:
        raise ValueError(f"the load format {name} may not read {model.model_weights}")
    return str(model.model_weights or model.model)


def _started(config: Any) -> int:
    """vLLM names an instance by the time at which it was configured, and appends a replica's number under Ray."""
    if (digits := re.match(r"\d+", config.instance_id)) is None:
        raise ValueError(f"the instance id {config.instance_id} does not say when it started")
    return int(digits[0])


def _weights_of(model: Any, loading: Any, config: Any, metadata: Metadata, by_slice: bool) -> str:
    """This rank's share of one model's files, as it is remembered: a digest in hex, or the slices in JSON."""
    shares = config.parallel_config.local_world_size
    share = config.parallel_config.rank % shares
    if (source := Path(_source(model, loading))).exists():
        return weight_files.identify(source, share, shares, metadata, _started(config), by_slice=by_slice)
    return weight_files.identify(_snapshot(model, loading), share, shares, metadata, None, by_slice=by_slice)


def _snapshot(model: Any, loading: Any) -> Path:
    """The folder in the Hub's cache that vLLM has loaded from."""
    if model.model_weights:
        raise ValueError(f"{model.model_weights} is not a local folder")
    if vllm.envs.VLLM_USE_MODELSCOPE:
        raise ValueError("they come from ModelScope")
    revision = model.revision or getattr(model.hf_config, "_commit_hash", None)
    return weight_files.in_hub_cache(model.model, loading.download_dir, revision)


def setup_facts(
    config: Any, groups: Sequence[Sequence[LayerCache]], cuts: Sequence[Cut], *, is_named: bool
) -> dict[str, Any]:
    """The configuration, and for each layer its backend and how its bytes lie in a block.

    How the weights were loaded does not matter if they are named. With `cuts`, the groups are shares, and the
    facts are the same for all ranks of a pipeline stage, at any tensor-parallel size.
    """
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    layers = config.compilation_config.static_forward_context
    ranks = parallel.tensor_parallel_size
    if cuts:
        ranks, one_each = [[cut.group, cut.shares] for cut in cuts], dict(zip(each_share(cuts), groups, strict=True))
        groups = list(one_each.values())
    facts = {
        "vllm": versions.release(),
        "device": config.device_config.device_type,
        "config": model.hf_config.to_dict(),
        "model": [model.architecture, model.dtype, model.quantization, model.quantization_config, model.model_impl],
        "code": model.model_class_overrides,
        "window": model.disable_sliding_window,
        "length": model.max_model_len if length_matters(model.hf_text_config) else None,
        "loading": None if is_named else [config.load_config.load_format, config.load_config.ignore_patterns],
        "media": [getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS],
        "cache": [cache.cache_dtype, cache.kv_cache_dtype_skip_layers, cache.kv_cache_layout],
        "states": [cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype, vllm.envs.VLLM_SSM_CONV_STATE_LAYOUT],
        "lora": [getattr(config.lora_config, name, None) for name in ("target_modules", "enable_tower_connector_lora")],
        "parallel": [ranks, parallel.pipeline_parallel_size],
        "groups": [
            [
                (name, spell(spec, _RANK_FIELDS) if cuts else spec, _backend(layers.get(name)), *pages.geometry(view))
                for name, spec, view in group
            ]
            for group in groups
        ],
    }
    return facts | support.further_facts(config, groups)


def setup_digest(facts: dict[str, Any]) -> bytes:
    return digest(spell(facts, IDLE_FIELDS))


def setup_fields(facts: dict[str, Any]) -> dict[str, Any]:
    """The facts in plain values, under the names that an operator knows, and the likeliest cause of a change first."""
    facts = json.loads(spell(facts, IDLE_FIELDS))
    groups, kv_dtype = facts.pop("groups"), facts["cache"][0]
    fields = {
        "KV dtype": str(facts["model"][1] if kv_dtype == "auto" else kv_dtype).removeprefix("torch."),
        "attention backend": ", ".join(sorted({layer[2].rpartition(".")[2] for group in groups for layer in group})),
    }
    for name, value in facts.items():
        names = _FIELD_NAMES.get(name, name)
        fields |= {names: value} if isinstance(names, str) else dict(zip(names, value or (), strict=False))
    return fields | {"layers": digest(spell(groups))[:4].hex()}


def _backend(layer: Any) -> str:
    backend = layer.get_attn_backend() if layer is not None else None
    return f"{getattr(backend, '__module__', '')}.{getattr(backend, '__qualname__', '')}"
