"""`kvkeep prune`: enforce an age and a size on S3 or a shared folder."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from kvkeep.cli.console import ProgressMeter, write
from kvkeep.cli.flags import Json, with_settings
from kvkeep.host.sizes import format_size
from kvkeep.operations import pruning


@with_settings("pool")
def prune(
    settings: dict[str, Any],
    max_age: Annotated[
        str | None,
        typer.Option("--max-age", "--older-than", metavar="DURATION", help="Remove what is older, as in 7d."),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option("--max-size", "--size", metavar="SIZE", help="Remove the oldest until the rest fits in this."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: Json = False,
) -> None:
    """Remove old records from a pool on S3 or in a shared folder. It is safe beside running engines."""
    with ProgressMeter("Removing records") as meter:
        done = pruning.prune(max_age=max_age, max_size=max_size, dry_run=dry_run, progress=meter, **settings)
    verb = "Would remove" if dry_run else "Removed"
    gone = f"{done.chunks:,} of {done.chunks + done.kept_chunks:,} chunks ({format_size(done.bytes)})"
    files = f" Unfinished files that go with them: {done.abandoned:,}." if done.abandoned else ""
    line = f"{verb} {gone} from {done.pool}, leaving {format_size(done.kept_bytes)}.{files}"
    write(f"{json.dumps(asdict(done)) if as_json else line}\n")
