"""The results of `status`, `verify` and `clear` as lines of text."""

import os
import textwrap
import time
from collections.abc import Iterator
from itertools import groupby

from kvkeep.host.sizes import format_size
from kvkeep.operations.clearing import Cleared
from kvkeep.operations.comparison import KeptNamespace
from kvkeep.operations.maintenance import DriveStatus, Status, Verification
from kvkeep.store.housekeeping.descriptions import show

_WIDTH = 110
_MOST_INNER_FIELDS = 4
"""A field with more keys than this, such as a configuration, is only named. Those that differ are always shown."""


def status_lines(found: Status) -> list[str]:
    lines = [_folder_line(drive) for drive in found.drives]
    if len(lines) > 1:
        lines.append(f"In all: {_amount(found.chunks, found.bytes)}.")
    if found.ram is not None:
        lines.append(f"In RAM, {_folder_line(found.ram)}")
    if found.models:
        lines += ["", f"{'Size':>10}  {'Chunks':>9}  {'Last saved':<16}  Model"]
    for kept in found.models:
        lines.append(f"{format_size(kept.bytes):>10}  {kept.chunks:>9,}  {_time(kept.last_saved)}  {_name(kept.model)}")
    for model, siblings in groupby(found.namespaces, lambda kept: kept.model):
        lines += ["", f"Namespaces of {_name(model)}:", *_namespace_lines(list(siblings))]
    notes = _newer(found.newer_format)
    if found.unmarked:
        notes.append(_unmarked(found.unmarked, "Kept"))
    if found.unreadable:
        notes.append(f"Unreadable: {found.unreadable:,}. `kvkeep verify --repair` removes them.")
    return lines + ["", *notes] * bool(notes)


def verified_lines(found: Verification, repair: bool) -> list[str]:
    lines = [f"{'Removed' if each.removed else 'Damaged'}: {each.path}: {each.cause}." for each in found.damage]
    folders = ", ".join(found.folders)
    lines.append(f"Checked {_amount(found.checked, found.bytes)} of {folders}: {found.damaged:,} damaged.")
    if found.sealed:
        rest = " --key-file checks the others for forgery." * (found.authentic < found.sealed)
        lines.append(f"Encrypted: {found.sealed:,}, of which {found.authentic:,} are proved authentic.{rest}")
    if any(not each.removed and each.path not in found.folders for each in found.damage):
        lines.append("Remove what remains by hand." if repair else "`kvkeep verify --repair` removes the damage.")
    return lines + _newer(found.newer_format)


def cleared_lines(cleared: Cleared) -> list[str]:
    verb = "Would remove" if cleared.dry_run else "Removed"
    lines = [f"{verb} {_amount(tier.chunks, tier.bytes)} from {tier.place}." for tier in cleared.tiers]
    lines += [f"{folder} does not exist." for folder in cleared.folders if not os.path.exists(folder)]
    if cleared.unmarked:
        lines.append(_unmarked(cleared.unmarked, "Left"))
    if cleared.other_key:
        lines.append(
            f"Left: {chunks(cleared.other_key)} under a key that was not given, whose tenants cannot be told. "
            "Run this again with their --key-file, or remove them by --namespace."
        )
    if not cleared.confirmed:
        lines.append("A running engine has not confirmed that it has forgotten. Run this again, or restart it.")
    return (lines or ["Removed nothing."]) + _newer(cleared.newer_format)


def chunks(count: int) -> str:
    return f"{count:,} chunk{'s' * (count != 1)}"


def _namespace_lines(siblings: list[KeptNamespace]) -> list[str]:
    lines = []
    for kept in siblings:
        sizes = [f"{_amount(kept.chunks, kept.bytes)} on disk"] * bool(kept.chunks)
        sizes += [f"{format_size(kept.ram_bytes)} in RAM"] * bool(kept.ram_bytes)
        lines.append(f"  {kept.id}  {', '.join(sizes)}; last used {_time(kept.last_used)}")
        lines += [f"    differs in {name}: {show(value)}" for name, value in kept.differs_in.items()]
    if described := next((kept for kept in siblings if kept.fields), None):
        text = f"{'In common' if siblings[1:] else 'Fields'}: {'; '.join(_common_fields(described))}."
        lines += textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="    ")
    return lines


def _common_fields(kept: KeptNamespace) -> Iterator[str]:
    common = (item for item in kept.fields.items() if item[0] not in kept.differs_in and item[1] not in (None, [], {}))
    for outer, inner in groupby(common, lambda item: item[0].partition(".")[0]):
        parts = [f"{name}: {show(value)}" for name, value in inner]
        yield from parts if len(parts) <= _MOST_INNER_FIELDS else [f"{outer}: {len(parts)} keys"]


def _folder_line(drive: DriveStatus) -> str:
    if drive.problem:
        return drive.problem
    cap = "" if drive.cap is None else f"; its cap is {format_size(drive.cap)}"
    absent = "" if os.path.exists(drive.folder) else ", and does not exist yet"
    return f"{drive.folder} keeps {_amount(drive.chunks, drive.bytes)}{cap}{absent}."


def _unmarked(count: int, verb: str) -> str:
    return (
        f"{verb}: {chunks(count)} from the first release, with no tenant's mark and no namespace. "
        "`kvkeep clear --unmarked` removes them, for all tenants."
    )


def _amount(count: int, size: int) -> str:
    return f"{chunks(count)} ({format_size(size)})" if count else "nothing"


def _time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _name(model: str) -> str:
    return model or "(no name)"


def _newer(count: int) -> list[str]:
    return [f"Written by a newer kvkeep, and left alone: {count:,}."] if count else []
