"""Find NaN and infinity in a chunk, so that one bad pass does not spoil every later request with its prefix.

The numbers are read as integers. Among those of one sign, a larger magnitude is then a larger integer, and NaN is the
largest: two maxima find it, with no temporary array and without the GIL.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvkeep.core.placement import stripe
from kvkeep.host.memory import Bytes


class _Format(NamedTuple):
    """A number's bytes, and the least magnitudes that are not finite and that are NaN. 0: only "minus zero" is NaN."""

    size: int
    not_finite: int
    nan: int


FORMATS = {
    "float64": _Format(8, 0x7FF0 << 48, (0x7FF0 << 48) + 1),
    "float32": _Format(4, 0x7F800000, 0x7F800001),
    "bfloat16": _Format(2, 0x7F80, 0x7F81),
    "float16": _Format(2, 0x7C00, 0x7C01),
    "float8_e4m3fn": _Format(1, 0x7F, 0x7F),
    "float8_e5m2": _Format(1, 0x7C, 0x7D),
    "float8_e4m3fnuz": _Format(1, 0, 0),
    "float8_e5m2fnuz": _Format(1, 0, 0),
}


class Floats(NamedTuple):
    """Bytes `start` to `stop` of a segment are numbers. The segment has `size` bytes, after `before` of its page."""

    before: int
    size: int
    start: int
    stop: int
    format: str
    allows_infinity: bool = False


class FiniteCheck:
    """Says whether a chunk of one group may be kept."""

    def __init__(self, page_bytes: int, floats: Sequence[Floats]) -> None:
        self._page_bytes = page_bytes
        self._runs: list[Floats] = []
        for run in floats:  # Adjacent segments of the same numbers are adjacent in a chunk too, and are read as one.
            if self._runs and _continues(last := self._runs[-1], run):
                self._runs[-1] = last._replace(size=last.size + run.size, stop=last.size + run.size)
            else:
                self._runs.append(run)

    def __call__(self, chunk: Bytes) -> bool:
        pages = len(chunk) // self._page_bytes
        for run in self._runs:
            rows = chunk[stripe(pages, run.before, run.size)].reshape(pages, run.size)
            if not _are_sound(rows[:, run.start : run.stop], FORMATS[run.format], run.allows_infinity):
                return False
        return True


def _continues(last: Floats, run: Floats) -> bool:
    whole = last._replace(before=last.before + last.size, size=run.size, stop=run.size)
    return last.stop - last.start == last.size and run == whole


def _are_sound(data: Bytes, form: _Format, allows_infinity: bool) -> bool:
    signed, sign = data.view(f"i{form.size}"), 1 << (8 * form.size - 1)
    if not (limit := form.nan if allows_infinity else form.not_finite):
        return int(np.min(signed)) != -sign
    return int(np.max(signed)) < limit and int(np.max(data.view(f"u{form.size}"))) < sign + limit
