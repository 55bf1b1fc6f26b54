"""What differs between the versions of vLLM. Importing this needs no vLLM.

A difference is told by its feature, not by the version's number, so that builds between releases work too.
"""

import dataclasses
import re
from typing import Any, NamedTuple

OLDEST, NEWEST = (0, 33), (0, 36)
"""The first and the last release that kvkeep is tested with."""
TESTED = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
LATER_HOOKS = {"supports_lookahead_block_hashes"}
"""The connector's hooks that the oldest release lacks."""

_RELEASE = re.compile(r"(\d+\.\d+)\.\d+(?:\.\d+|\.post\d+)?(\+.*)?")


class Kind(NamedTuple):
    """A kind of cache: the class that says what it retains, and the dataclass with its parameters."""

    cls: type
    params: Any


def minor(version: str) -> tuple[int, int] | None:
    """The first two numbers of a version. A build from a checkout without tags has none that mean anything."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match and not version.startswith("0.1.dev") else None


def is_tested(version: str) -> bool:
    return OLDEST <= (minor(version) or (0, 0)) <= NEWEST


def release() -> str:
    """The version as it enters the namespace. Patch releases share one name, and prereleases have their own."""
    import vllm

    match = _RELEASE.fullmatch(vllm.__version__)
    return f"{match[1]}.0{match[2] or ''}" if match else str(vllm.__version__)


def skips_reading(request: Any) -> bool:
    """Whether a request must compute its whole prompt, as one that asks for the prompt's log-probabilities does."""
    if hasattr(request, "skip_reading_external_kv"):  # Since 0.34.
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def draft_models(config: Any) -> list[Any]:
    """The configuration of a draft model, whose layers have their KV in the same blocks, if there is one."""
    drafting = config.speculative_config
    if drafting is None or drafting.draft_model_config is None:
        return []
    return [] if drafting.draft_model_config is drafting.target_model_config else [drafting.draft_model_config]


def block_size(group: Any) -> int:
    return int(group.block_size if _has_manager(group) else group.kv_cache_spec.block_size)


def is_prefix_cacheable(group: Any) -> bool:
    return bool(group.prefix_cacheable if _has_manager(group) else group.kv_cache_spec.prefix_cacheable)


def layer_specs(group: Any) -> dict[str, Any]:
    """A group's layers on this pipeline stage, with their specs."""
    if _has_manager(group):
        return dict(group.kv_cache_specs)
    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: by_layer.get(name, group.kv_cache_spec) for name in group.layer_names}


def kinds(group: Any) -> list[Kind]:
    """What a group's layers retain: since 0.35 its manager says so, and before that each layer's spec."""
    if _has_manager(group):
        return [Kind(group.manager_cls, group.manager_config.params)]
    specs = getattr(group.kv_cache_spec, "kv_cache_specs", None) or {"": group.kv_cache_spec}
    return [Kind(type(spec), spec) for spec in specs.values()]


def chosen_params(group: Any) -> set[str]:
    """The parameters of a group's manager that are not at their defaults."""
    if not _has_manager(group):
        return set()
    params = group.manager_config.params
    return {field.name for field in dataclasses.fields(params) if getattr(params, field.name) != field.default}


def keeps_states(params: Any) -> bool:
    """Whether a Mamba group keeps states at the ends of blocks."""
    if hasattr(params, "mamba_cache_mode"):
        return bool(params.mamba_cache_mode == "align")
    return bool(params.enable_prefix_caching)


def _has_manager(group: Any) -> bool:
    return hasattr(group, "manager_config")
