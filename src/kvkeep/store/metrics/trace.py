"""Record a store's traffic for `kvkeep plan`: follow each request from its lookup to its last save, as one line."""

import contextlib
import logging
import queue
import sqlite3
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvkeep.core.hints import Hints, Visit
from kvkeep.core.keys import Key, Keys
from kvkeep.core.layout import Layout
from kvkeep.core.placement import Span
from kvkeep.core.retention import State
from kvkeep.store.metrics.trace_details import Details, describe_groups
from kvkeep.store.metrics.trace_file import Line, TraceFile

log = logging.getLogger("kvkeep")

_MAX_WAITING = 4096
_OPEN_SECONDS = 60.0
"""A request whose keys are still in use is written after this long. Its later saves then make a line of their own."""


@dataclass(eq=False)
class _Request:
    """What has been seen of one request. It holds no `Keys`, since their end is how it learns of its own."""

    number: int
    visit: weakref.ref[Visit]
    visit_id: int | None
    layout: Layout
    hints: Hints
    tokens: int
    held: int
    blocks: tuple[Sequence[Key], int]
    """Its longest chain of keys, which may still grow, and how many of them belong to the prompt or were saved."""
    states: set[int] = field(default_factory=set)
    delays: tuple[int, int] | None = None
    began: float = field(default_factory=time.time)
    is_closed: bool = False

    @property
    def is_over(self) -> bool:
        return self.is_closed or self.visit() is None or abs(time.time() - self.began) >= _OPEN_SECONDS


class TraceWriter:
    """A thread does the writing, in the order of the lookups. Lines that cannot be written are lost."""

    def __init__(self, file: TraceFile, timeout: float, chunk_tokens: int | None, ranks: int) -> None:
        self._file, self._timeout, self._chunk_tokens, self._ranks = file, timeout, chunk_tokens, ranks
        self._requests = weakref.WeakKeyDictionary[Visit, _Request]()
        self._count = 0
        self._waiting = deque[_Request]()
        self._calls = queue.SimpleQueue[object]()
        """Wakes the thread. An event asks it to write all that waits, and None to end after that."""
        self._has_warned = False
        self._thread = threading.Thread(target=self._work, name="kvkeep-trace", daemon=True)

    def looked_up(self, keys: Keys, held: int) -> None:
        """Note a request at its first lookup. A later one may only add a part of a page that the device has."""
        request = self._requests.get(keys.visit)
        if request is None or request.visit_id != keys.visit.id:
            self._begin(keys, len(keys), held)
        elif request.held < held < request.held + keys.layout.hit_tokens:
            request.held = held

    def saved(self, keys: Keys, spans: Sequence[Span]) -> None:
        """Add a save to its request. One that follows no lookup is a request with no prompt."""
        request = self._requests.get(keys.visit)
        if request is None or request.is_closed:
            request = self._begin(keys, 0, 0)
        for span in spans:
            group = keys.layout.groups[span.group]
            if (blocks := span.run.stop * group.page_tokens // keys.layout.key_tokens) > request.blocks[1]:
                request.blocks = keys.chain, blocks
            if isinstance(group.retention, State):
                request.states = request.states | {(page + 1) * group.page_tokens for page in span.run}
        delay = self._count - request.number
        request.delays = request.delays[0] if request.delays else delay, delay

    def flush(self) -> None:
        if self._thread.is_alive():
            self._calls.put(written := threading.Event())
            written.wait(self._timeout)

    def close(self) -> None:
        if self._thread.is_alive():
            self._calls.put(None)
            self._thread.join(self._timeout)

    def _begin(self, keys: Keys, tokens: int, held: int) -> _Request:
        if self._thread.ident is None:  # Not before, so that a store that fails to open leaves no thread.
            self._thread.start()
        if (earlier := self._requests.get(keys.visit)) is not None:
            earlier.is_closed = True
        self._count += 1
        visit, blocks = weakref.ref(keys.visit, self._calls.put), (keys.chain, tokens // keys.layout.key_tokens)
        request = _Request(self._count, visit, keys.visit.id, keys.layout, keys.hints, tokens, held, blocks)
        self._requests[keys.visit] = request
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(request)
            self._calls.put(True)
        else:
            self._warn("writing it is too slow")
        return request

    def _work(self) -> None:
        calls: list[object] = []
        while None not in calls:
            calls = []
            with contextlib.suppress(queue.Empty):
                calls.append(self._calls.get(timeout=1 if self._waiting else None))
            calls += [self._calls.get() for _ in range(self._calls.qsize())]
            events = [call for call in calls if isinstance(call, threading.Event)]
            lines = self._take(keep=0 if events or None in calls else _MAX_WAITING // 2)
            try:
                if lines:
                    self._file.append(lines)
            except (OSError, sqlite3.Error) as error:
                self._warn(str(error))
            for event in events:
                event.set()

    def _take(self, keep: int) -> list[Line]:
        """The lines of the first requests that are over, and of more if over `keep` are waiting."""
        lines = []
        for left in range(len(self._waiting), 0, -1):
            if left <= keep and not self._waiting[0].is_over:
                break
            request = self._waiting.popleft()
            request.is_closed, (chain, blocks), hints = True, request.blocks, request.hints
            details = Details.model_construct(
                groups=describe_groups(request.layout, self._ranks),
                chunk_tokens=request.layout.chunk_tokens(self._chunk_tokens),
                held=request.held,
                states=sorted(request.states),
                delays=request.delays or (0, 0),
                save=hints.save,
                last_turn=hints.last_turn,
                priority=hints.priority,
            )
            lines.append(Line(request.began, request.tokens, request.layout.key_tokens, chain[:blocks], details))
        return lines

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("The trace %s is missing requests: %s.", self._file.path, cause)
