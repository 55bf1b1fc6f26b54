"""How each version of vLLM builds what the rig needs."""

import dataclasses
import inspect
from importlib.util import find_spec

from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

HAS_MANAGERS = hasattr(specs, "KVCacheGroup")
"""Since 0.35 a layer has a spec and a manager, where before it had a spec of its manager's kind."""
DESCRIBE = "get_kv_cache_config" if HAS_MANAGERS else "get_kv_cache_spec"
STATS = {"collect_stats" if HAS_MANAGERS else "log_stats": True}
V1Runner = None
if find_spec("vllm.v1.worker.kv_connector_model_runner_mixin"):
    from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin as V1Runner  # noqa: F401


def layer(kind, spec="AttentionSpec", params=None, **fields):
    """A layer's cache. `kind` is the name of its manager, less "Manager", and `params` are the manager's."""
    if HAS_MANAGERS:
        return getattr(managers, f"{kind}Manager").layer_config(getattr(specs, spec)(**fields), **(params or {}))
    if spec == "AttentionSpec":
        spec = f"{kind}Spec"
    elif kind == "SlidingWindow":
        spec = "SlidingWindowMLASpec"
    return getattr(specs, spec)(**fields, **(params or {}))


def mamba(keeps_states=True, **fields):
    params = (
        {"enable_prefix_caching": keeps_states}
        if HAS_MANAGERS
        else {"mamba_cache_mode": "align" if keeps_states else "none"}
    )
    return layer("Mamba", "MambaSpec", params, **fields)


def spec_of(layer):
    return layer.spec if HAS_MANAGERS else layer


def disguised(layer, kind):
    """The same layer, with a spec or a manager of another class."""
    if issubclass(kind, managers.SingleTypeKVCacheManager):
        return dataclasses.replace(layer, manager_config=specs.ManagerConfig(kind, _blank(kind.Params)))
    spec = _blank(kind)
    vars(spec).update(vars(spec_of(layer)))
    return dataclasses.replace(layer, spec=spec) if HAS_MANAGERS else spec


def _blank(kind):
    blank = object.__new__(kind)
    for field in dataclasses.fields(kind):
        object.__setattr__(blank, field.name, 16 if field.default is dataclasses.MISSING else field.default)
    return blank


def group(names, layer):
    if HAS_MANAGERS:
        return specs.KVCacheGroup(dict.fromkeys(names, layer.spec), layer.manager_config, layer.spec.block_size)
    return specs.KVCacheGroupSpec(names, layer)


def cache_config(blocks, groups, **fields):
    config = specs.KVCacheConfig(blocks, [], groups, **fields)
    if "needs_kv_cache_zeroing" in {field.name for field in dataclasses.fields(config)}:
        config.needs_kv_cache_zeroing = config.has_mamba_layers
    return config


def prepare(config, has_mamba):
    if not HAS_MANAGERS:
        config.cache_config.mamba_cache_mode = "align" if has_mamba else "none"
        managers.register_all_kvcache_specs(config)


def plan(config, layers):
    """vLLM's own groups and tensors for these layers, as its scheduler and its worker get them."""
    given = config, [layers], [1 << 34], planning.get_global_kv_cache_groups(config, [layers])
    if hasattr(planning, "plan_kv_cache"):
        for_scheduler, for_workers = planning.plan_kv_cache(*given)
        return for_scheduler, for_workers[0]
    for_workers = planning.get_kv_cache_configs(*given)
    return kv_cache_utils.generate_scheduler_kv_cache_config(for_workers), for_workers[0]


def step_output(names, sampled, connector_output):
    fields = {field.name for field in dataclasses.fields(ModelRunnerOutput)}
    index = {"req_id_to_index": {name: at for at, name in enumerate(names)}} if "req_id_to_index" in fields else {}
    return ModelRunnerOutput(names, sampled_token_ids=sampled, kv_connector_output=connector_output, **index)


def hooks(config, cache_config, caches):
    """The V2 runner's side of a connector."""
    if "kv_cache_config" in inspect.signature(ActiveKVConnector).parameters:
        return ActiveKVConnector(config, cache_config, caches, None)
    return ActiveKVConnector(config, caches)
