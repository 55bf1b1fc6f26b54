"""Parse durations."""

import re

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_TERM = rf"(\d+(?:\.\d*)?|\.\d+) *({'|'.join(sorted(_SECONDS, key=len, reverse=True))}) *"
_MAX_CHARACTERS = 64


def parse_duration(text: str) -> float:
    """Seconds in `90s`, `1h30m`, `7d`, `250ms`, or a bare number of seconds."""
    typed = text.strip().lower()
    if len(typed) <= _MAX_CHARACTERS and re.fullmatch(f"(?:{_TERM})+", typed):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_TERM, typed))
    try:
        return float(typed)
    except ValueError:
        raise ValueError(f"{text!r:.80} is not a duration, such as 90s, 1h or 7d") from None


def as_seconds(value: object) -> object:
    """A text as its seconds. Anything else is left for the caller to check."""
    return parse_duration(value) if isinstance(value, str) else value
