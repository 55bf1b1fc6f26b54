"""The connector's configuration. This needs no vLLM."""

import json
import logging
import os
import tempfile
from typing import Any
from urllib.parse import quote

import platformdirs

from kvkeep.core.keys import digest
from kvkeep.errors import SettingsError
from kvkeep.host.pool_url import PoolUrl
from kvkeep.settings import Settings, load_settings

log = logging.getLogger("kvkeep")

NAME = "KVKeepConnector"
_ROLES = ("kv_both", "kv_producer", "kv_consumer")
_EXTRA = "kv_connector_extra_config"
_EXAMPLE = """Example: '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'"""


def vllm_settings(**extra: Any) -> Settings:
    """The settings in an extra configuration, with no disk tier unless a folder is named."""
    settings = load_settings(**{name: value for name, value in extra.items() if name != "role"})
    return settings if settings.disk is not None else settings.model_copy(update={"disk": "off"})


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
    for folder in settings.folders:
        if folder.is_file():
            raise SettingsError(f"disk: {folder} is not a folder. Example: /mnt/nvme/kv")
    texts: dict[str, object] = {
        name: str(getattr(settings, name) or "off") for name in ("ram_folder", "key_file", "trace", "weights_id")
    }
    texts["disk"] = list(map(str, settings.disk)) if isinstance(settings.disk, tuple) else str(settings.disk)
    texts |= {"pool": _loggable(settings.pool), "kv_shards": settings.kv_shards or "off"}
    values = {name: "auto" if value is None else value for name, value in dict(settings, **texts).items()}
    # A bare number below 1 MiB would be refused as a size.
    values.update({name: f"{values[name]}B" for name in ("ram", "disk_size") if values[name] not in ("auto", 0)})
    return {
        "kv_connector": NAME,
        "kv_connector_module_path": "kvkeep",
        "kv_role": "kv_producer",
        "kv_load_failure_policy": "recompute",
        _EXTRA: {"role": role, **values},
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


def _loggable(url: PoolUrl | None) -> str:
    """vLLM prints its configuration in its log, so a password goes into a file that only this user can read."""
    if url is None or not url.password:
        return url.text if url else "off"
    path = platformdirs.user_config_path("kvkeep") / f"pool-password-{digest(url.user, str(url))[:8].hex()}"
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(url.password)
        os.replace(file.name, path)
    except OSError as error:
        raise SettingsError(
            f"pool: vLLM would log its password, and {path} cannot be written ({error.strerror}). "
            "Example: valkey://host?password_file=/run/secrets/pool"
        ) from None
    log.warning("vLLM logs its configuration, so the pool's password is in %s instead.", path)
    server, _, query = url.text.rpartition("@")[2].partition("?")
    options = "&".join(filter(None, [query, f"password_file={quote(str(path))}"]))
    return f"{url.scheme}://{quote(url.user, safe='') + ':@' if url.user else ''}{server}?{options}"
