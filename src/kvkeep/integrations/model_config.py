"""What in a model's configuration decides its KV under a server."""

from typing import Any

IDLE_FIELDS = {"_name_or_path", "_commit_hash", "transformers_version"}
"""These only say where it came from."""
_FIXED_ROPES = {"default", "linear", "llama3", "yarn", "deepseek_yarn", "proportional"}


def length_matters(text_config: Any) -> bool:
    """Whether its kind of RoPE may be scaled by the longest length that the server allows."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    kinds = {part.get("rope_type", "default") for part in (rope, *rope.values()) if isinstance(part, dict)}
    return not kinds <= _FIXED_ROPES
