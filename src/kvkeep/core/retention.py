"""What a layer group must hold to continue a sequence.

At length n a group needs its first `sinks` tokens and its last `lookback` tokens:

    Full                    ##########################
    Window(size, sinks)     ##................########
    Local(size)             ....................|#####    since the last multiple of `size`
    State                   .........................#    one snapshot, taken at exactly n
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

MARK_TOKENS = 512
"""A recurrent state cannot be rolled back, so it is captured about this often, for branches to start from."""


@dataclass(frozen=True)
class Full:
    """Full attention: every token is needed."""

    sinks: ClassVar[int] = 0
    lookback: ClassVar[int] = 1 << 62


@dataclass(frozen=True)
class Window:
    """Sliding-window attention: a token sees `size` tokens, itself included, and the first `sinks`."""

    size: int
    sinks: int = 0

    def __post_init__(self) -> None:
        if self.size < 1 or self.sinks < 0:
            raise ValueError(f"a window needs size >= 1 and sinks >= 0, not {self}")

    @property
    def lookback(self) -> int:
        return self.size - 1


@dataclass(frozen=True)
class Local:
    """Chunked local attention: the sequence is cut every `size` tokens, and a token sees only its own part."""

    size: int
    sinks: ClassVar[int] = 0

    @property
    def lookback(self) -> int:
        """At most; `first_recent` is exact."""
        return self.size - 1


@dataclass(frozen=True)
class State:
    """A recurrent state. Page i is a snapshot taken after (i + 1) * page_tokens tokens."""

    sinks: ClassVar[int] = 0
    lookback: ClassVar[int] = 1


Retention = Full | Window | Local | State
Lengths = TypeVar("Lengths", int, "npt.NDArray[np.int64]")


def first_recent(retention: Retention, length: Lengths) -> Lengths:
    """The first of the last tokens that are needed at a length, or at each of an array's. It may be negative."""
    return length - length % retention.size if isinstance(retention, Local) else length - retention.lookback


def needed_pages(retention: Retention, page_tokens: int, length: int) -> list[range]:
    """The pages needed to continue at `length` tokens, as at most two ascending runs."""
    if length < 0:
        raise ValueError(f"a length cannot be negative: {length}")
    end = -(-length // page_tokens)
    sinks = min(-(-retention.sinks // page_tokens), end)
    recent = max(first_recent(retention, length), 0) // page_tokens
    runs = [range(end)] if recent <= sinks else [range(sinks), range(recent, end)]
    return [run for run in runs if run]
