"""`kvkeep status`, `verify`, `clear` and `doctor`."""

from typing import Annotated, Any

import typer

from kvkeep.cli.flags import with_settings

app = typer.Typer()

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command()
@with_settings("disk")
def status(settings: dict[str, Any], as_json: Json = False) -> None:
    """Show what the disk tier keeps, by model."""
    from kvkeep.cli.operate import show_status

    show_status(settings, as_json)


@app.command()
@with_settings("disk")
def verify(
    settings: dict[str, Any],
    repair: Annotated[bool, typer.Option("--repair", help="Remove what is damaged.")] = False,
    as_json: Json = False,
) -> None:
    """Check every record in the disk tier. The exit status is 1 if damage remains."""
    from kvkeep.cli.operate import show_verification

    if not show_verification(settings, repair, as_json):
        raise typer.Exit(1)


@app.command()
@with_settings("disk")
def clear(
    settings: dict[str, Any],
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model, as status names it.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: Json = False,
) -> None:
    """Remove the disk tier's records. Other files in its folder stay, and so does its cap."""
    from kvkeep.cli.operate import show_clearing

    show_clearing(settings, model, yes, as_json)


@app.command()
@with_settings()
def doctor(settings: dict[str, Any], as_json: Json = False) -> None:
    """Check memory, pinning, the copier, the disk, the pool and versions. The exit status is 1 on a problem."""
    from kvkeep.cli.operate import show_findings

    if not show_findings(settings, as_json):
        raise typer.Exit(1)
