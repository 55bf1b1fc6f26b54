"""`kvkeep bench`."""

import typer

app = typer.Typer()
