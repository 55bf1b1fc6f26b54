"""The `kvkeep` program."""

import logging
import sys

import typer

from kvkeep.cli.commands import bench, generate, operate, plan, vllm
from kvkeep.cli.console import MistakeError, log_to_stderr
from kvkeep.errors import SettingsError
from kvkeep.host.pool_url import without_passwords

app = typer.Typer(add_completion=False, no_args_is_help=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for commands in (generate, vllm, plan, bench, operate):
    app.add_typer(commands.app)


@app.callback()
def kvkeep() -> None:
    """Compute a prompt's KV cache once, and keep it in RAM, on disk and in a shared pool for later requests."""


def main() -> None:
    """A user's mistake is one line and exit status 2."""
    log_to_stderr(logging.getLogger("kvkeep"))
    try:
        sys.exit(app(prog_name="kvkeep", standalone_mode=False))
    except (MistakeError, SettingsError, ModuleNotFoundError) as error:
        message = str(error)
    except typer.TyperException as error:
        message = f"{error.format_message()} See kvkeep --help."
    print("kvkeep:", " ".join(without_passwords(message).split()), file=sys.stderr)
    sys.exit(2)
