"""The file of a recorded trace, to which any number of processes add lines.

Blocks are numbered in the order in which they first appear. The table from keys to numbers is a private file beside
the trace, so that all processes and later runs agree on it, and the trace itself can be passed on.
"""

import contextlib
import fcntl
import gzip
import hashlib
import hmac
import json
import os
import re
import sqlite3
import stat
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvkeep.core.keys import Key
from kvkeep.errors import SettingsError
from kvkeep.store.metrics.trace_details import Details

_OPENING = re.compile(rb'\{"timestamp": \d+, "input_length": \d+, "output_length": 0, "hash_ids": ')
_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS blocks (id INTEGER PRIMARY KEY, key BLOB UNIQUE);
CREATE TABLE IF NOT EXISTS start (time REAL NOT NULL, id INTEGER NOT NULL);
"""
_KEY_BYTES = 16
_EACH_KEY = f"""
WITH RECURSIVE places(at) AS (
    SELECT 1 UNION ALL SELECT at + {_KEY_BYTES} FROM places WHERE at + {_KEY_BYTES} < length(:keys)
)
SELECT at, substr(:keys, at, {_KEY_BYTES}) AS key FROM places
"""
"""SQLite splits a line's keys itself. A step for each would have to win the GIL back from the engine each time."""


class Line(NamedTuple):
    """One request. `keys` are those of the prompt's whole blocks, and then of the reply's."""

    time: float
    tokens: int
    block_tokens: int
    keys: Sequence[Key]
    details: Details


class TraceFile:
    """With a `secret`, the table holds keyed hashes, which confirm no guessed prompt."""

    def __init__(self, path: Path, secret: bytes | None) -> None:
        self.path = path
        self._secret = secret
        self._is_gzipped = path.suffix == ".gz"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._opened() as fd:
                if not stat.S_ISREG(os.fstat(fd).st_mode):
                    raise OSError(0, "it is not a plain file")
                if (opening := os.pread(fd, 4096, 0)) and not _is_ours(opening, self._is_gzipped):
                    raise OSError(0, "it holds something that is not a trace recorded under this name")
        except OSError as error:
            raise SettingsError(f"trace: {path} cannot be used: {error.strerror}. Example: ~/traffic.jsonl") from None

    def append(self, lines: Sequence[Line]) -> None:
        """Add all of these lines or none. Raises an OSError or an sqlite3.Error."""
        with self._opened() as fd:
            fcntl.flock(fd, fcntl.LOCK_EX)
            size = os.fstat(fd).st_size
            try:
                data = "".join(self._texts(lines, size)).encode()
                data = gzip.compress(data, 1) if self._is_gzipped else data
                if os.write(fd, data) < len(data):
                    os.ftruncate(fd, size)
                    raise OSError("the disk is full")
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough if the process has forked meanwhile.

    def _texts(self, lines: Sequence[Line], size: int) -> list[str]:
        table = Path(f"{self.path}.ids")
        if not size:  # A new trace starts its numbers and its clock afresh.
            table.unlink(missing_ok=True)
        os.close(os.open(table, os.O_RDONLY | os.O_CREAT | os.O_NONBLOCK, 0o600))
        with contextlib.closing(sqlite3.connect(table)) as sql, sql:
            sql.executescript(_SCHEMA)
            # If the table has been lost, new numbers start beyond any that a file of this size can hold.
            sql.execute(
                "INSERT INTO start SELECT ?, ? WHERE NOT EXISTS (SELECT 1 FROM start)", (lines[0].time, 16 * size)
            )
            start, first = sql.execute("SELECT time, id FROM start").fetchone()
            texts = []
            for when, tokens, block_tokens, keys, details in lines:
                ids = [first + number - 1 for number in _numbers(sql, b"".join(map(self._listed, keys)))]
                whole, rest = divmod(tokens, block_tokens)
                ids, details.reply_ids = ids[:whole], ids[whole:]
                if rest:  # A partial block has no key, and always gets a new number.
                    ids.append(first + sql.execute("INSERT INTO blocks (key) VALUES (NULL)").lastrowid - 1)
                fields = {
                    "timestamp": max(round((when - start) * 1000), 0),
                    "input_length": tokens,
                    "output_length": 0,
                    "hash_ids": ids,
                    "block_tokens": block_tokens,
                    "store": details.model_dump(exclude_defaults=True),
                }
                texts.append(json.dumps(fields) + "\n")
        return texts

    def _listed(self, key: Key) -> bytes:
        # `hmac.digest` would let go of the GIL for each key.
        return (hmac.new(self._secret, key, hashlib.sha256).digest() if self._secret else key)[:_KEY_BYTES]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            yield fd
        finally:
            os.close(fd)


def _is_ours(opening: bytes, is_gzipped: bool) -> bool:
    """Adding to any other file would spoil it, be it an archive or a trace from elsewhere."""
    try:
        return bool(_OPENING.match(zlib.decompressobj(31).decompress(opening, 256) if is_gzipped else opening))
    except zlib.error:
        return False


def _numbers(sql: sqlite3.Connection, keys: bytes) -> list[int]:
    """The number of each of these joined keys. New ones get the next numbers."""
    if not keys:
        return []
    sql.execute(f"INSERT OR IGNORE INTO blocks (key) SELECT key FROM ({_EACH_KEY})", {"keys": keys})
    query = f"SELECT group_concat(printf('[%d,%d]', at, id)) FROM ({_EACH_KEY}) CROSS JOIN blocks USING (key)"
    (pairs,) = sql.execute(query, {"keys": keys}).fetchone()
    return [number for _, number in sorted(json.loads(f"[{pairs}]"))]
