"""Read a file of requests, one JSON object a line. A bad line spoils only itself."""

import io
import itertools
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from kvkeep.cli.console import MistakeError, stderr
from kvkeep.cli.texts import encoding_of

MAX_LINE = 16 << 20
"""Characters. That is about four million tokens."""
_MAX_SKIPPED = 16
"""A line of this many times the limit may never end, so it spoils the whole file."""
_MAX_ID_BRACKETS = 100
_EXAMPLE = '{"prompt": "Once upon a time"}'


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str
    content: str | None = None

    @field_validator("role")
    @classmethod
    def _plain_role(cls, role: str) -> str:
        """Templates take any role, and would quietly treat `User` as a stranger."""
        plain = unicodedata.normalize("NFKC", role).strip().lower()
        if not plain.isidentifier():
            raise ValueError(f"{role!r} is not a role. Example: user")
        return plain

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only parts with text are supported")
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and "tool_calls" not in (self.model_extra or {}):
            raise ValueError("a message needs content")
        return self


class Ask(BaseModel):
    prompt: Annotated[str, Field(min_length=1)] | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    max_new_tokens: Annotated[int, Field(gt=0)] | None = None

    @field_validator("max_new_tokens", mode="before")
    @classmethod
    def _no_flag(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("input should be a valid integer")
        return value

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError(f"give either prompt or messages. Example: {_EXAMPLE}")
        return self


class Line(NamedTuple):
    """`ask` is the request, or what is wrong with it."""

    number: int
    id: Any
    ask: Ask | str


def read_requests(path: Path) -> list[Line]:
    try:
        with path.open("rb") as file:
            encoding = encoding_of(file.peek(4))
            errors = "surrogateescape" if encoding == "utf-8-sig" else "replace"
            lines = list(_parse(_split(io.TextIOWrapper(file, encoding, errors), path)))
    except OSError as error:
        raise MistakeError(f"cannot read {path}: {error.strerror}") from None
    if not lines:
        raise MistakeError(f"{path} has no requests. Example of a line: {_EXAMPLE}")
    if not any(isinstance(line.ask, Ask) for line in lines):
        raise MistakeError(f"{path} has no usable request; line {lines[0].number}: {lines[0].ask}")
    return lines


def _split(file: io.TextIOWrapper, path: Path) -> Iterator[tuple[int, str | None]]:
    """Numbered lines, with None for one that is too long. No more than the limit is read at a time."""
    for number in itertools.count(1):
        if not (line := file.readline(MAX_LINE + 1)):
            return
        if len(line) <= MAX_LINE or line.endswith("\n"):
            yield number, line
            continue
        pieces = (file.readline(MAX_LINE) for _ in range(_MAX_SKIPPED))
        if not any(not piece or piece.endswith("\n") for piece in pieces):
            raise MistakeError(f"{path} is not a file of requests: line {number} is far over {MAX_LINE:,} characters")
        yield number, None


def _parse(lines: Iterator[tuple[int, str | None]]) -> Iterator[Line]:
    seen = {"id", *Ask.model_fields}
    for number, line in lines:
        if line is None:
            yield Line(number, None, f"it is longer than {MAX_LINE:,} characters")
            continue
        if not (line := line.lstrip("\ufeff").strip()):  # Files that were joined have a mark at each seam.
            continue
        fields = _decode(line)
        if isinstance(fields, str):
            yield Line(number, None, fields)
            continue
        ask = _validate(fields)
        for name in fields if isinstance(ask, Ask) else ():
            if name not in seen:
                seen.add(name)
                known = "prompt, messages, id and max_new_tokens"
                stderr.print(f"kvkeep: line {number}: ignoring {name!r} here and below; the fields are {known}")
        label = json.dumps(fields.get("id"))
        if not isinstance(fields.get("id"), str) and label.count("[") + label.count("{") > _MAX_ID_BRACKETS:
            yield Line(number, None, "id: it is too deeply nested to copy to the result")
        else:  # Python reads NaN and Infinity, which other readers of the results would refuse.
            yield Line(number, json.loads(label, parse_constant=lambda _: None), ask)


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
    return fields if isinstance(fields, dict) else f"it is not one JSON object. Example: {_EXAMPLE}"


def _validate(fields: dict[str, Any]) -> Ask | str:
    try:
        return Ask.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem.get("ctx", {}).get("error") or problem["msg"].lower()
        return f"{'.'.join(map(str, problem['loc']))}: {cause}" if problem["loc"] else str(cause)
