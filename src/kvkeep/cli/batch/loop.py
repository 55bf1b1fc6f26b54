"""Feed an engine from a stream of requests, with a bounded number of them in memory."""

import queue
import threading
from collections import deque
from collections.abc import Iterator

from kvkeep.cli.batch.choice import Choice, Served
from kvkeep.cli.batch.lines import Line
from kvkeep.cli.batch.requests import BatchRequest
from kvkeep.cli.batch.results import Answer
from kvkeep.cli.tokenizing import tokenize_request
from kvkeep.engine.engine import Completion

_MAX_HELD = 256
"""Answers that may wait for an earlier line's. At this many, no more lines are read."""


class Inbox:
    """The lines of a batch. If `ahead` is not 0, a thread reads that many ahead, so that a pipe holds up no answer."""

    def __init__(self, lines: Iterator[Line[BatchRequest]], ahead: int) -> None:
        self.has_ended = False
        self.error: Exception | None = None
        """What ended the lines early, if anything did."""
        self._lines = lines
        self._queue: queue.Queue[Line[BatchRequest] | None] | None = queue.Queue(ahead) if ahead else None
        if self._queue is not None:
            threading.Thread(target=self._read_ahead, args=(self._queue,), name="kvkeep-input", daemon=True).start()

    def take(self, seconds: float | None) -> Line[BatchRequest] | None:
        """The next line, or None at the end or if none comes in time."""
        try:
            line = self._read() if self._queue is None else self._queue.get(timeout=seconds)
        except queue.Empty:
            return None
        self.has_ended = line is None
        return line

    def _read(self) -> Line[BatchRequest] | None:
        try:
            return next(self._lines, None)
        except Exception as error:  # It is raised again once the lines before it have their answers.
            self.error = error
            return None

    def _read_ahead(self, lines: "queue.Queue[Line[BatchRequest] | None]") -> None:
        for line in iter(self._read, None):
            lines.put(line)
        lines.put(None)


class Loop:
    """Keeps up to `room` requests in the engine. Iterating yields, after each step, the answers that are due.

    Those in OpenAI's format are due once they are done, and those in kvkeep's own in the order of their lines.
    """

    def __init__(self, served: Served, inbox: Inbox, room: int) -> None:
        self.taken = 0
        self._served = served
        self._inbox = inbox
        self._room = room
        self._ordered: deque[Answer] = deque()
        self._unordered: list[Answer] = []
        self._running: dict[Completion, Answer] = {}

    @property
    def done(self) -> int:
        """The lines that have their answers, due or not."""
        return self.taken - len({*self._running.values()})

    def __iter__(self) -> Iterator[list[Answer]]:
        while not self._inbox.has_ended or self._ordered or self._unordered:
            self._fill()
            for completion in self._served.engine.step():
                if completion.finish_reason:
                    self._running.pop(completion, None)
                else:
                    choices = self._running[completion].choices
                    next(choice for choice in choices if choice.completion is completion).stop_if_due()
            due = [answer for answer in self._unordered if answer.is_done]
            self._unordered = [answer for answer in self._unordered if answer not in due]
            while self._ordered and self._ordered[0].is_done:
                due.append(self._ordered.popleft())
            yield due
        if self._inbox.error:
            raise self._inbox.error

    def _fill(self) -> None:
        while not self._inbox.has_ended and self._served.engine.pending < self._room:
            if (held := len(self._ordered) + len(self._unordered)) >= self._room + _MAX_HELD:
                return
            if (line := self._inbox.take(0 if held else None)) is None:
                return
            self.taken += 1
            (self._unordered if line.is_openai else self._ordered).append(self._start(line))

    def _start(self, line: Line[BatchRequest]) -> Answer:
        if isinstance(request := line.request, str):
            return Answer(line, refusal=request)
        choices: list[Choice] = []
        try:
            for prompt in request.prompts:
                tokens = tokenize_request(self._served.tokenizer, request, prompt, self._served.context)
                choices.extend(Choice(self._served, request, tokens, sample) for sample in range(request.samples))
        except ValueError as error:
            for choice in choices:
                self._served.engine.cancel(choice.completion)
            return Answer(line._replace(request=str(error)), refusal=str(error))
        answer = Answer(line, choices)
        self._running.update((choice.completion, answer) for choice in choices)
        return answer
