"""`kvkeep status`, `verify`, `clear` and `doctor`: print the results of `kvkeep.operations`."""

import json
import os
import time
from dataclasses import asdict
from typing import Annotated, Any

import typer

from kvkeep import operations
from kvkeep.cli.console import MistakeError, ProgressMeter, printable, stderr, write
from kvkeep.cli.flags import Json, with_settings
from kvkeep.host.sizes import format_size
from kvkeep.operations.maintenance import DriveStatus


@with_settings("disk")
def status(settings: dict[str, Any], as_json: Json = False) -> None:
    """Show what the disk tier keeps, by model."""
    with ProgressMeter("Reading records") as meter:
        found = operations.status(progress=meter, **settings)
    lines = [_drive_line(drive) for drive in found.drives]
    if len(lines) > 1:
        lines.append(f"In all: {_amount(found.chunks, found.bytes)}.")
    if found.models:
        lines += ["", f"{'Size':>10}  {'Chunks':>9}  {'Last saved':<16}  Model"]
    for kept in found.models:
        saved = time.strftime("%Y-%m-%d %H:%M", time.localtime(kept.last_saved))
        lines.append(f"{format_size(kept.bytes):>10}  {kept.chunks:>9,}  {saved}  {kept.model or '(no name)'}")
    if found.unreadable:
        lines.append(f"Unreadable: {found.unreadable:,}. `kvkeep verify --repair` removes them.")
    _show(asdict(found), lines + _newer(found.newer_format), as_json)


@with_settings("disk")
def verify(
    settings: dict[str, Any],
    repair: Annotated[bool, typer.Option("--repair", help="Remove what is damaged.")] = False,
    as_json: Json = False,
) -> None:
    """Check every record in the disk tier. The exit status is 1 if damage remains."""
    with ProgressMeter("Checking records") as meter:
        found = operations.verify(repair=repair, progress=meter, **settings)
    lines = [f"{'Removed' if each.removed else 'Damaged'}: {each.path}: {each.cause}." for each in found.damage]
    folders = ", ".join(found.folders)
    lines.append(f"Checked {_amount(found.checked, found.bytes)} of {folders}: {found.damaged:,} damaged.")
    if any(not each.removed and each.path not in found.folders for each in found.damage):
        lines.append("Remove what remains by hand." if repair else "`kvkeep verify --repair` removes the damage.")
    _show(asdict(found), lines + _newer(found.newer_format), as_json)
    if not found.sound:
        raise typer.Exit(1)


@with_settings("disk")
def clear(
    settings: dict[str, Any],
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model, as status names it.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: Json = False,
) -> None:
    """Remove the disk tier's records. Other files in its folder stay, and so does its cap."""
    meter = ProgressMeter("Records")

    def confirm(folder: str, chunks: int) -> bool:
        meter.close()
        what = printable(f"{_chunks(chunks)} from {folder}")
        if not os.isatty(0):
            raise MistakeError(f"this would remove {what}, and there is no terminal to ask on. Add --yes")
        stderr.print(f"Remove {what}? [y/N] ", end="")
        try:
            return input().strip().lower() in ("y", "yes")
        except EOFError:
            return False

    with meter:
        cleared = operations.clear(model, confirm=None if yes else confirm, progress=meter, **settings)
    folders = ", ".join(cleared.folders)
    _show(asdict(cleared), [f"Removed {_amount(cleared.chunks, cleared.bytes)} from {folders}."], as_json)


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


def _drive_line(drive: DriveStatus) -> str:
    if drive.problem:
        return drive.problem
    cap = "" if drive.cap is None else f"; its cap is {format_size(drive.cap)}"
    absent = "" if os.path.exists(drive.folder) else ", and does not exist yet"
    return f"{drive.folder} keeps {_amount(drive.chunks, drive.bytes)}{cap}{absent}."


def _chunks(count: int) -> str:
    return f"{count:,} chunk{'s' * (count != 1)}"


def _amount(chunks: int, size: int) -> str:
    return f"{_chunks(chunks)} ({format_size(size)})" if chunks else "nothing"


def _newer(count: int) -> list[str]:
    return [f"Written by a newer kvkeep, and left alone: {count:,}."] if count else []
