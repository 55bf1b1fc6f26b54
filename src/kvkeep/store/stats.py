"""The store's counters."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Stats:
    """Totals since the store opened, then its present load. docs/architecture.md lists the labels."""

    lookups: int = 0
    hits: int = 0
    lookup_tokens: int = 0
    hit_tokens: int = 0
    loaded_bytes: Counter[str] = field(default_factory=Counter)
    """By tier."""
    saved_bytes: Counter[str] = field(default_factory=Counter)
    """By tier."""
    evictions: Counter[str] = field(default_factory=Counter)
    """Records, by tier."""
    dropped_saves: Counter[str] = field(default_factory=Counter)
    """Saves that left something out, by reason."""
    faults: Counter[str] = field(default_factory=Counter)
    """By kind."""

    ram_bytes: int = 0
    jobs: int = 0
    leases: int = 0
    """Held by those jobs, on RAM chunks and on device pages."""

    def add(self, other: "Stats") -> None:
        for name, value in vars(other).items():
            if value:
                setattr(self, name, getattr(self, name) + value)
