"""`kvkeep plan`: replay a trace, and show the hit rates as a table, as JSON or as a plot."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvkeep.cli.console import MistakeError, ProgressMeter, write
from kvkeep.cli.flags import Json
from kvkeep.errors import UnsupportedError, explaining_extras
from kvkeep.host.sizes import format_size, parse_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from kvkeep.planner import Outcome, Trace
    from kvkeep.planner.kv_size import KvSize

log = logging.getLogger("kvkeep")

_BLOCKS = "1000,2000,5000,10000,20000"
_SIZES = "4GiB,16GiB,64GiB,256GiB,1TiB,4TiB"
_PICTURES = (".png", ".svg", ".pdf")
_MAX_TICKS = 8
_LEAST_REPLAYED = 0.9


def plan(
    trace: Annotated[Path, typer.Argument(help="Requests in Mooncake's JSONL format, plain or gzipped.")],
    blocks: Annotated[
        str | None, typer.Option(metavar="N,N", help=f"Cache sizes in blocks. Default: {_BLOCKS}.")
    ] = None,
    sizes: Annotated[
        str | None, typer.Option(metavar="SIZE,SIZE", help="Cache sizes in bytes. Default: 4GiB to 4TiB.")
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
    as_json: Json = False,
) -> None:
    """Replay a trace at several cache sizes, to see how much RAM and disk would pay."""
    from kvkeep.planner import Trace, TraceError, replay

    if blocks is not None and sizes is not None:
        raise MistakeError("give --blocks or --sizes, not both")
    if dtype is not None and model is None:
        raise MistakeError("--dtype needs --model, which decides the bytes in a block")
    figure = None if plot is None else _new_figure(plot)  # Before the replay, which may take minutes.
    policies = _policies(policy)
    counts, capacities = _blocks(blocks), _sizes(sizes)
    try:
        with Trace(trace, block_tokens) as opened:
            size, labels = _kv_size(opened, model, dtype), {}
            if size is not None:
                room = max(size.room(opened.block_tokens), 1)
                if blocks is None and min(capacities) < room:
                    raise MistakeError(f"--sizes: one block of this model takes {format_size(room)}")
                capacities = capacities if blocks is None else [count * room for count in counts]
                labels = {capacity // room: format_size(capacity) for capacity in capacities}
            elif sizes is not None:
                raise MistakeError("--sizes needs --model, which decides the bytes in a block")
            outcomes = replay(_with_progress(opened), labels or counts, policies)
    except (TraceError, UnsupportedError) as error:
        raise MistakeError(str(error)) from None
    if opened.replayed_tokens < _LEAST_REPLAYED * opened.tokens:
        log.warning(
            "The rates are for the %.0f%% of the prompts' tokens that fill whole blocks. A store also reuses parts of "
            "blocks this large: record a trace with the trace setting, and give no --block-tokens.",
            100 * opened.replayed_tokens // opened.tokens,
        )
    write((_json(opened, outcomes, size) if as_json else _table(opened, outcomes, size, labels)) + "\n")
    if figure is not None and plot is not None:
        _draw(figure, outcomes, trace.name, opened.block_tokens, labels)
        try:
            figure.savefig(plot)
        except OSError as error:
            raise MistakeError(f"--plot: cannot write {plot}: {error.strerror}") from None


def _kv_size(trace: "Trace", model: str | None, dtype: str | None) -> "KvSize | None":
    """That of `model`, or else of the one that recorded the trace."""
    from kvkeep.planner.kv_size import kv_size

    if model is None:
        return trace.kv_size
    size, tokens = kv_size(model, dtype), trace.block_tokens
    if trace.kv_size is not None and trace.kv_size.room(tokens) != size.room(tokens):
        log.warning(
            "A block took %s in the store that recorded this trace, and takes %s by --model. To plan for that store, "
            "leave --model out.",
            *(format_size(each.room(tokens)) for each in (trace.kv_size, size)),
        )
    return size


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()] or [""]


def _policies(text: str | None) -> Sequence[str]:
    from kvkeep.planner.replay import NAMES

    names = NAMES if text is None else _items(text.lower())
    for name in names:
        if name not in NAMES:
            raise MistakeError(f"--policy: {name!r} is not one of {', '.join(NAMES)}")
    return names


def _blocks(text: str | None) -> list[int]:
    items = _items(_BLOCKS if text is None else text)
    for item in items:
        if not re.fullmatch(r"[1-9][0-9]{0,9}", item.replace("_", "")):
            raise MistakeError(
                f"--blocks: {item!r} is not a count such as 1000,5000. For bytes, use --sizes and --model"
            )
    return [int(item.replace("_", "")) for item in items]


def _sizes(text: str | None) -> list[int]:
    try:
        return [parse_size(item) for item in _items(_SIZES if text is None else text)]
    except ValueError as error:
        raise MistakeError(f"--sizes: {error}. Example: 8GiB,64GiB") from None


def _with_progress(trace: "Trace") -> Iterator[list[int]]:
    with ProgressMeter("Bytes replayed" if trace.size else "Requests replayed") as meter:
        for chain in trace:
            if not trace.requests % 64:
                meter(*((trace.position, trace.size) if trace.size else (trace.requests, trace.requests)))
            yield chain


def _json(trace: "Trace", outcomes: Sequence["Outcome"], size: "KvSize | None") -> str:
    results = [
        {
            "policy": outcome.policy,
            "blocks": outcome.blocks,
            "bytes": size and size.room(trace.block_tokens) * outcome.blocks,
            "hit_rate": outcome.hit_rate,
            "tokens_saved": outcome.hits * trace.block_tokens,
        }
        for outcome in outcomes
    ]
    totals = {"requests": trace.requests, "prompt_tokens": trace.tokens}
    sizes = {"block_bytes": size and size.token_bytes * trace.block_tokens, "state_bytes": size and size.state_bytes}
    return json.dumps({**totals, "block_tokens": trace.block_tokens, **sizes, "results": results})


def _table(trace: "Trace", outcomes: Sequence["Outcome"], size: "KvSize | None", labels: dict[int, str]) -> str:
    rows = [["Size" if size else "", "Blocks", "Policy", "Hit rate", "Prefill tokens saved"]]
    for outcome in sorted(outcomes, key=lambda outcome: outcome.blocks):
        label = labels.get(outcome.blocks, "")
        saved = outcome.hits * trace.block_tokens
        rows.append([label, f"{outcome.blocks:,}", outcome.policy, f"{outcome.hit_rate:.2%}", f"{saved:,}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True) if width) for row in rows]
    block = f"{trace.block_tokens:,} tokens" + (f", or {format_size(size.room(trace.block_tokens))}" if size else "")
    block += " with its share of the recurrent states" if size and size.state_bytes else ""
    return "\n".join([f"{trace.requests:,} requests, {trace.tokens:,} prompt tokens. A block is {block}.", "", *lines])


def _new_figure(path: Path) -> "Figure":
    if path.suffix.lower() not in _PICTURES:
        raise MistakeError(f"--plot: {path} must end in one of {', '.join(_PICTURES)}")
    if not path.parent.is_dir():
        raise MistakeError(f"--plot: there is no folder {path.parent}")
    with explaining_extras():
        from matplotlib.figure import Figure
    return Figure(figsize=(7, 4.4), dpi=150, layout="constrained")


def _draw(
    figure: "Figure", outcomes: Sequence["Outcome"], title: str, block_tokens: int, labels: dict[int, str]
) -> None:
    """Plot hit rate against size. `labels` names each count of blocks in bytes, or is empty."""
    from kvkeep.planner.replay import NAMES, OPTIMAL

    axes = figure.subplots()
    for colour, policy in reversed(list(enumerate(NAMES))):
        if points := sorted((each.blocks, 100 * each.hit_rate) for each in outcomes if each.policy == policy):
            style = ("--", "grey") if policy == OPTIMAL else ("-", f"C{colour}")
            axes.plot(*zip(*points, strict=True), marker="o", ms=4, ls=style[0], color=style[1], label=policy)
    sizes = sorted({each.blocks for each in outcomes})
    ticks = sizes[:: -(-len(sizes) // _MAX_TICKS)]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [labels[size] if labels else f"{size:,}" for size in ticks])
    axes.minorticks_off()
    axes.set_xlabel("Cache size" if labels else f"Cache size, in blocks of {block_tokens:,} tokens")
    axes.set_ylabel("Hit rate, % of prompt blocks")
    axes.set_ylim(bottom=0)
    axes.set_title(title.encode(errors="replace").decode(), parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
