"""Print what `kvkeep bench` measures."""

import json
import signal
from typing import Any

from kvkeep.bench.geometries import GEOMETRIES
from kvkeep.bench.hop import BenchError, Hop
from kvkeep.bench.run import default_size, measure
from kvkeep.cli.console import MistakeError, stderr, write
from kvkeep.cli.models import choose_device
from kvkeep.devices.copiers import choose_path
from kvkeep.host.sizes import format_size
from kvkeep.settings import load_settings

_ROW = "{:<22} {:>6}  {:<13} {:>6}  {:>5}  {:<12} {}\n"


def report(geometry: str, *, device: str, size: int | None, as_json: bool, settings: dict[str, Any]) -> None:
    """The table grows as the hops are measured."""
    where = choose_device(device)
    path = choose_path(where, load_settings(**settings).copier)
    size = size or default_size(where)
    stderr.print(f"Moving {format_size(size)} of {geometry} pages on {where}. This takes about a minute.")
    hops: list[Hop] = []
    on_term = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the scratch folder goes then too.
    try:
        for hop in measure(GEOMETRIES[geometry], where, size, **settings):
            if not as_json:
                heading = _ROW.format("Hop", "GB/s", "Least-most", "Limit", "Share", "Target", "The limit is")
                write(_row(hop) if hops else heading + _row(hop))
            hops.append(hop)
    except BenchError as error:
        raise MistakeError(str(error)) from None
    finally:
        signal.signal(signal.SIGTERM, on_term)
    if as_json:
        whole = {
            "geometry": geometry,
            "device": str(where),
            "bytes": size,
            "copier": path.name,
            "copier_detail": path.detail,
        }
        whole["results"] = [_fields(hop) for hop in hops if not hop.is_separate]
        whole["separate_results"] = [_fields(hop) for hop in hops if hop.is_separate]
        write(json.dumps(whole) + "\n")
    else:
        write(f"Copier: {path.name} ({path.detail}). Separate: each segment is an allocation of its own.\n")


def _row(hop: Hop) -> str:
    target = "" if hop.target is None else f"{hop.target:.0%} {'met' if hop.share >= hop.target else 'missed'}"
    spread = f"{min(hop.rates):.2f}-{max(hop.rates):.2f}"
    return _ROW.format(
        hop.name + "_separate" * hop.is_separate,
        f"{hop.gb_s:.2f}",
        spread,
        f"{hop.limit_gb_s:.2f}",
        f"{hop.share:.0%}",
        target,
        hop.limit,
    )


def _fields(hop: Hop) -> dict[str, object]:
    return {
        "name": hop.name,
        "gb_s": hop.gb_s,
        "limit_gb_s": hop.limit_gb_s,
        "share": hop.share,
        "target": hop.target,
        "limit": hop.limit,
        "rounds_gb_s": hop.rates,
        "limit_rounds_gb_s": hop.limits,
    }
