"""Record a store's traffic as a trace for `kvkeep plan`.

Blocks are numbered in the order in which they first appear. The table from keys to numbers is a private file beside
the trace, so that all processes and later runs agree on it, and the trace itself can be passed on.
"""

import contextlib
import fcntl
import gzip
import hmac
import json
import logging
import os
import queue
import re
import sqlite3
import stat
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvkeep.core.keys import Key
from kvkeep.errors import SettingsError

log = logging.getLogger("kvkeep")

_MAX_WAITING = 4096
_OPENING = re.compile(rb'\{"timestamp": \d+, "input_length": \d+, "output_length": 0, "hash_ids": ')
_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS blocks (id INTEGER PRIMARY KEY, key BLOB UNIQUE);
CREATE TABLE IF NOT EXISTS start (time REAL NOT NULL, id INTEGER NOT NULL);
"""


class _Request(NamedTuple):
    time: float
    names: Sequence[Key]
    tokens: int
    block_tokens: int


class TraceWriter:
    """A thread does the writing, so a request never waits for it. Lines that cannot be written are lost."""

    def __init__(self, path: Path, timeout: float, secret: bytes | None = None) -> None:
        """With a `secret`, the table holds keyed hashes, which confirm no guessed prompt."""
        self._path = path
        self._secret = secret
        self._is_gzipped = path.suffix == ".gz"
        self._timeout = timeout
        self._queue: queue.SimpleQueue[_Request | threading.Event | None] = queue.SimpleQueue()
        self._has_warned = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._opened() as fd:
                if not stat.S_ISREG(os.fstat(fd).st_mode):
                    raise OSError(0, "it is not a plain file")
                if (opening := os.pread(fd, 4096, 0)) and not _is_ours(opening, self._is_gzipped):
                    raise OSError(0, "it holds something that is not a trace recorded under this name")
        except OSError as error:
            raise SettingsError(f"trace: {path} cannot be used: {error.strerror}. Example: ~/traffic.jsonl") from None
        self._thread = threading.Thread(target=self._work, name="kvkeep-trace", daemon=True)

    def __call__(self, names: Sequence[Key], tokens: int, block_tokens: int) -> None:
        if self._thread.ident is None:  # Not before, so that a store that fails to open leaves no thread.
            self._thread.start()
        if self._queue.qsize() < _MAX_WAITING:
            self._queue.put(_Request(time.time(), names, tokens, block_tokens))
        else:
            self._warn("writing it is too slow")

    def flush(self) -> None:
        if self._thread.is_alive():
            self._queue.put(written := threading.Event())
            written.wait(self._timeout)

    def close(self) -> None:
        if self._thread.is_alive():
            self._queue.put(None)
            self._thread.join(self._timeout)

    def _work(self) -> None:
        while True:
            batch = [self._queue.get()]
            batch += [self._queue.get() for _ in range(self._queue.qsize())]
            try:
                if requests := [item for item in batch if isinstance(item, _Request)]:
                    self._append(requests)
            except (OSError, sqlite3.Error) as error:
                self._warn(str(error))
            for item in batch:
                if isinstance(item, threading.Event):
                    item.set()
            if None in batch:
                return

    def _append(self, requests: list[_Request]) -> None:
        with self._opened() as fd:
            fcntl.flock(fd, fcntl.LOCK_EX)
            size = os.fstat(fd).st_size
            try:
                data = "".join(self._lines(requests, size)).encode()
                data = gzip.compress(data, 1) if self._is_gzipped else data
                if os.write(fd, data) < len(data):
                    os.ftruncate(fd, size)
                    raise OSError("the disk is full")
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough if the process has forked meanwhile.

    def _lines(self, requests: list[_Request], size: int) -> list[str]:
        table = Path(f"{self._path}.ids")
        if not size:  # A new trace starts its numbers and its clock afresh.
            table.unlink(missing_ok=True)
        os.close(os.open(table, os.O_RDONLY | os.O_CREAT | os.O_NONBLOCK, 0o600))
        with contextlib.closing(sqlite3.connect(table)) as sql, sql:
            sql.executescript(_SCHEMA)
            # If the table has been lost, new numbers start beyond any that a file of this size can hold.
            sql.execute(
                "INSERT INTO start SELECT ?, ? WHERE NOT EXISTS (SELECT 1 FROM start)", (requests[0].time, 16 * size)
            )
            start, first = sql.execute("SELECT time, id FROM start").fetchone()
            lines = []
            for when, names, tokens, block_tokens in requests:
                keys = [self._listed(name) for name in names] + [None] * (tokens % block_tokens > 0)
                fields = {
                    "timestamp": max(round((when - start) * 1000), 0),
                    "input_length": tokens,
                    "output_length": 0,
                    "hash_ids": [first + _number(sql, key) - 1 for key in keys],
                    "block_tokens": block_tokens,
                }
                lines.append(json.dumps(fields) + "\n")
        return lines

    def _listed(self, name: Key) -> bytes:
        return (hmac.digest(self._secret, name, "sha256") if self._secret else name)[:16]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            yield fd
        finally:
            os.close(fd)

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("The trace %s is missing requests: %s.", self._path, cause)


def _is_ours(opening: bytes, is_gzipped: bool) -> bool:
    """Adding to any other file would spoil it, be it an archive or a trace from elsewhere."""
    try:
        return bool(_OPENING.match(zlib.decompressobj(31).decompress(opening, 256) if is_gzipped else opening))
    except zlib.error:
        return False


def _number(sql: sqlite3.Connection, key: bytes | None) -> int:
    """A partial block has no key, and always gets a new number."""
    row = sql.execute("SELECT id FROM blocks WHERE key = ?", (key,)).fetchone()
    return int(row[0] if row else sql.execute("INSERT INTO blocks (key) VALUES (?)", (key,)).lastrowid or 0)
