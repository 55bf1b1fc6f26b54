"""The connector's configuration. This needs no vLLM."""

from typing import Any

from kvkeep.errors import SettingsError
from kvkeep.settings import Settings, load_settings


def vllm_settings(**explicit: Any) -> Settings:
    """Under vLLM there is no disk tier unless a folder is named."""
    settings = load_settings(**explicit)
    return settings if settings.disk is not None else settings.model_copy(update={"disk": "off"})


def transfer_config(**explicit: Any) -> dict[str, Any]:
    """The value for `--kv-transfer-config`. It holds every setting, so the server's environment changes none."""
    settings = vllm_settings(**explicit)
    if settings.folder is not None and settings.folder.is_file():
        raise SettingsError(f"disk: {settings.folder} is not a folder. Example: /mnt/nvme/kv")
    texts = {"disk": str(settings.disk), "trace": str(settings.trace or "off")}
    values = {name: "auto" if value is None else value for name, value in dict(settings, **texts).items()}
    # A bare number below 1 MiB would be refused as a size.
    values.update({name: f"{values[name]}B" for name in ("ram", "disk_size") if values[name] not in ("auto", 0)})
    return {
        "kv_connector": "KVKeepConnector",
        "kv_connector_module_path": "kvkeep",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": values,
    }
