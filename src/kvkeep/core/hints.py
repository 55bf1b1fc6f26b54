"""What a caller knows about a request, and the store cannot."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from kvkeep.errors import SettingsError

DEFAULT_PRIORITY, MAX_PRIORITY = 50, 100
MAX_KEEP_SECONDS = 7 * 86400


@dataclass(frozen=True, kw_only=True)
class Hints:
    """Advice on one request. It changes what is kept, never what a hit returns."""

    save: bool = True
    """False stores none of its KV. It still reuses what is there."""
    keep_for: float = 0
    """Seconds for which its chunks outlast all that have no such wish."""
    keep_tokens: int | None = None
    """Limits `keep_for` to the chunks of this many leading tokens."""
    last_turn: bool = False
    """The conversation is over: nothing more is stored, and the chunks that only it uses are the next to go."""
    priority: int = DEFAULT_PRIORITY
    """From 0 to 100. Of chunks used at about the same time, those of a lower priority go first."""

    def __post_init__(self) -> None:
        for name in ("save", "last_turn"):
            self._require(name, isinstance(getattr(self, name), bool), "true or false", "true")
        seconds = _is(self.keep_for, int, float) and 0 <= self.keep_for <= MAX_KEEP_SECONDS
        self._require("keep_for", seconds, f"a number of seconds from 0 to {MAX_KEEP_SECONDS}", "600")
        if self.keep_tokens is not None:
            self._require("keep_tokens", _is(self.keep_tokens, int) and self.keep_tokens > 0, "a count", "2048")
            if not self.keep_for:
                raise SettingsError("keep_tokens: it needs keep_for, in seconds. Example: keep_for=600")
        ranked = _is(self.priority, int) and 0 <= self.priority <= MAX_PRIORITY
        self._require("priority", ranked, f"an integer from 0 to {MAX_PRIORITY}", "80")

    @property
    def stores(self) -> bool:
        return self.save and not self.last_turn

    def _require(self, name: str, holds: bool, kind: str, example: str) -> None:
        if not holds:
            raise SettingsError(f"{name}: {getattr(self, name)!r:.80} is not {kind}. Example: {example}")


HintsLike = Hints | Mapping[str, Any] | None


def read_hints(given: object) -> Hints:
    """Take hints as callers give them: as they are, as a dictionary, or not at all."""
    if given is None or isinstance(given, Hints):
        return given or NO_HINTS
    if not isinstance(given, Mapping):
        raise SettingsError(f"hints: {given!r:.80} is not a dictionary. Example: {{'save': False}}")
    known = [field.name for field in fields(Hints)]
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(f"{name!s:.80}", known, n=1, cutoff=0)[0]
            raise SettingsError(f"hints: there is no hint {name!r:.80}. The nearest is {nearest}")
    return Hints(**given)


def _is(value: object, *kinds: type) -> bool:
    return isinstance(value, kinds) and not isinstance(value, bool)


NO_HINTS = Hints()


@dataclass(eq=False, slots=True)
class Visit:
    """Ties one request's lookup, load and saves together, so that they count as one use. The store fills it in."""

    id: int | None = None
    prompt_tokens: int = 0
    has_saved: bool = False
    miss: str | None = None
    is_suspended: bool = False
    """Set by whoever owns its pages, while it waits to get them back."""
