"""Read text files as people save them."""

import codecs
import io
from collections.abc import Sequence
from pathlib import Path

from kvkeep.cli.console import MistakeError
from kvkeep.host.sizes import format_size

_MAX_BYTES = 64 << 20
"""Far beyond any model's context. Reading and tokenising more would only delay the refusal."""

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(data: bytes) -> str:
    return next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")


def read_text(path: Path) -> str:
    """UTF-8, or whatever a byte order mark says. Every kind of line ending becomes a newline."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise MistakeError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise MistakeError(f"{path} is larger than {format_size(_MAX_BYTES)}, which is beyond any model's context")
    try:
        text = io.StringIO(data.decode(encoding_of(data)), newline=None).read()
    except UnicodeDecodeError as error:
        raise MistakeError(f"{path} is not UTF-8 or UTF-16 text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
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
