"""`kvkeep plan`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def plan(
    trace: Annotated[Path, typer.Argument(help="Requests in Mooncake's JSONL format, plain or gzipped.")],
    blocks: Annotated[
        str | None, typer.Option(metavar="N,N", help="Cache sizes in blocks. Default: 1000,2000,5000,10000,20000.")
    ] = None,
    sizes: Annotated[
        str | None, typer.Option(metavar="SIZE,SIZE", help="Cache sizes in bytes, for --model. Default: 4GiB to 4TiB.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="A model's name, folder or config.json. No weights are read.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Of the KV: float32, bfloat16, float16, fp8. Default: the model's."),
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="P,P", help="Any of lru, arc, adaptive, optimal. Default: all.")
    ] = None,
    block_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Tokens in a block. Default: what the trace says, or 512.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw hit rate against size: PNG, SVG or PDF.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Replay a trace at several cache sizes, to see how much RAM and disk would pay."""
    from kvkeep.cli.plan import Question, answer

    answer(Question(trace, blocks, sizes, model, dtype, policy, block_tokens, plot), as_json)
