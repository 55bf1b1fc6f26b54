"""`kvkeep batch`: answer a file of requests."""

import json
import time
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvkeep.cli.console import MistakeError, ProgressMeter, stderr, write
from kvkeep.cli.flags import Device, Dtype, Model, with_settings
from kvkeep.cli.inputs import Line, read_requests
from kvkeep.errors import UnsupportedError, explaining_extras

if TYPE_CHECKING:
    from kvkeep.engine.engine import Completion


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

    def submit(line: Line) -> "Completion | str":
        if isinstance(request := line.request, str):
            return request
        try:
            tokens = tokenize(tokenizer, request.prompt or [message.model_dump() for message in request.messages or ()])
            return engine.submit(tokens, request.max_new_tokens or max_new_tokens)
        except ValueError as error:
            return str(error)

    waiting = deque(lines)
    started: deque[tuple[Line, Completion | str]] = deque()
    with engine, ProgressMeter("Requests") as meter:
        printer = _Printer(tokenizer, len(lines), meter)
        while waiting or started:
            while waiting and engine.pending < 2 * max_batch_size:
                line = waiting.popleft()
                started.append((line, submit(line)))
                if isinstance(problem := started[-1][1], str):
                    printer.refuse(line, problem)
            printer.advance(sum(completion.finish_reason is not None for completion in engine.step()))
            while started and (isinstance(outcome := started[0][1], str) or outcome.finish_reason):
                printer.show(*started.popleft())
    stderr.print(printer.summary())
    if printer.refused:
        raise typer.Exit(2)


class _Printer:
    """Prints each line's result and the progress, and keeps the totals for the summary."""

    def __init__(self, tokenizer: Any, total: int, meter: ProgressMeter) -> None:
        self.refused = 0
        self._tokenizer = tokenizer
        self._total = total
        self._done = self._read = self._reused = self._written = 0
        self._start = time.monotonic()
        self._meter = meter

    def refuse(self, line: Line, problem: str) -> None:
        self.refused += 1
        stderr.print(f"kvkeep: line {line.number}: {' '.join(problem.split())}")
        self.advance(1)

    def advance(self, requests: int) -> None:
        self._done += requests
        self._meter(self._done, self._total)

    def show(self, line: Line, outcome: "Completion | str") -> None:
        result: dict[str, Any] = {"line": line.number, "id": line.id}
        if isinstance(outcome, str):
            result["error"] = outcome
        else:
            result["text"] = self._tokenizer.decode(outcome.token_ids, skip_special_tokens=True)
            result["prompt_tokens"], result["cached_tokens"] = outcome.prompt_tokens, outcome.cached_tokens
            result["miss"] = outcome.miss
            result["new_tokens"], result["finish_reason"] = len(outcome.token_ids), outcome.finish_reason
            self._read += outcome.prompt_tokens
            self._reused += outcome.cached_tokens
            self._written += len(outcome.token_ids)
        with self._meter.hidden():
            write(json.dumps(result) + "\n")

    def summary(self) -> str:
        return (
            f"Answered {self._total - self.refused:,} of {self._total:,} requests in "
            f"{time.monotonic() - self._start:.1f} s: reused {self._reused:,} of {self._read:,} prompt tokens, "
            f"and generated {self._written:,}."
        )
