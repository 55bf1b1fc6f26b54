"""The arguments that give SGLang the linker. This needs no SGLang."""

import json
from typing import Any

from kvkeep.errors import SettingsError
from kvkeep.integrations.engine_settings import engine_settings, printed_settings
from kvkeep.settings import Settings


def sglang_settings(**extra: Any) -> Settings:
    """The settings in the linker's extra configuration."""
    settings = engine_settings(**extra)
    if settings.kv_shards is not None:
        raise SettingsError("kv_shards: under SGLang, only engines of one tensor-parallel size share KV. Example: off")
    return settings


def server_arguments(**explicit: Any) -> dict[str, Any]:
    """Keywords for `sglang.Engine`. They hold every setting, so the server's environment changes none."""
    return {
        "enable_unified_cache_external_linker": True,
        "unified_cache_external_linker_backend": "dynamic",
        "unified_cache_external_linker_config": {
            "linker": "KVKeepLinker",
            "linker_module_path": "kvkeep",
            "prefetch_policy": "wait_complete",  # kvkeep's own deadlines end each wait.
            "linker_extra_config": printed_settings(sglang_settings(**explicit), "SGLang"),
        },
    }


def as_flags(arguments: dict[str, Any]) -> str:
    """The same for `sglang serve $(...)`. No value has a character on which the shell splits or expands it."""
    flags = []
    for name, value in arguments.items():
        flag = f"--{name.replace('_', '-')}"
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        escaped = text.translate({ord(character): f"\\u{ord(character):04x}" for character in " *?"})
        flags.append(flag if value is True else f"{flag}={escaped}")
    return " ".join(flags)
