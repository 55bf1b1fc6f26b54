"""Read a file of requests a line at a time, as people save it. A bad line fails alone."""

import io
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from kvkeep.cli.batch.requests import EXAMPLE, is_openai
from kvkeep.cli.console import MistakeError, stderr
from kvkeep.cli.inputs import MAX_CHARACTERS, STDIN, input_name, opened

_MAX_SKIPPED = 16
"""A line of this many times the limit may never end, so it spoils the whole file."""
_MAX_BAD_OPENING = 1000
"""A file that opens with this many lines that are no requests, nor in OpenAI's format, is something else."""
_MAX_ID_BRACKETS = 100
_MAX_WARNINGS = 32

T = TypeVar("T")
Parser = Callable[[dict[str, Any]], tuple[T, list[str]]]
"""From a line's fields to its request, and the names that mean nothing in it. Raises ValueError."""


class Line(NamedTuple, Generic[T]):
    """One line of a batch file. `request` is what it asks for, or a text that says what is wrong with it."""

    number: int
    id: Any
    request: T | str
    is_openai: bool = False
    """Which format it is answered in. A line that does not show its own takes that of its neighbours."""


def read_requests(path: Path | str, parse: Parser[T]) -> Iterator[Line[T]]:
    """The lines of a file, or of standard input. It reads up to the first request at once: none is a mistake."""
    lines, name = _parse(_lines(path), parse), input_name(path)
    opening: list[Line[T]] = []
    for line in itertools.islice(lines, _MAX_BAD_OPENING):
        if line.is_openai or not isinstance(line.request, str):
            return itertools.chain([bad._replace(is_openai=line.is_openai) for bad in opening], [line], lines)
        opening.append(line)
    if not opening:
        raise MistakeError(f"{name} has no requests. Example of a line: {EXAMPLE}")
    extent = f" in its first {len(opening):,} lines" if len(opening) == _MAX_BAD_OPENING else ""
    raise MistakeError(f"{name} has no usable request{extent}; line {opening[0].number}: {opening[0].request}")


def count_requests(path: Path | str) -> int | None:
    """The lines that are not blank. None for a stream, which can be read only once."""
    return sum(1 for _ in _lines(path)) if path != STDIN and os.path.isfile(path) else None


def _lines(path: Path | str) -> Iterator[tuple[int, str | None]]:
    """Yield the numbered lines that are not blank, with None for one that is too long, and is not read whole."""
    with opened(path) as data:
        encoding = json.detect_encoding(data.peek(4))
        file = io.TextIOWrapper(data, encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
            if len(line) <= MAX_CHARACTERS or line.endswith("\n"):
                if line := line.lstrip("\ufeff").strip():  # Files that were joined have a mark at each seam.
                    yield number, line
                continue
            pieces = (file.readline(MAX_CHARACTERS) for _ in range(_MAX_SKIPPED))
            if not any(not piece or piece.endswith("\n") for piece in pieces):
                cause = f"line {number} is far over {MAX_CHARACTERS:,} characters"
                raise MistakeError(f"{input_name(path)} is not a file of requests: {cause}")
            yield number, None


def _parse(lines: Iterator[tuple[int, str | None]], parse: Parser[T]) -> Iterator[Line[T]]:
    warned: set[str] = set()
    in_openai = False
    for number, line in lines:
        fields = f"it is longer than {MAX_CHARACTERS:,} characters" if line is None else _decode(line)
        if isinstance(fields, str):
            yield Line(number, None, fields, in_openai)
            continue
        request: T | str
        try:
            request, ignored = parse(fields)
            in_openai = is_openai(fields)
        except ValueError as error:
            request, ignored = str(error), []
            in_openai = is_openai(fields) or (in_openai and "id" not in fields)
        for name in (f"{name!r:.80}" for name in ignored):
            if name not in warned and len(warned) < _MAX_WARNINGS:
                warned.add(name)
                stderr.print(f"kvkeep: line {number}: ignoring {name} here and below; a request has no such field")
        label = json.dumps(own_id := fields.get("custom_id" if in_openai else "id"))
        if not isinstance(own_id, str) and label.count("[") + label.count("{") > _MAX_ID_BRACKETS:
            yield Line(number, None, "id: it is too deeply nested to copy to the result", in_openai)
        else:  # Python reads NaN and Infinity, which other readers of the results would refuse.
            yield Line(number, json.loads(label, parse_constant=lambda _: None), request, in_openai)


def _decode(line: str) -> dict[str, Any] | str:
    try:
        line.encode()
        fields = json.loads(line)
        json.dumps(fields, ensure_ascii=False).encode()  # An escape can spell half a character.
    except UnicodeEncodeError:
        return "it is not valid Unicode text; save the file as UTF-8"
    except json.JSONDecodeError as error:
        return f"it is not JSON ({error.msg.lower()}, column {error.colno}); put one whole object on each line"
    except (ValueError, RecursionError):
        return "it holds a value that is too long or too deeply nested"
    return fields if isinstance(fields, dict) else f"it is not one JSON object. Example: {EXAMPLE}"
