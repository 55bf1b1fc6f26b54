"""`kvkeep status`, `verify`, `clear` and `doctor`."""

import typer

app = typer.Typer()
