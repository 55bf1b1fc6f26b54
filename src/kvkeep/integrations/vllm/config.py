"""The connector's configuration. This needs no vLLM."""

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


def vllm_settings(**explicit: Any) -> Settings:
    """The settings, with no disk tier unless a folder is named."""
    settings = load_settings(**explicit)
    return settings if settings.disk is not None else settings.model_copy(update={"disk": "off"})


def check_role(role: str, settings: Settings) -> None:
    if role not in ("kv_both", "kv_producer", "kv_consumer"):
        raise SettingsError(f"role: {role!r} is not kv_both, kv_producer or kv_consumer")
    if role != "kv_both" and settings.pool is None and settings.folder is None:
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
    if settings.folder is not None and settings.folder.is_file():
        raise SettingsError(f"disk: {settings.folder} is not a folder. Example: /mnt/nvme/kv")
    texts = {"disk": str(settings.disk), "pool": _loggable(settings.pool), "trace": str(settings.trace or "off")}
    values = {name: "auto" if value is None else value for name, value in dict(settings, **texts).items()}
    # A bare number below 1 MiB would be refused as a size.
    values.update({name: f"{values[name]}B" for name in ("ram", "disk_size") if values[name] not in ("auto", 0)})
    return {
        "kv_connector": "KVKeepConnector",
        "kv_connector_module_path": "kvkeep",
        "kv_role": role,
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": values,
    }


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
