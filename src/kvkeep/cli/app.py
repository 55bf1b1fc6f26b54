"""The `kvkeep` program. A command imports its frameworks only when it runs, so that the program starts quickly."""

import json
import logging
import sys
from typing import Annotated, Any

import typer

from kvkeep.cli.batch.command import batch
from kvkeep.cli.bench import bench
from kvkeep.cli.console import LogHandler, MistakeError, printable
from kvkeep.cli.flags import with_settings
from kvkeep.cli.keygen import keygen
from kvkeep.cli.operate import clear, doctor, status, verify
from kvkeep.cli.plan import plan
from kvkeep.cli.prune import prune
from kvkeep.cli.run import run
from kvkeep.cli.warm.command import warm
from kvkeep.errors import SettingsError
from kvkeep.host.pool_url import without_passwords

_REFUSED = {"vllm-config": "kvkeep-vllm-config-failed", "sglang-config": "--kvkeep-sglang-config-failed"}
"""What these commands print after a mistake. Inside `$(...)` the shell ignores their exit status, and the engine
would take an empty value for no configuration."""


@with_settings()
def vllm_config(
    settings: dict[str, Any],
    role: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="kv_producer to only prefill, kv_consumer to decode what that has prefilled."
        ),
    ] = "kv_both",
    other: Annotated[
        str | None,
        typer.Option("--with", metavar="JSON", help="Another connector's --kv-transfer-config, to run beside kvkeep."),
    ] = None,
) -> None:
    """Print the value for vLLM's --kv-transfer-config. Under vLLM, the disk tier is off unless --disk is given."""
    from kvkeep.integrations.vllm.config import combine, transfer_config

    own = transfer_config(role, **settings)
    print(json.dumps(own if other is None else combine(other, own)))


@with_settings()
def sglang_config(
    settings: dict[str, Any],
    as_json: Annotated[bool, typer.Option("--json", help="Print the keywords for sglang.Engine instead.")] = False,
) -> None:
    """Print the flags for `sglang serve`. Under SGLang, the disk tier is off unless --disk is given."""
    from kvkeep.integrations.sglang.config import as_flags, server_arguments

    arguments = server_arguments(**settings)
    print(json.dumps(arguments) if as_json else as_flags(arguments))


app = typer.Typer(
    add_completion=False,
    no_args_is_help=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(run, batch, warm, vllm_config, sglang_config, plan, bench),
    *(status, verify, clear, prune, doctor, keygen),
):
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print("kvkeep", version("kvkeep"))
        raise typer.Exit


@app.callback()
def kvkeep(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compute a prompt's KV cache once, and keep it in RAM, on disk and in a shared pool for later requests."""


def main() -> None:
    """Run the program. A user's mistake ends it with one line and exit status 2."""
    log = logging.getLogger("kvkeep")
    log.addHandler(LogHandler())
    log.propagate = False
    try:
        sys.exit(app(prog_name="kvkeep", standalone_mode=False))
    except (MistakeError, SettingsError, ModuleNotFoundError) as error:
        message = str(error)
    except typer.TyperException as error:
        message = f"{error.format_message()} See kvkeep --help."
    print("kvkeep:", printable(" ".join(without_passwords(message).split())), file=sys.stderr)
    if refused := _REFUSED.get("".join(sys.argv[1:2])):
        print(refused)
    sys.exit(2)
