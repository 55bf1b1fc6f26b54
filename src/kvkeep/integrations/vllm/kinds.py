"""vLLM's kinds of cache, and what each needs to continue. What is unknown is refused by name.

A class counts by its exact name, since a subclass may keep or attend to other tokens.
"""

from typing import Any

from kvkeep.core.retention import Full, Local, Retention, State, Window
from kvkeep.errors import UnsupportedError
from kvkeep.integrations.vllm import versions

_FULL = {"FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager"}
_WINDOWS = {"SlidingWindowSpec", "SlidingWindowMLASpec", "SlidingWindowManager", "DFlashSlidingWindowManager"}
_LOCAL = {"ChunkedLocalAttentionSpec", "ChunkedLocalAttentionManager"}
_STATES = {"MambaSpec", "MambaManager"}
_RINGS = {"CircularBufferSpec", "CircularBufferManager"}
_FORMATS = {"AttentionSpec", "NVFP4AttentionSpec", "SelfAddressedMLASpec", "SdsaCoreSpec", "SdsaIndexerSpec"}
"""Specs that only say how a page is laid out."""
KNOWN = _FULL | _WINDOWS | _LOCAL | _STATES | _RINGS | _FORMATS

REFUSED = {
    "CrossAttention": "it holds the encoder's output, which is no prefix of the prompt",
    "EncoderOnlyAttention": "its attention is not causal",
    "HiddenStateCache": "it holds hidden states for another connector to export",
    "HiSparse": "vLLM moves its pages between the host and the device itself",
    "RSWA": "a token's KV depends on whether it was part of the prompt or of the reply",
    "SinkFullAttention": "vLLM keeps its sinks in blocks that it also gives to requests",
}
"""By the start of a class's name, the reason."""

_PARAMS = {
    *("sliding_window", "extra_retained_tokens", "bounded_replay", "rebuilt_by_replay", "same_step_hits"),
    *("num_speculative_tokens", "max_in_flight_steps", "num_lookahead_tokens", "attention_chunk_size"),
    *("enable_prefix_caching", "num_speculative_blocks", "num_prefill_checkpoint_blocks"),
    *("prefill_checkpoint_alignment", "prefill_chunk_alignment"),
}


def retention(group: Any) -> Retention | None:
    """What a group needs to continue; None if vLLM itself rebuilds it after a hit."""
    kinds = versions.kinds(group)
    for cls in (*(kind.cls for kind in kinds), *map(type, versions.layer_specs(group).values())):
        _check_class(cls)
    names = " and ".join(sorted({kind.cls.__name__ for kind in kinds}))
    if unknown := versions.chosen_params(group) - _PARAMS:
        raise UnsupportedError(f"kvkeep does not support {names} with {min(unknown)}, which it does not know")
    if group.host_resident or not group.enable_kv_transfer:
        raise UnsupportedError(f"kvkeep cannot reach the cache of {group.layer_names[:1]}: it is not for transfer")
    if not versions.is_prefix_cacheable(group):
        if all(kind.cls.__name__ in _RINGS | _WINDOWS for kind in kinds):
            return None
        raise UnsupportedError(f"kvkeep does not support {names} where vLLM keeps it out of its prefix cache")
    found = {_retention(kind.cls.__name__, kind.params) for kind in kinds}
    if len(found) > 1:
        raise UnsupportedError(f"kvkeep does not support a cache group that mixes {found}")
    return found.pop()


def _check_class(cls: type) -> None:
    if cls.__name__ not in KNOWN or not cls.__module__.startswith("vllm."):
        reasons = (reason for start, reason in REFUSED.items() if cls.__name__.startswith(start))
        reason = next(reasons, f"it is not known what this class of {cls.__module__} retains")
        raise UnsupportedError(f"kvkeep does not support the cache kind {cls.__name__}: {reason}")


def _retention(name: str, params: Any) -> Retention:
    if getattr(params, "non_causal", False):
        raise UnsupportedError(f"kvkeep does not support {name} with non_causal attention")
    if name in _FULL:
        return Full()
    if name in _WINDOWS:
        return Window(params.sliding_window + params.extra_retained_tokens)
    if name in _LOCAL:
        return Local(params.attention_chunk_size)
    if name not in _STATES:
        raise UnsupportedError(f"kvkeep does not support the cache kind {name} in vLLM's prefix cache")
    if not versions.keeps_states(params):
        raise UnsupportedError(
            f"kvkeep does not support {name} with mamba_cache_mode={getattr(params, 'mamba_cache_mode', 'none')}, "
            "which keeps no states at block boundaries; use --enable-prefix-caching"
        )
    return State()
