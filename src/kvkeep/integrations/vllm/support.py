"""Read vLLM's set-up: its modes, and what its cache groups need to continue. What is unknown is refused by name."""

from typing import Any

import vllm
from vllm.v1 import kv_cache_interface as specs

from kvkeep.core.retention import Full, Retention, State, Window
from kvkeep.errors import UnsupportedError
from kvkeep.integrations.vllm.versions import VLLM_VERSION


def check_config(config: Any) -> None:
    if not vllm.__version__.startswith(f"{VLLM_VERSION}."):
        raise UnsupportedError(f"kvkeep supports vLLM {VLLM_VERSION}, and this is vLLM {vllm.__version__}")
    for mode in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(config.parallel_config, mode) > 1:
            raise UnsupportedError(f"kvkeep does not support context parallelism: {mode} must be 1")
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        raise UnsupportedError("kvkeep does not support external_launcher, where each rank would decide alone")
    model = config.model_config
    if not model.is_prefix_caching_supported and not config.cache_config.enable_prefix_caching:
        raise UnsupportedError(f"vLLM cannot resume {model.architecture} from a prefix, so kvkeep cannot either")


def layer_specs(group: Any) -> list[Any]:
    """The spec of each of a group's layers, or its one spec if it has no layers on this pipeline stage."""
    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return [by_layer.get(name, group.kv_cache_spec) for name in group.layer_names] or [
        next(iter(by_layer.values()), group.kv_cache_spec)
    ]


def retention(group: Any) -> Retention:
    if group.host_resident or not group.enable_kv_transfer:
        raise UnsupportedError(f"kvkeep cannot reach the cache of {group.layer_names[:1]}: it is not for transfer")
    kinds = {_retention(spec) for spec in layer_specs(group)}
    if len(kinds) > 1:
        raise UnsupportedError(f"kvkeep does not support a cache group that mixes {kinds}")
    return kinds.pop()


def _retention(spec: Any) -> Retention:
    """What a layer needs to continue, by its spec's exact type: a subclass may keep or attend to other tokens."""
    kind = type(spec)
    if getattr(spec, "non_causal", False):
        raise UnsupportedError(f"kvkeep does not support {kind.__name__} with non_causal attention")
    if kind in (specs.FullAttentionSpec, specs.MLAAttentionSpec):
        return Full()
    if kind is specs.SlidingWindowSpec:
        return Window(spec.sliding_window + spec.extra_retained_tokens)
    if kind is specs.MambaSpec:
        if spec.mamba_cache_mode != "align":
            raise UnsupportedError(
                f"kvkeep does not support MambaSpec with mamba_cache_mode={spec.mamba_cache_mode}, which keeps no "
                "states at block boundaries; use --enable-prefix-caching"
            )
        return State()
    raise UnsupportedError(f"kvkeep does not support the cache spec {kind.__name__}")
