"""Read the arguments of `kvkeep plan`, show its progress, and print its results."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvkeep.cli.console import MistakeError, write
from kvkeep.cli.progress import Meter
from kvkeep.errors import UnsupportedError
from kvkeep.host.sizes import format_size, parse_size
from kvkeep.planner import Outcome, Trace, TraceError, plot, replay, token_bytes
from kvkeep.planner.replay import NAMES

_BLOCKS = "1000,2000,5000,10000,20000"
_SIZES = "4GiB,16GiB,64GiB,256GiB,1TiB,4TiB"
_PICTURES = (".png", ".svg", ".pdf")
"""Where standard error is no terminal, a plain line this often replaces the bar."""


@dataclass(frozen=True)
class Question:
    trace: Path
    blocks: str | None
    sizes: str | None
    model: str | None
    dtype: str | None
    policy: str | None
    block_tokens: int | None
    plot: Path | None


def answer(question: Question, as_json: bool) -> None:
    _check(question)
    policies = _policies(question.policy)
    in_bytes = question.model is not None and question.blocks is None
    amounts = _sizes(question.sizes) if in_bytes else _blocks(question.blocks)
    try:
        with Trace(question.trace, question.block_tokens) as trace:
            block_bytes, labels = None, {}
            if question.model is not None:
                block_bytes = token_bytes(question.model, question.dtype) * trace.block_tokens
                if in_bytes and min(amounts) < block_bytes:
                    raise MistakeError(f"--sizes: one block of this model takes {format_size(block_bytes)}")
                sizes = amounts if in_bytes else [amount * block_bytes for amount in amounts]
                labels = {size // block_bytes: format_size(size) for size in sizes}
            outcomes = replay(_with_progress(trace), labels or amounts, policies)
    except (TraceError, UnsupportedError) as error:
        raise MistakeError(str(error)) from None
    write((_json(trace, outcomes, block_bytes) if as_json else _table(trace, outcomes, block_bytes, labels)) + "\n")
    if question.plot is not None:
        try:
            plot.draw(outcomes, question.plot, question.trace.name, trace.block_tokens, labels)
        except OSError as error:
            raise MistakeError(f"--plot: cannot write {question.plot}: {error.strerror}") from None


def _check(question: Question) -> None:
    """Find mistakes before the replay, which may take minutes."""
    if question.blocks is not None and question.sizes is not None:
        raise MistakeError("give --blocks or --sizes, not both")
    for flag, value in (("--sizes", question.sizes), ("--dtype", question.dtype)):
        if value is not None and question.model is None:
            raise MistakeError(f"{flag} needs --model, which decides the bytes in a block")
    if question.plot is not None:
        if question.plot.suffix.lower() not in _PICTURES:
            raise MistakeError(f"--plot: {question.plot} must end in one of {', '.join(_PICTURES)}")
        if not question.plot.parent.is_dir():
            raise MistakeError(f"--plot: there is no folder {question.plot.parent}")
        plot.new_figure()


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()] or [""]


def _policies(text: str | None) -> Sequence[str]:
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


def _with_progress(trace: Trace) -> Iterator[list[int]]:
    with Meter("Bytes replayed" if trace.size else "Requests replayed") as meter:
        for chain in trace:
            if not trace.requests % 64:
                meter(*((trace.position, trace.size) if trace.size else (trace.requests, trace.requests)))
            yield chain


def _json(trace: Trace, outcomes: Sequence[Outcome], block_bytes: int | None) -> str:
    results = [
        {
            "policy": outcome.policy,
            "blocks": outcome.blocks,
            "bytes": block_bytes and block_bytes * outcome.blocks,
            "hit_rate": outcome.hit_rate,
            "tokens_saved": outcome.hits * trace.block_tokens,
        }
        for outcome in outcomes
    ]
    totals = {"requests": trace.requests, "prompt_tokens": trace.tokens}
    return json.dumps({**totals, "block_tokens": trace.block_tokens, "block_bytes": block_bytes, "results": results})


def _table(trace: Trace, outcomes: Sequence[Outcome], block_bytes: int | None, labels: dict[int, str]) -> str:
    rows = [["Size" if block_bytes else "", "Blocks", "Policy", "Hit rate", "Prefill tokens saved"]]
    for outcome in sorted(outcomes, key=lambda outcome: outcome.blocks):
        size = labels.get(outcome.blocks, "")
        saved = outcome.hits * trace.block_tokens
        rows.append([size, f"{outcome.blocks:,}", outcome.policy, f"{outcome.hit_rate:.2%}", f"{saved:,}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True) if width) for row in rows]
    block = f"{trace.block_tokens:,} tokens" + (f", or {format_size(block_bytes)}" if block_bytes else "")
    return "\n".join([f"{trace.requests:,} requests, {trace.tokens:,} prompt tokens. A block is {block}.", "", *lines])
