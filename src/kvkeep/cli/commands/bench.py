"""`kvkeep bench`."""

from typing import Annotated, Any

import typer

from kvkeep.bench.geometries import DEFAULT_GEOMETRY, GEOMETRIES
from kvkeep.cli.commands.generate import Device
from kvkeep.cli.console import MistakeError
from kvkeep.cli.flags import with_settings
from kvkeep.errors import explaining_extras
from kvkeep.host.sizes import format_size, parse_size

app = typer.Typer()


@app.command()
@with_settings("disk", "pool", "policy", "chunk_tokens", "copier")
def bench(
    settings: dict[str, Any],
    geometry: Annotated[
        str, typer.Option(metavar="NAME", help=f"The shape of the pages: {', '.join(GEOMETRIES)}.")
    ] = DEFAULT_GEOMETRY,
    device: Device = "auto",
    size: Annotated[
        str, typer.Option("--size", metavar="SIZE", help="Bytes in each pass. auto: far more than the caches hold.")
    ] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the table.")] = False,
) -> None:
    """Time each hop of the store beside this machine's limit. It works in a scratch folder, and keeps nothing.

    A pool is measured only if --pool names it, since that takes up to 512 MiB of its room.
    """
    settings["pool"] = settings["pool"] or "off"
    geometry = geometry.strip().lower()
    if geometry not in GEOMETRIES:
        raise MistakeError(f"--geometry: {geometry!r} is not one of {', '.join(GEOMETRIES)}")
    chosen_size = _size(size, GEOMETRIES[geometry].groups[0].page_bytes)
    with explaining_extras():
        from kvkeep.cli.bench import report
    report(geometry, device=device, size=chosen_size, as_json=as_json, settings=settings)


def _size(text: str, page_bytes: int) -> int | None:
    if text.strip().lower() == "auto":
        return None
    try:
        size = parse_size(text)
    except ValueError as error:
        raise MistakeError(f"--size: {error}. Example: 512MiB") from None
    if size < page_bytes:
        raise MistakeError(f"--size: {text!r} is less than one page of {format_size(page_bytes)}. Example: 512MiB")
    return size
