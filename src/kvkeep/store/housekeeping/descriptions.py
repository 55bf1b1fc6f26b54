"""What each of a folder's namespaces is made of: `kvkeep-namespaces/ID.json`. The file's time is its last use."""

import contextlib
import fcntl
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kvkeep.core.spelling import spell

READERS = "readers of the weights"
"""A front whose ranks split the weight files between them gives their number. Only equal splits give equal digests."""

_FOLDER = "kvkeep-namespaces"
_NAME = re.compile(r"([0-9a-f]{16})\.json")
_MOST_FILES = 256
_MAX_BYTES = 4 << 20
_VALUE_CHARACTERS = 60


class Description(NamedTuple):
    """A namespace. A field within another has a name with dots, such as `config.rope_theta`."""

    id: str
    model: str
    fields: dict[str, Any]
    used: float = 0.0


def flatten(fields: Mapping[str, object], ignored: Collection[str] = ()) -> dict[str, Any]:
    """Nested fields as those of a `Description`, in their order, and without the keys in `ignored`."""

    def leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
        if isinstance(value, dict) and value:
            for key, inner in value.items():
                yield from leaves(f"{name}.{key}", inner)
        else:
            yield name, value

    plain = {name: json.loads(spell(value, ignored), parse_constant=str) for name, value in fields.items()}
    return dict(leaf for name, value in plain.items() for leaf in leaves(name, value))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The fields that differ, each with its old and its new value. One that is absent counts as None."""
    pairs = {name: (old.get(name), new.get(name)) for name in {**new, **old}}
    if old.get(READERS) != new.get(READERS):
        pairs.pop("weights", None)
    return {name: (was, now) for name, (was, now) in pairs.items() if repr(was) != repr(now)}


def show(value: object) -> str:
    """A field's value, short enough for a line of text."""
    text = "not set" if value is None else value if isinstance(value, str) and value else json.dumps(value)
    return text if len(text) <= _VALUE_CHARACTERS else f"{text[: _VALUE_CHARACTERS - 3]}..."


def read_descriptions(roots: Iterable[Path]) -> dict[str, Description]:
    """Those of these folders, by id. A file that cannot be read is left out."""
    found = [each for root in roots for id_, path in _files(root) if (each := _read(id_, path))]
    return {each.id: each for each in sorted(found, key=lambda each: each.used)}


def note_use(root: Path, description: Description, *, replaces: bool) -> None:
    """Set a namespace's time to now. Its file is written if it is missing, or if this one `replaces` it."""
    path = root / _FOLDER / f"{description.id}.json"
    if not replaces:
        with contextlib.suppress(FileNotFoundError):
            return os.utime(path)
    path.parent.mkdir(0o700, exist_ok=True)
    draft, name = tempfile.mkstemp(".part", dir=path.parent)
    try:
        with open(draft, "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            json.dump({"model": description.model, "fields": description.fields}, file)
            file.flush()
            os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
    if len(paths := [path for _, path in _files(root)]) > _MOST_FILES:
        min(paths, key=os.path.getmtime).unlink()


def remove_drafts(root: Path) -> None:
    """Those that killed writers have left. A live writer holds a lock on its own."""
    for path in (root / _FOLDER).glob("*.part"):
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def remove_descriptions(root: Path, ids: Collection[str] | None) -> None:
    """Those with these ids, or all."""
    for id_, path in _files(root):
        if ids is None or id_ in ids:
            with contextlib.suppress(OSError):
                path.unlink()
    with contextlib.suppress(OSError):
        remove_drafts(root)
        (root / _FOLDER).rmdir()


def _files(root: Path) -> list[tuple[str, Path]]:
    try:
        return [(match[1], path) for path in (root / _FOLDER).iterdir() if (match := _NAME.fullmatch(path.name))]
    except OSError:
        return []


def _read(id_: str, path: Path) -> Description | None:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if path.is_file() and (status := path.stat()).st_size <= _MAX_BYTES:
            match json.loads(path.read_bytes(), parse_constant=str):
                case {"model": str(model), "fields": dict(fields)}:
                    return Description(id_, model, fields, status.st_mtime)
    return None
