"""Read the text files that users give to a command, and put them before a prompt."""

import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvkeep.cli.console import MistakeError
from kvkeep.host.sizes import format_size

MAX_CHARACTERS = 16 << 20
"""In a prompt, or in a line of requests. That is about four million tokens."""
STDIN = "-"
_MAX_BYTES = 4 * MAX_CHARACTERS


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 or UTF-32 with a byte order mark. Every kind of line ending becomes a newline."""
    with opened(path) as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise MistakeError(f"{path} is larger than {format_size(_MAX_BYTES)}, which is beyond any model's context")
    encoding = json.detect_encoding(data)
    try:
        text = io.IncrementalNewlineDecoder(None, translate=True).decode(data.decode(encoding), final=True)
    except UnicodeDecodeError as error:
        raise MistakeError(f"{path} is not UTF-8 or UTF-16 text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text or encoding.endswith(("-le", "-be")):  # With no mark, the byte order of prose is only a guess.
        raise MistakeError(f"{path} is not text, or is UTF-16 with no byte order mark; save it as UTF-8")
    return text


def join_prompt(files: Sequence[Path], prompt: str) -> str:
    """The files, then the prompt, with a blank line between them."""
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise MistakeError("the prompt is not valid UTF-8")
    parts = []
    for path in files:
        parts.append(read_text(path).rstrip("\n"))
        if sum(map(len, parts)) > MAX_CHARACTERS:
            cause = f"over {MAX_CHARACTERS:,} characters, which is beyond any model's context"
            raise MistakeError(f"with {path}, the prompt has {cause}")
    text = "\n\n".join(filter(None, [*parts, prompt]))
    if not text.strip():
        raise MistakeError("the prompt is empty")
    return text


def input_name(path: Path | str) -> str:
    return "standard input" if path == STDIN else str(path)


@contextlib.contextmanager
def opened(path: Path | str) -> Iterator[io.BufferedReader]:
    """Open a file, or standard input for `-`. Failing to read it is a mistake."""
    try:
        with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as file:
            yield file
    except OSError as error:
        raise MistakeError(f"cannot read {input_name(path)}: {error.strerror}") from None
