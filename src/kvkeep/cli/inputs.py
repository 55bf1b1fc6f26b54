"""Read the files that commands are given: text for `run`, and one JSON request a line for `batch`."""

import contextlib
import io
import itertools
import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from kvkeep.cli.console import MistakeError, stderr
from kvkeep.host.sizes import format_size

_MAX_BYTES = 64 << 20
"""Of a text file: far beyond any model's context. Reading and tokenising more would only delay the refusal."""
MAX_LINE = 16 << 20
"""Characters. That is about four million tokens."""
_MAX_SKIPPED = 16
"""A line of this many times the limit may never end, so it spoils the whole file."""
_MAX_ID_BRACKETS = 100
_EXAMPLE = '{"prompt": "Once upon a time"}'


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 or UTF-32 with a byte order mark. Every kind of line ending becomes a newline."""
    with _opened(path) as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise MistakeError(f"{path} is larger than {format_size(_MAX_BYTES)}, which is beyond any model's context")
    encoding = json.detect_encoding(data)
    try:
        text = io.StringIO(data.decode(encoding), newline=None).read()
    except UnicodeDecodeError as error:
        raise MistakeError(f"{path} is not UTF-8 or UTF-16 text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text or encoding.endswith(("-le", "-be")):  # With no mark, the byte order of prose is only a guess.
        raise MistakeError(f"{path} is not text, or is UTF-16 with no byte order mark; save it as UTF-8")
    return text


def join_prompt(files: Sequence[Path], prompt: str) -> str:
    """The files, then the prompt, with a blank line between them."""
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise MistakeError("the prompt is not valid UTF-8")
    text = "\n\n".join(filter(None, [*(read_text(path).rstrip("\n") for path in files), prompt]))
    if not text.strip():
        raise MistakeError("the prompt is empty")
    return text


class Message(BaseModel):
    """One turn of a chat. Other fields go to the model's chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str | None = None

    @field_validator("role")
    @classmethod
    def _plain_role(cls, role: str) -> str:
        """Normalise the role. Templates accept any, and would silently treat `User` as an unknown one."""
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
    def _has_content(self) -> Self:
        if self.content is None and "tool_calls" not in (self.model_extra or {}):
            raise ValueError("a message needs content")
        return self


class BatchRequest(BaseModel):
    """One request of a batch: a prompt or messages, and optionally the longest answer."""

    prompt: Annotated[str, Field(min_length=1)] | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    max_new_tokens: Annotated[int, Field(gt=0)] | None = None

    @field_validator("max_new_tokens", mode="before")
    @classmethod
    def _refuse_bool(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("input should be a valid integer")
        return value

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError(f"give either prompt or messages. Example: {_EXAMPLE}")
        return self


class Line(NamedTuple):
    """One line of a batch file. `request` is what it asks for, or a text that says what is wrong with it."""

    number: int
    id: Any
    request: BatchRequest | str


def read_requests(path: Path) -> list[Line]:
    """Read a batch file. A bad line fails alone; a file with no usable line is a mistake."""
    with _opened(path) as file:
        encoding = json.detect_encoding(file.peek(4))
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        lines = list(_parse(_split(io.TextIOWrapper(file, encoding, errors), path)))
    if not lines:
        raise MistakeError(f"{path} has no requests. Example of a line: {_EXAMPLE}")
    if not any(isinstance(line.request, BatchRequest) for line in lines):
        raise MistakeError(f"{path} has no usable request; line {lines[0].number}: {lines[0].request}")
    return lines


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise MistakeError(f"cannot read {path}: {error.strerror}") from None


def _split(file: io.TextIOWrapper, path: Path) -> Iterator[tuple[int, str | None]]:
    """Yield numbered lines, with None for one that is too long. No more than the limit is read at a time."""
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
    seen = {"id", *BatchRequest.model_fields}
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
        request = _validate(fields)
        for name in fields if isinstance(request, BatchRequest) else ():
            if name not in seen:
                seen.add(name)
                known = "prompt, messages, id and max_new_tokens"
                stderr.print(f"kvkeep: line {number}: ignoring {name!r} here and below; the fields are {known}")
        label = json.dumps(fields.get("id"))
        if not isinstance(fields.get("id"), str) and label.count("[") + label.count("{") > _MAX_ID_BRACKETS:
            yield Line(number, None, "id: it is too deeply nested to copy to the result")
        else:  # Python reads NaN and Infinity, which other readers of the results would refuse.
            yield Line(number, json.loads(label, parse_constant=lambda _: None), request)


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


def _validate(fields: dict[str, Any]) -> BatchRequest | str:
    try:
        return BatchRequest.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem.get("ctx", {}).get("error") or problem["msg"].lower()
        return f"{'.'.join(map(str, problem['loc']))}: {cause}" if problem["loc"] else str(cause)
