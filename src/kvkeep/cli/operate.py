"""`kvkeep status`, `verify`, `clear` and `doctor`: print the results of `kvkeep.operations`."""

import json
import os
from dataclasses import asdict
from typing import Annotated, Any

import typer

from kvkeep import operations
from kvkeep.cli import wording
from kvkeep.cli.console import MistakeError, ProgressMeter, printable, stderr, write
from kvkeep.cli.flags import Json, with_settings
from kvkeep.settings import load_settings


@with_settings("disk", "ram_folder")
def status(settings: dict[str, Any], as_json: Json = False) -> None:
    """Show what is kept, by model and namespace, and how one model's namespaces differ."""
    with ProgressMeter("Reading records") as meter:
        found = operations.status(progress=meter, **settings)
    _show(asdict(found), wording.status_lines(found), as_json)


@with_settings("disk", "key_file")
def verify(
    settings: dict[str, Any],
    repair: Annotated[bool, typer.Option("--repair", help="Remove what is damaged.")] = False,
    as_json: Json = False,
) -> None:
    """Check every record in the disk tier. The exit status is 1 if damage remains."""
    with ProgressMeter("Checking records") as meter:
        found = operations.verify(repair=repair, progress=meter, **settings)
    _show(asdict(found), wording.verified_lines(found, repair), as_json)
    if not found.sound:
        raise typer.Exit(1)


@with_settings("disk", "ram_folder", "pool", "key_file")
def clear(
    settings: dict[str, Any],
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model, as status names it.")] = None,
    salt: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Only the tenant with this salt.")] = None,
    namespace: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this one, from status.")] = None,
    older_than: Annotated[str | None, typer.Option(metavar="DURATION", help="Only what was saved earlier.")] = None,
    unmarked: Annotated[bool, typer.Option("--unmarked", help="Only the records of the first release.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and remove nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: Json = False,
) -> None:
    """Remove records from the disks, from RAM, and with --pool from the pool.

    Running engines that use the folders forget them too. The exit status is 1 if some may remain.
    """
    meter = ProgressMeter("Records")

    def confirm(folder: str, chunks: int) -> bool:
        meter.close()
        what = printable(f"{wording.chunks(chunks)} from {folder}")
        if not os.isatty(0):
            raise MistakeError(f"this would remove {what}, and there is no terminal to ask on. Add --yes")
        stderr.print(f"Remove {what}? [y/N] ", end="")
        try:
            return input().strip().lower() in ("y", "yes")
        except EOFError:
            return False

    with meter:
        cleared = operations.clear(
            model,
            salt=list(map(os.fsencode, salt)) if salt else None,
            namespace=namespace or None,
            older_than=older_than,
            unmarked=unmarked,
            with_pool=settings["pool"] is not None,
            dry_run=dry_run,
            confirm=None if yes else confirm,
            progress=meter,
            **settings,
        )
    lines = wording.cleared_lines(cleared)
    if salt and not cleared.chunks and any(text != text.strip() for text in salt):
        lines.append("The salt starts or ends with white space, which counts as part of it.")
    if salt and settings["pool"] is None and load_settings(**settings).pool:
        lines.append("The pool is left as it is. Name it with --pool to erase there too.")
    _show(asdict(cleared), lines, as_json)
    if cleared.other_key or not cleared.confirmed:
        raise typer.Exit(1)


@with_settings()
def doctor(settings: dict[str, Any], as_json: Json = False) -> None:
    """Check memory, pinning, the copier, the disk, the pool and versions. The exit status is 1 on a problem."""
    findings = operations.doctor(**settings)
    width = max(len(finding.name) for finding in findings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.level:<7}  {finding.name:<{width}}  {finding.detail}")
        if finding.fix:
            lines.append(f"{'':<7}  {'':<{width}}  Fix: {finding.fix}")
    healthy = all(finding.level != "problem" for finding in findings)
    _show({"ok": healthy, "findings": [asdict(finding) for finding in findings]}, lines, as_json)
    if not healthy:
        raise typer.Exit(1)


def _show(fields: dict[str, Any], lines: list[str], as_json: bool) -> None:
    write("".join(f"{line}\n" for line in ([json.dumps(fields)] if as_json else map(printable, lines))))
