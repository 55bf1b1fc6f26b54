"""`kvkeep batch`: answer a file of requests."""

import json
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from kvkeep.cli.console import MistakeError, ProgressMeter, stderr, write
from kvkeep.cli.flags import Device, Dtype, Model, with_settings
from kvkeep.cli.inputs import Line, read_requests
from kvkeep.errors import UnsupportedError, explaining_extras

if TYPE_CHECKING:
    from kvkeep.engine.engine import Completion, Engine

Outcome: TypeAlias = "Completion | str"
"""A line's answer, or why it was refused."""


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
    lines = read_requests(requests)
    with explaining_extras():
        from kvkeep.cli.pretrained import Pretrained, tokenize
        from kvkeep.engine.engine import Engine

    pretrained = Pretrained(model, device, dtype)
    tokenizer, loaded = pretrained.tokenizer(), pretrained.model()
    options = {"device_size": device_size, "max_batch_size": max_batch_size, "kv_dtype": kv_dtype, **settings}
    try:
        engine = Engine(loaded, **options)
    except UnsupportedError as error:
        raise MistakeError(f"cannot run {model} on pages: {error}") from None

    def submit(line: Line) -> Outcome:
        if isinstance(request := line.request, str):
            return request
        try:
            tokens = tokenize(tokenizer, request.prompt or [message.model_dump() for message in request.messages or ()])
            return engine.submit(tokens, request.max_new_tokens or max_new_tokens)
        except ValueError as error:
            return str(error)

    start, totals = time.monotonic(), Counter[str]()
    with engine, ProgressMeter("Requests") as meter:
        for line, outcome in _outcomes(engine, lines, submit, 2 * max_batch_size, meter):
            result = _result(line, outcome, tokenizer)
            totals.update({name: result.get(name, 0) for name in ("prompt_tokens", "cached_tokens", "new_tokens")})
            totals["answered"] += "error" not in result
            with meter.hidden():
                write(json.dumps(result) + "\n")
    stderr.print(
        f"Answered {totals['answered']:,} of {len(lines):,} requests in {time.monotonic() - start:.1f} s: "
        f"reused {totals['cached_tokens']:,} of {totals['prompt_tokens']:,} prompt tokens, "
        f"and generated {totals['new_tokens']:,}."
    )
    if totals["answered"] < len(lines):
        raise typer.Exit(2)


def _outcomes(
    engine: "Engine", lines: list[Line], submit: Callable[[Line], Outcome], room: int, meter: ProgressMeter
) -> Iterator[tuple[Line, Outcome]]:
    """Keep up to `room` requests in the engine, and yield the outcomes in the order of the lines."""
    waiting = deque(lines)
    started: deque[tuple[Line, Outcome]] = deque()
    while waiting or started:
        while waiting and engine.pending < room:
            line = waiting.popleft()
            started.append((line, outcome := submit(line)))
            if isinstance(outcome, str):
                stderr.print(f"kvkeep: line {line.number}: {' '.join(outcome.split())}")
        engine.step()
        meter(len(lines) - len(waiting) - engine.pending, len(lines))
        while started and (isinstance(outcome := started[0][1], str) or outcome.finish_reason):
            yield started.popleft()


def _result(line: Line, outcome: Outcome, tokenizer: Any) -> dict[str, Any]:
    result = {"line": line.number, "id": line.id}
    if isinstance(outcome, str):
        return result | {"error": outcome}
    result["text"] = tokenizer.decode(outcome.token_ids, skip_special_tokens=True)
    result |= {"prompt_tokens": outcome.prompt_tokens, "cached_tokens": outcome.cached_tokens, "miss": outcome.miss}
    return result | {"new_tokens": len(outcome.token_ids), "finish_reason": outcome.finish_reason}
