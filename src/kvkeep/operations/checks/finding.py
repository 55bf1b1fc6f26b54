"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """With a `warning` kvkeep works, but less well. With a `problem` a part of it does not. Both have a `fix`."""

    name: str
    level: Literal["ok", "warning", "problem"]
    detail: str
    fix: str = ""
