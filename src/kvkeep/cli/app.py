"""The commands and their flags. Each command's own module is imported only when it runs, so `--help` is quick."""

import json
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvkeep.cli.console import MistakeError, log_to_stderr
from kvkeep.cli.flags import ChunkTokens, Disk, DiskSize, Policy, Ram, Timeout, checked_settings
from kvkeep.errors import SettingsError, explaining_extras

app = typer.Typer(add_completion=False, no_args_is_help=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def kvkeep() -> None:
    """Compute a prompt's KV cache once, and keep it in RAM and on disk for later requests."""


@app.command()
def run(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A model's name on the Hugging Face Hub, or its folder.")],
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    file: Annotated[list[Path] | None, typer.Option(help="A text file to put before the prompt. Repeatable.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    dtype: Annotated[
        str, typer.Option(help="float32, bfloat16 or float16. auto: float32 on a CPU, else the model's own.")
    ] = "auto",
    device: Annotated[str, typer.Option(help="A torch device. auto: the accelerator, if there is one.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the answer.")] = False,
    ram: Ram = None,
    disk: Disk = None,
    disk_size: DiskSize = None,
    policy: Policy = None,
    chunk_tokens: ChunkTokens = None,
    timeout: Timeout = None,
) -> None:
    """Stream a model's greedy answer, reusing the KV of any earlier run that started the same way."""
    from kvkeep.cli.texts import join_prompt

    settings = checked_settings(context)
    text = join_prompt(file or [], prompt)
    with explaining_extras():
        from kvkeep.cli.run import answer
    answer(model, text, max_new_tokens=max_new_tokens, dtype=dtype, device=device, as_json=as_json, settings=settings)


@app.command()
def vllm_config(
    context: typer.Context,
    ram: Ram = None,
    disk: Disk = None,
    disk_size: DiskSize = None,
    policy: Policy = None,
    chunk_tokens: ChunkTokens = None,
    timeout: Timeout = None,
) -> None:
    """Print the value for vLLM's --kv-transfer-config. Under vLLM, the disk tier is off unless --disk is given."""
    from kvkeep.integrations.vllm.config import transfer_config

    print(json.dumps(transfer_config(**checked_settings(context))))


def main() -> None:
    """A user's mistake is one line and exit status 2."""
    log_to_stderr(logging.getLogger("kvkeep"))
    try:
        sys.exit(app(prog_name="kvkeep", standalone_mode=False))
    except (MistakeError, SettingsError, ModuleNotFoundError) as error:
        message = str(error)
    except typer.TyperException as error:
        message = f"{error.format_message()} See kvkeep --help."
    print("kvkeep:", " ".join(message.split()), file=sys.stderr)
    sys.exit(2)
