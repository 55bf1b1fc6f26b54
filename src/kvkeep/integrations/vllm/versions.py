"""What differs between the versions of vLLM. Importing this needs no vLLM."""

from typing import Any

VLLM_VERSION = "0.33"


def release() -> str:
    """The version as it enters the namespace."""
    import vllm

    return str(vllm.__version__)


def skips_reading(request: Any) -> bool:
    """Whether a request must compute its whole prompt, as one that asks for the prompt's log-probabilities does."""
    return bool(request.skip_reading_prefix_cache)


def draft_models(config: Any) -> list[Any]:
    """The configuration of a draft model whose layers have their KV in the same blocks, if there is one."""
    drafting = config.speculative_config
    has_layers = drafting is not None and (drafting.use_eagle() or drafting.uses_draft_model())
    return [drafting.draft_model_config] if has_layers else []
