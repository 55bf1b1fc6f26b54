"""`kvkeep batch`: answer a file of requests."""

import json
import time
from collections import deque
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from kvkeep.cli.console import MistakeError, stderr, write
from kvkeep.cli.models import choose_device, choose_dtype, load, tokenize
from kvkeep.cli.progress import Meter
from kvkeep.cli.requests import Ask, Line
from kvkeep.engine.engine import Completion, Engine
from kvkeep.errors import UnsupportedError


def answer_all(
    name: str, lines: list[Line], *, max_new_tokens: int, dtype: str, device: str, options: dict[str, Any]
) -> bool:
    """Returns whether every line was answered."""
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    tokenizer = load(AutoTokenizer, name)
    model = load(AutoModelForCausalLM, name, dtype=precision).to(place)
    try:
        engine = Engine(model, **options)
    except UnsupportedError as error:
        raise MistakeError(f"cannot run {name} on pages: {error}") from None
    waiting = deque(lines)
    started: deque[tuple[Line, Completion | str]] = deque()
    with engine, Meter("Requests") as meter:
        report = _Report(tokenizer, len(lines), meter)
        while waiting or started:
            while waiting and engine.pending < 2 * options["max_batch_size"]:
                line = waiting.popleft()
                started.append((line, _submit(engine, tokenizer, line.ask, max_new_tokens)))
                if isinstance(problem := started[-1][1], str):
                    report.refuse(line, problem)
            report.advance(sum(completion.finish_reason is not None for completion in engine.step()))
            while started and (isinstance(outcome := started[0][1], str) or outcome.finish_reason):
                report.show(*started.popleft())
    stderr.print(report.summary())
    return not report.refused


def _submit(engine: Engine, tokenizer: Any, ask: Ask | str, max_new_tokens: int) -> Completion | str:
    if isinstance(ask, str):
        return ask
    try:
        tokens = tokenize(tokenizer, ask.prompt or [message.model_dump() for message in ask.messages or ()])
        return engine.submit(tokens, ask.max_new_tokens or max_new_tokens)
    except ValueError as error:
        return str(error)


class _Report:
    """Results on standard output, and progress on standard error."""

    def __init__(self, tokenizer: Any, total: int, meter: Meter) -> None:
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

    def show(self, line: Line, outcome: Completion | str) -> None:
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
        with self._meter.aside():
            write(json.dumps(result) + "\n")

    def summary(self) -> str:
        return (
            f"Answered {self._total - self.refused:,} of {self._total:,} requests in "
            f"{time.monotonic() - self._start:.1f} s: reused {self._reused:,} of {self._read:,} prompt tokens, "
            f"and generated {self._written:,}."
        )
