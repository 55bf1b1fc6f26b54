"""What a tier asks of an eviction policy."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol


class Policy(Protocol):
    """Orders one tier's records. Each call lists the records of one request, the most valuable first.

    A chunk comes before those that are useless without it, and a policy must not evict it before them.
    """

    def touch(self, records: Sequence[Hashable]) -> None:
        """Note that a request stored or used these records."""

    def remove(self, record: Hashable) -> None:
        """Forget a record that has left the tier."""

    def victims(self) -> Iterator[Hashable]:
        """The records in the order in which they should go. The tier skips the leased ones."""

    def scores(self, records: Sequence[Hashable], clock: int) -> Sequence[float]:
        """Like `touch`, for a tier whose order several processes share: any of them evicts the lowest score.

        `clock` counts the records touched so far, by all processes.
        """
