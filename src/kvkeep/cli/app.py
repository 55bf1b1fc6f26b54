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

Model = Annotated[str, typer.Argument(help="A model's name on the Hugging Face Hub, or its folder.")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16 or float16. auto: float32 on a CPU, else the model's own.")]
Device = Annotated[str, typer.Option(help="A torch device. auto: the accelerator, if there is one.")]


@app.callback()
def kvkeep() -> None:
    """Compute a prompt's KV cache once, and keep it in RAM and on disk for later requests."""


@app.command()
def run(
    context: typer.Context,
    model: Model,
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    file: Annotated[list[Path] | None, typer.Option(help="A text file to put before the prompt. Repeatable.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    dtype: Dtype = "auto",
    device: Device = "auto",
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
def batch(
    context: typer.Context,
    model: Model,
    requests: Annotated[
        Path, typer.Argument(help="JSON lines, each with a prompt or messages, and optionally id and max_new_tokens.")
    ],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer, where a line gives none.")] = 256,
    dtype: Dtype = "auto",
    device: Device = "auto",
    device_size: Annotated[str, typer.Option(metavar="SIZE", help="Device memory for KV pages.")] = "auto",
    max_batch_size: Annotated[int, typer.Option(min=1, help="Requests in one step.")] = 8,
    kv_dtype: Annotated[str, typer.Option(help="fp8 halves 16-bit KV, and changes the answers a little.")] = "auto",
    ram: Ram = None,
    disk: Disk = None,
    disk_size: DiskSize = None,
    policy: Policy = None,
    chunk_tokens: ChunkTokens = None,
    timeout: Timeout = None,
) -> None:
    """Answer many requests greedily, in batches, and print one JSON line for each, in their order."""
    from kvkeep.cli.requests import read_requests

    settings = checked_settings(context)
    lines = read_requests(requests)
    with explaining_extras():
        from kvkeep.cli.batch import answer_all
    options = {"device_size": device_size, "max_batch_size": max_batch_size, "kv_dtype": kv_dtype, **settings}
    if not answer_all(model, lines, max_new_tokens=max_new_tokens, dtype=dtype, device=device, options=options):
        raise typer.Exit(2)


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
