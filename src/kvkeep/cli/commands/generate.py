"""`kvkeep run` and `kvkeep batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvkeep.cli.flags import with_settings
from kvkeep.errors import explaining_extras

app = typer.Typer()

Model = Annotated[str, typer.Argument(help="A model's name on the Hugging Face Hub, or its folder.")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16 or float16. auto: float32 on a CPU, else the model's own.")]
Device = Annotated[str, typer.Option(help="A torch device. auto: the accelerator, if there is one.")]


@app.command()
@with_settings()
def run(
    settings: dict[str, Any],
    model: Model,
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    file: Annotated[list[Path] | None, typer.Option(help="A text file to put before the prompt. Repeatable.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    dtype: Dtype = "auto",
    device: Device = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the answer.")] = False,
) -> None:
    """Stream a model's greedy answer, reusing the KV of any earlier run that started the same way."""
    from kvkeep.cli.texts import join_prompt

    text = join_prompt(file or [], prompt)
    with explaining_extras():
        from kvkeep.cli.run import answer
    answer(model, text, max_new_tokens=max_new_tokens, dtype=dtype, device=device, as_json=as_json, settings=settings)


@app.command()
@with_settings()
def batch(
    settings: dict[str, Any],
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
) -> None:
    """Answer many requests greedily, in batches, and print one JSON line for each, in their order."""
    from kvkeep.cli.requests import read_requests

    lines = read_requests(requests)
    with explaining_extras():
        from kvkeep.cli.batch import answer_all
    options = {"device_size": device_size, "max_batch_size": max_batch_size, "kv_dtype": kv_dtype, **settings}
    if not answer_all(model, lines, max_new_tokens=max_new_tokens, dtype=dtype, device=device, options=options):
        raise typer.Exit(2)
