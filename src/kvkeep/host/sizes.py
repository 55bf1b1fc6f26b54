"""Parse and format sizes in bytes."""

import re
from fractions import Fraction

_SIZE = re.compile(r"(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)\s*(?:([kmgtp])(i?))?(b?)", re.IGNORECASE | re.ASCII)
_PREFIXES = "kmgtp"
_MAX_CHARACTERS = 64


def parse_size(value: object) -> int:
    """Bytes in `8GiB`, `8 gb`, `1.5G`, `512Mi` or an integer. `G` is decimal and `Gi` binary."""
    text = str(value).strip()
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"{text[:20]!r}... is too long to be a size")
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"{value!r} is not a size")
    number, prefix, binary, unit = match.groups()
    amount = Fraction(number)
    if prefix:
        amount *= (1024 if binary else 1000) ** (_PREFIXES.index(prefix.lower()) + 1)
    elif not unit and 0 < amount < 1 << 20:
        raise ValueError(f"{value!r} needs a unit, such as {number}MiB or {number}GiB")
    if amount >= 1 << 60:
        raise ValueError(f"{value!r} is too large")
    return int(amount)


def format_size(size: int) -> str:
    """A size for people to read, such as `1.5 GiB`."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.4g} {_PREFIXES[power - 1].upper()}iB" if power else f"{size} B"


def enough(size: int) -> str:
    """A size rounded up to whole KiB or MiB, to suggest as the value of a setting."""
    unit, name = (1 << 20, "MiB") if size >= 64 << 20 else (1 << 10, "KiB")
    return f"{-(-size // unit)}{name}"
