"""The connector's configuration. This needs no vLLM."""

import json
import logging
from typing import Any

from kvkeep.errors import SettingsError
from kvkeep.integrations.engine_settings import engine_settings, printed_settings
from kvkeep.settings import Settings

log = logging.getLogger("kvkeep")

NAME = "KVKeepConnector"
_ROLES = ("kv_both", "kv_producer", "kv_consumer")
_EXTRA = "kv_connector_extra_config"
_EXAMPLE = """Example: '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'"""


def vllm_settings(**extra: Any) -> Settings:
    """The settings in the connector's extra configuration."""
    return engine_settings(**{name: value for name, value in extra.items() if name != "role"})


def own_role(transfer: Any) -> str:
    """kvkeep's role. Under any `kv_role` but `kv_producer`, vLLM lets clients send embeddings in place of media.

    So the printed configuration always has that one, and kvkeep's own role among the extras.
    """
    role = transfer.kv_role
    return str(transfer.kv_connector_extra_config.get("role", role) if role == "kv_producer" else role)


def warn_of_embeddings(config: Any) -> None:
    """A configuration with another `kv_role` still works. vLLM has acted on that before it makes a connector."""
    transfer, media = config.kv_transfer_config, config.model_config.multimodal_config
    if transfer.kv_connector == NAME and transfer.is_kv_consumer and getattr(media, "enable_mm_embeds", False):
        log.warning(
            "With kv_role=%s, vLLM accepts embeddings from clients, and a malformed one stops the engine. "
            "The configuration that `kvkeep vllm-config` prints leaves them off.",
            transfer.kv_role,
        )


def check_role(role: str, settings: Settings) -> None:
    if role not in _ROLES:
        raise SettingsError(f"role: {role!r} is not kv_both, kv_producer or kv_consumer")
    if role != "kv_both" and not (settings.pool or settings.folders or settings.ram_folder):
        raise SettingsError(f"pool: a {role} needs one to hand KV over. Example: valkey://host:6379")


def insist_on_recompute(config: Any) -> None:
    """Make vLLM recompute after a failed load. It reads that policy just after it has made its connector."""
    if config.kv_transfer_config.kv_load_failure_policy != "recompute":
        log.warning("Using kv_load_failure_policy=recompute: a fault in a cache must not fail a request.")
        config.kv_transfer_config.kv_load_failure_policy = "recompute"


def transfer_config(role: str = "kv_both", **explicit: Any) -> dict[str, Any]:
    """The value for `--kv-transfer-config`. It holds every setting, so the server's environment changes none."""
    settings = vllm_settings(**explicit)
    check_role(role, settings)
    return {
        "kv_connector": NAME,
        "kv_connector_module_path": "kvkeep",
        "kv_role": "kv_producer",
        "kv_load_failure_policy": "recompute",
        _EXTRA: {"role": role, **printed_settings(settings, "vLLM")},
    }


def combine(text: str, own: dict[str, Any]) -> dict[str, Any]:
    """A `MultiConnector` of the connector in `text`, or of its children, and then kvkeep.

    The first child with a hit loads it, and a prefill instance has more of a prompt than a cache. vLLM reads the role
    and the engine's id from the outer configuration, so that has the other connector's.
    """
    try:
        other = _connector(json.loads(text))
    except (json.JSONDecodeError, RecursionError) as error:
        raise SettingsError(f"--with: this is not JSON ({error}). {_EXAMPLE}") from None
    outer = {name: value for name, value in other.items() if name != "kv_connector_module_path"}
    children = [*_children(other), own]
    return outer | {
        "kv_connector": "MultiConnector",
        "kv_load_failure_policy": "recompute",
        _EXTRA: {"connectors": children},
    }


def _children(connector: dict[str, Any]) -> list[dict[str, Any]]:
    """vLLM hands each child the outer `engine_id`, and fails if the child has one too."""
    if connector["kv_connector"] != "MultiConnector":
        return [{name: value for name, value in connector.items() if name != "engine_id"}]
    listed = connector.get(_EXTRA, {}).get("connectors")
    if not isinstance(listed, list) or not listed:
        raise SettingsError(f"--with: its MultiConnector has no list of connectors in {_EXTRA}. {_EXAMPLE}")
    return [child for member in listed for child in _children(_connector(member))]


def _connector(value: object) -> dict[str, Any]:
    if not isinstance(value, dict) or not isinstance(name := value.get("kv_connector"), str) or not name:
        raise SettingsError(f"--with: a connector is a JSON object with a name in kv_connector. {_EXAMPLE}")
    if name == NAME:
        raise SettingsError(f"--with: it must not hold kvkeep itself. {_EXAMPLE}")
    if value.get("kv_role") not in _ROLES:
        raise SettingsError(f"--with: the kv_role of {name} must be kv_both, kv_producer or kv_consumer. {_EXAMPLE}")
    if not isinstance(value.get(_EXTRA, {}), dict):
        raise SettingsError(f"--with: the {_EXTRA} of {name} must be a JSON object. {_EXAMPLE}")
    return value
