"""Where a run of pages lies in its sequence. A tier that finds records by name needs that to guess where they end."""

from collections.abc import Sequence
from typing import NamedTuple

from kvkeep.core.keys import Key, Keys
from kvkeep.core.retention import Retention


class Position(NamedTuple):
    """The place of a run of one group's pages on the grid of chunks."""

    first: int
    """The page of the sequence at which the run starts."""
    cell_pages: int
    page_tokens: int
    retention: Retention
    following: Sequence[Key]
    """The keys of the sequence's next pages, to the end of the cell. A record of the run's last pages may end there."""

    @classmethod
    def of(cls, keys: Keys, group: int, run: range, chunk_tokens: int) -> "Position":
        spec = keys.layout.groups[group]
        size = spec.cell_pages(chunk_tokens)
        following = range(run.stop, min(run.stop + -run.stop % size, len(keys) // spec.page_tokens))
        return cls(run.start, size, spec.page_tokens, spec.retention, keys.pages(group, following))

    def within(self, keys: Sequence[Key], part: range) -> "Position":
        """The position of a part of the run that has these keys. Its pages count from the run's start."""
        count = -(self.first + part.stop) % self.cell_pages
        following = [*keys[part.stop : part.stop + count], *self.following][:count]
        return self._replace(first=self.first + part.start, following=following)
