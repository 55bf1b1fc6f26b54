"""Read a trace in Mooncake's format: a JSON object on each line, with `input_length` and `hash_ids`."""

import contextlib
import gzip
import io
import json
import math
import os
import zlib
from collections.abc import Iterator
from typing import Any, NoReturn

from pydantic import ValidationError

from kvkeep.core.closing import Closing
from kvkeep.planner.recorded import RecordedRequest
from kvkeep.store.metrics.trace_details import Details

DEFAULT_BLOCK_TOKENS = 512
MAX_LINE = 16 << 20
"""Characters. A prompt of ten million tokens in blocks of 16 takes a third of that."""
_MAX_RECORDED_TOKENS = 1 << 26


class TraceError(ValueError):
    """A trace cannot be read. The message names the file, and the line if there is one."""


class Trace(Closing):
    """An open trace, plain or gzipped. Iterating yields the ids of each request's whole blocks, and works only once.

    `block_tokens` is the size of a block. If it is not given, it is what the first line says, or else 512. Lines that
    state a size of their own, as recorded ones do, can also be read in blocks of any multiple of it.
    """

    def __init__(self, path: str | os.PathLike[str], block_tokens: int | None = None) -> None:
        if block_tokens is not None and block_tokens < 1:
            raise ValueError(f"a block needs at least one token, not {block_tokens}")
        self.path = os.fspath(path)
        self.requests = self.tokens = self.replayed_tokens = 0
        """What has been read so far, and how much of it a replay sees."""
        self._line_number = 0
        with contextlib.ExitStack() as cleanup, self._reading():
            self._file = cleanup.enter_context(open(path, "rb"))
            self.size = os.fstat(self._file.fileno()).st_size
            data: Any = gzip.GzipFile(fileobj=self._file) if self._file.peek(2)[:2] == b"\x1f\x8b" else self._file
            self._text = cleanup.enter_context(io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), "replace"))
            self._next = self._read()
            if self._next is None:
                raise TraceError(f"{self.path} has no requests")
            self.block_tokens: int = block_tokens or self._count(self._next, "block_tokens", DEFAULT_BLOCK_TOKENS, 1)
            is_recorded = _is_recorded(self._next) and self._next.get("block_tokens") == self.block_tokens
            self.kv_size = self._recorded(self._next).size if is_recorded else None
            """That of the model whose store recorded it, unless it is read in other blocks than its own."""
            self._cleanup = cleanup.pop_all()

    @property
    def position(self) -> int:
        """Bytes of the file that have been read, or 0 in a pipe."""
        return self._file.tell() if self.size else 0

    def __iter__(self) -> Iterator[list[int]]:
        with self._reading():
            while self._next is not None:
                blocks = self._blocks(self._next) if self.kv_size is None else self._recorded(self._next)
                tokens = self._count(self._next, "input_length", None, 0)
                self.requests += tokens > 0 or not _is_recorded(self._next)  # A save with no lookup is no request.
                self.tokens += tokens
                self.replayed_tokens += len(blocks) * self.block_tokens if self.kv_size is None else tokens
                self._next = self._read()
                yield blocks

    def close(self) -> None:
        self._cleanup.close()

    def _read(self) -> dict[str, Any] | None:
        while line := self._text.readline(MAX_LINE + 1):
            self._line_number += 1
            if len(line) > MAX_LINE:
                self._refuse(f"it is longer than {MAX_LINE:,} characters")
            if line := line.lstrip("\ufeff").strip():  # Files that were joined may each have brought a BOM.
                try:
                    fields = json.loads(line)
                except (ValueError, RecursionError) as error:
                    self._refuse(f"it is not JSON ({getattr(error, 'msg', 'too large or too deep')})")
                if not isinstance(fields, dict):
                    self._refuse('it is not an object such as {"input_length": 1024, "hash_ids": [0, 1]}')
                return fields
        return None

    def _blocks(self, fields: dict[str, Any]) -> list[int]:
        ids, tokens = fields.get("hash_ids"), self._count(fields, "input_length", None, 0)
        if not isinstance(ids, list) or not {int}.issuperset(map(type, ids)):
            self._refuse("hash_ids must be a list of integers")
        size = self._count(fields, "block_tokens", self.block_tokens, 1)
        stride, rest = divmod(self.block_tokens, size)
        if rest:
            self._refuse(f"it has blocks of {size} tokens, so the block size must be a multiple of that")
        whole = tokens // size
        # Some traces also number the blocks of the reply.
        reply = self._count(fields, "output_length", 0, 0) if len(ids) > whole + 1 else 0
        if not whole <= len(ids) <= (tokens + reply) // size + 1:
            self._refuse(
                f"{tokens:,} tokens in blocks of {size} do not make {len(ids):,} hash_ids. Check the block size"
            )
        if stride == 1 or _is_recorded(fields):
            return ids[stride - 1 : whole : stride]
        return [hash(tuple(ids[end - stride : end])) for end in range(stride, whole + 1, stride)]

    def _recorded(self, fields: dict[str, Any]) -> RecordedRequest:
        if not _is_recorded(fields) or fields.get("block_tokens") != self.block_tokens:
            self._refuse("it is not recorded in the same blocks as the first. Give each model a trace of its own")
        try:
            details = Details.model_validate(fields["store"])
        except ValidationError as error:
            problem = error.errors()[0]
            self._refuse(f"store.{'.'.join(map(str, problem['loc']))}: {problem['msg'].lower()}")
        request = RecordedRequest(self._blocks(fields), self._count(fields, "input_length", None, 0), details)
        pages = [group.page_tokens for group in details.groups if group.retention != "state"]
        fits = request.block_tokens == self.block_tokens and not details.chunk_tokens % math.lcm(*pages)
        if not fits or request.length > _MAX_RECORDED_TOKENS:
            self._refuse("its groups do not fit its blocks, or it is too long")
        return request

    def _count(self, fields: dict[str, Any], name: str, default: int | None, least: int) -> int:
        value = fields.get(name, default)
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value < 1 << 62:
            self._refuse(f"{name} must be a whole number of at least {least}")
        return value

    def _refuse(self, cause: str) -> NoReturn:
        raise TraceError(f"{self.path}, line {self._line_number}: {cause}") from None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise TraceError(f"{self.path} is damaged or cut short after line {self._line_number}") from None
        except OSError as error:
            raise TraceError(f"cannot read {self.path}: {error.strerror}") from None


def _is_recorded(fields: dict[str, Any]) -> bool:
    """Whether a store wrote this line. Logs of OpenAI requests have a `store` field too, which is a flag."""
    return isinstance(fields.get("store"), dict) and "groups" in fields["store"]
