"""`kvkeep bench`: measure the store, and print a table that grows as the hops are timed."""

import json
import signal
from typing import Annotated, Any

import typer

from kvkeep.bench.geometries import DEFAULT_GEOMETRY, GEOMETRIES
from kvkeep.bench.hop import BenchError, Hop
from kvkeep.cli.console import MistakeError, stderr, write
from kvkeep.cli.flags import Device, with_settings
from kvkeep.errors import explaining_extras
from kvkeep.host.sizes import format_size, parse_size
from kvkeep.settings import load_settings

_ROW = "{:<22} {:>6}  {:<13} {:>6}  {:>5}  {:<12} {}\n"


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
        from kvkeep.bench.suite import default_size, measure
        from kvkeep.cli.pretrained import choose_device
        from kvkeep.devices.copiers import choose_path

    where = choose_device(device)
    path = choose_path(where, load_settings(**settings).copier)
    pass_bytes = chosen_size or default_size(where)
    stderr.print(f"Moving {format_size(pass_bytes)} of {geometry} pages on {where}. This takes about a minute.")
    hops: list[Hop] = []
    on_term = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the scratch folder goes then too.
    try:
        for hop in measure(GEOMETRIES[geometry], where, pass_bytes, **settings):
            if not as_json:
                heading = _ROW.format("Hop", "GB/s", "Least-most", "Limit", "Share", "Target", "The limit is")
                write(_row(hop) if hops else heading + _row(hop))
            hops.append(hop)
    except BenchError as error:
        raise MistakeError(str(error)) from None
    finally:
        signal.signal(signal.SIGTERM, on_term)
    if as_json:
        report = {"geometry": geometry, "device": str(where), "bytes": pass_bytes}
        report |= {"copier": path.name, "copier_detail": path.detail}
        report["results"] = [_fields(hop) for hop in hops if not hop.is_separate]
        report["separate_results"] = [_fields(hop) for hop in hops if hop.is_separate]
        write(json.dumps(report) + "\n")
    else:
        write(f"Copier: {path.name} ({path.detail}). Separate: each segment is an allocation of its own.\n")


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


def _row(hop: Hop) -> str:
    target = "" if hop.target is None else f"{hop.target:.0%} {'met' if hop.share >= hop.target else 'missed'}"
    name, spread = hop.name + "_separate" * hop.is_separate, f"{min(hop.rates):.2f}-{max(hop.rates):.2f}"
    return _ROW.format(name, f"{hop.gb_s:.2f}", spread, f"{hop.limit_gb_s:.2f}", f"{hop.share:.0%}", target, hop.limit)


def _fields(hop: Hop) -> dict[str, object]:
    summary = {name: getattr(hop, name) for name in ("name", "gb_s", "limit_gb_s", "share", "target", "limit")}
    return {**summary, "rounds_gb_s": hop.rates, "limit_rounds_gb_s": hop.limits}
