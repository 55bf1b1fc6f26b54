"""vLLM's modes that kvkeep refuses, and those that change the bytes without showing in a layer's spec."""

from collections.abc import Sequence
from typing import Any

from vllm.platforms import current_platform

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.vllm import contract, versions
from kvkeep.integrations.vllm.pages import LayerCache


def check_config(config: Any) -> None:
    contract.check()
    for mode in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(config.parallel_config, mode) > 1:
            raise UnsupportedError(f"kvkeep does not support context parallelism: {mode} must be 1")
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        raise UnsupportedError("kvkeep does not support external_launcher, where each rank would decide alone")
    model = config.model_config
    if not model.is_prefix_caching_supported and not config.cache_config.enable_prefix_caching:
        raise UnsupportedError(f"vLLM cannot resume {model.architecture} from a prefix, so kvkeep cannot either")
    layers = config.compilation_config.static_forward_context.values()
    for name in (str(config.scheduler_config.scheduler_cls), *(type(layer).__name__ for layer in layers)):
        if "PrefixLM" in name:
            raise UnsupportedError(f"kvkeep does not support {name}, whose attention to the prompt is non_causal")


def further_facts(config: Any, groups: Sequence[Sequence[LayerCache]]) -> dict[str, object]:
    """Facts for the namespace that most set-ups lack. Leaving them out there keeps stored records valid."""
    facts: dict[str, object] = {}
    dtypes = {getattr(layer.spec, "dtype", None) for layers in groups for layer in layers}
    # Specs call every kind of 8-bit value uint8, and ROCm calls its devices "cuda".
    if any(dtype is not None and dtype.itemsize == 1 for dtype in dtypes) and current_platform.is_fp8_fnuz():
        facts["fp8"] = "fnuz"
    if versions.minor(versions.release()) != versions.OLDEST:  # There, records know a drafter by its weights alone.
        for draft in versions.draft_models(config):
            facts["draft"] = [config.speculative_config.method, draft.hf_config.to_dict(), draft.quantization]
    return facts
