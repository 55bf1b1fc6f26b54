"""Hints: a caller's advice on how long a request's KV is worth keeping."""

import difflib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt, TypeAdapter, ValidationError

from kvkeep.core.durations import as_seconds
from kvkeep.errors import SettingsError

DEFAULT_PRIORITY, MAX_PRIORITY = 50, 100
MAX_KEEP_SECONDS = 7 * 86400

_Seconds = Annotated[int | float, Field(ge=0, le=MAX_KEEP_SECONDS), BeforeValidator(as_seconds)]
_Priority = Annotated[int, Field(ge=0, le=MAX_PRIORITY)]
_RULES: dict[str, tuple[TypeAdapter[Any], str]] = {
    "save": (TypeAdapter(bool), "true or false. Example: true"),
    "last_turn": (TypeAdapter(bool), "true or false. Example: true"),
    "keep_for": (
        TypeAdapter(_Seconds),
        f"a number of seconds from 0 to {MAX_KEEP_SECONDS}, or such a duration. Example: 10m",
    ),
    "keep_tokens": (TypeAdapter(PositiveInt | None), "a count. Example: 2048"),
    "priority": (TypeAdapter(_Priority), f"an integer from 0 to {MAX_PRIORITY}. Example: 80"),
}


@dataclass(frozen=True, kw_only=True)
class Hints:
    """Advice on one request. It changes what is kept, never what a hit returns."""

    save: bool = True
    """False stores none of its KV. It still reuses what is there."""
    keep_for: float = 0
    """Seconds for which its chunks are evicted only after all chunks without this hint. `"1h"` reads as 3600."""
    keep_tokens: int | None = None
    """Limits `keep_for` to the chunks of this many leading tokens."""
    last_turn: bool = False
    """The conversation is over: nothing more is stored, and the chunks that only it uses are the next to go."""
    priority: int = DEFAULT_PRIORITY
    """From 0 to 100. Of chunks used at about the same time, those of a lower priority go first."""

    def __post_init__(self) -> None:
        for name, (adapter, wanted) in _RULES.items():
            try:
                vars(self)[name] = adapter.validate_python(getattr(self, name), strict=True)
            except ValidationError:
                raise SettingsError(f"{name}: {getattr(self, name)!r:.80} is not {wanted}") from None
        if self.keep_tokens and not self.keep_for:
            raise SettingsError("keep_tokens: it needs keep_for, in seconds. Example: keep_for=600")

    @property
    def stores(self) -> bool:
        return self.save and not self.last_turn


HintsLike = Hints | Mapping[str, Any] | None


def read_hints(given: object) -> Hints:
    """Turn a `Hints`, a dictionary or None into `Hints`. Raises a SettingsError that names a bad one."""
    if given is None or isinstance(given, Hints):
        return given or NO_HINTS
    if not isinstance(given, Mapping):
        raise SettingsError(f"hints: {given!r:.80} is not a dictionary. Example: {{'save': False}}")
    known = [each.name for each in fields(Hints)]
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(f"{name!s:.80}", known, n=1, cutoff=0)[0]
            raise SettingsError(f"hints: there is no hint {name!r:.80}. The nearest is {nearest}")
    return Hints(**given)


NO_HINTS = Hints()


@dataclass(eq=False, slots=True, weakref_slot=True)
class Visit:
    """Ties one request's lookup, load and saves together, so that they count as one use. The store fills it in."""

    id: int | None = None
    started: float = field(default_factory=time.time)
    """When it was made, or last looked up."""
    prompt_tokens: int = 0
    has_saved: bool = False
    miss: str | None = None
    is_suspended: bool = False
    """Set by whoever owns its pages, while it waits to get them back."""
