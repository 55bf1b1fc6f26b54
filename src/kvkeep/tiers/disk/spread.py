"""Choose the drives for a request's new records."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from kvkeep.core.digests import digest
from kvkeep.tiers.record import Header

D = TypeVar("D")


class Space(NamedTuple):
    """A drive's cap, and the bytes that it takes before it must evict. Both are 0 on a file system that is full."""

    cap: int
    room: int


class Spread(Generic[D]):
    """Deals records out in turn, so that a hit reads equally from all drives. Each part has turns of its own.

    Nothing is evicted while any drive has room. After that, each gets records in proportion to its cap, so that they
    last equally long on all. The order of the turns follows from the first record, so that short prompts spread too,
    and processes that save the same prompt at once choose alike.
    """

    def __init__(self, spaces: Mapping[D, Space]) -> None:
        self._caps = {drive: max(space.cap, 1) for drive, space in spaces.items()}
        self._room = {drive: space.room for drive, space in spaces.items()}
        self._turns: dict[str, dict[D, float]] = {}

    def choose(self, chunk: Header, size: int) -> D:
        """The drive for a record that takes `size` bytes."""
        roomy = [drive for drive, room in self._room.items() if room >= size]
        if (turns := self._turns.get(chunk.part)) is None:
            turns = self._turns[chunk.part] = {
                drive: int.from_bytes(digest(chunk.name, str(at))[:4]) / 2**32 for at, drive in enumerate(self._caps)
            }
        if roomy:
            chosen = min(roomy, key=turns.__getitem__)
        else:
            chosen = min(turns, key=lambda drive: turns[drive] / self._caps[drive])
        turns[chosen] += 1
        self._room[chosen] -= size
        return chosen
