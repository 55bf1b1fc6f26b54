"""The settings as flags. They are taken as text, so that one model checks them, wherever they come from."""

from typing import Annotated, Any

import typer

from kvkeep.settings import Settings, load_settings


def _flag(name: str, metavar: str) -> Any:
    return typer.Option(help=Settings.model_fields[name].description, metavar=metavar, show_default=False)


Ram = Annotated[str | None, _flag("ram", "SIZE")]
Disk = Annotated[str | None, _flag("disk", "FOLDER")]
DiskSize = Annotated[str | None, _flag("disk_size", "SIZE")]
Policy = Annotated[str | None, _flag("policy", "NAME")]
ChunkTokens = Annotated[str | None, _flag("chunk_tokens", "N")]
Timeout = Annotated[str | None, _flag("timeout", "SECONDS")]


def checked_settings(context: typer.Context) -> dict[str, Any]:
    """A command's settings as keywords. Mistakes show here, before any slow import."""
    settings = {name: context.params[name] for name in Settings.model_fields}
    load_settings(**settings)
    return settings
