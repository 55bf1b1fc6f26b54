"""The arguments and flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from kvkeep.settings import Settings, load_settings

Command = Callable[..., None]

Model = Annotated[str, typer.Argument(help="A model's name on the Hugging Face Hub, or its folder.")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16 or float16. auto: float32 on a CPU, else the model's own.")]
Device = Annotated[str, typer.Option(help="A torch device. auto: the accelerator, if there is one.")]
DeviceSize = Annotated[str, typer.Option(metavar="SIZE", help="Device memory for KV pages.")]
KVDtype = Annotated[str, typer.Option(help="fp8 halves 16-bit KV, and changes the answers a little.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_METAVARS = {
    "ram": "SIZE",
    "ram_folder": "FOLDER",
    "disk": "FOLDER",
    "disk_size": "SIZE",
    "pool": "URL",
    "key_file": "FILE",
    "max_age": "DURATION",
    "kv_shards": "N",
    "policy": "NAME",
    "chunk_tokens": "N",
    "timeout": "DURATION",
    "copier": "NAME",
    "trace": "FILE",
    "weights_id": "NAME",
}


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Give a command the flags of these settings, or of all. It gets them as keywords in its `settings` parameter.

    They are taken as text and checked by `Settings` before the command starts, and so before any slow import.
    """
    names = names or tuple(Settings.model_fields)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def checked(**arguments: Any) -> None:
            settings = {name: arguments.pop(name) for name in names}
            if "disk" in settings:
                settings["disk"] = _one_or_all(settings["disk"])
            load_settings(**settings)
            command(settings=settings, **arguments)

        own = [
            parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "settings"
        ]
        parameters = [*own, *map(_flag, names)]
        checked.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        checked.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return checked

    return decorate


def _one_or_all(values: list[str] | None) -> str | list[str] | None:
    return values[0] if values and len(values) == 1 else values or None


def _flag(name: str) -> inspect.Parameter:
    option = typer.Option(help=Settings.model_fields[name].description, metavar=_METAVARS[name], show_default=False)
    annotation = Annotated[list[str] | None, option] if name == "disk" else Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
