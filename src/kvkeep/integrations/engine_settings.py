"""The settings as they pass through a server's own configuration."""

import logging
import os
import tempfile
from typing import Any
from urllib.parse import quote

import platformdirs

from kvkeep.core.digests import digest
from kvkeep.errors import SettingsError
from kvkeep.host.pool_url import PoolUrl
from kvkeep.settings import Settings, load_settings

log = logging.getLogger("kvkeep")


def engine_settings(**explicit: Any) -> Settings:
    """A server has no disk tier unless a folder is named."""
    settings = load_settings(**explicit)
    return settings if settings.disk is not None else settings.model_copy(update={"disk": "off"})


def printed_settings(settings: Settings, engine: str) -> dict[str, Any]:
    """Every setting as a JSON value that the engine may log."""
    for folder in settings.folders:
        if folder.is_file():
            raise SettingsError(f"disk: {folder} is not a folder. Example: /mnt/nvme/kv")
    texts: dict[str, object] = {
        name: str(getattr(settings, name) or "off") for name in ("ram_folder", "key_file", "trace", "weights_id")
    }
    texts["disk"] = list(map(str, settings.disk)) if isinstance(settings.disk, tuple) else str(settings.disk)
    texts |= {"pool": _loggable(settings.pool, engine), "kv_shards": settings.kv_shards or "off"}
    texts["max_age"] = settings.max_age or "off"
    values = {name: "auto" if value is None else value for name, value in dict(settings, **texts).items()}
    # A bare number below 1 MiB would be refused as a size.
    values.update({name: f"{values[name]}B" for name in ("ram", "disk_size") if values[name] not in ("auto", 0)})
    return values


def _loggable(url: PoolUrl | None, engine: str) -> str:
    """An engine prints its configuration in its log, so a password goes into a file that only this user can read."""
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
            f"pool: {engine} would log its password, and {path} cannot be written ({error.strerror}). "
            "Example: valkey://host?password_file=/run/secrets/pool"
        ) from None
    log.warning("%s logs its configuration, so the pool's password is in %s instead.", engine, path)
    server, _, query = url.text.rpartition("@")[2].partition("?")
    options = "&".join(filter(None, [query, f"password_file={quote(str(path))}"]))
    return f"{url.scheme}://{quote(url.user, safe='') + ':@' if url.user else ''}{server}?{options}"
