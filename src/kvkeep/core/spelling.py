"""Serialise a configuration canonically, so that every process hashes it to the same namespace."""

import dataclasses
import json
from collections.abc import Collection


def spell(value: object, omit: Collection[str] = ()) -> str:
    """JSON that depends on no hash seed and no memory address. Entries named in `omit` are left out, at any depth."""
    return json.dumps(_plain(value, omit), sort_keys=True)


def _plain(value: object, omit: Collection[str]) -> object:
    if isinstance(value, dict):
        return {str(name): _plain(item, omit) for name, item in value.items() if name not in omit}
    if isinstance(value, list | tuple):
        return [_plain(item, omit) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(spell(item, omit) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return [type(value).__name__, _plain(fields, omit)]
    if type(value).__repr__ is object.__repr__ and hasattr(value, "__dict__"):
        return [type(value).__name__, _plain(vars(value), omit)]
    return value if isinstance(value, str | int | float | None) else str(value)
