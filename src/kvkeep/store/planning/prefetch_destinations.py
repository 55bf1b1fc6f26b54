"""The RAM tier as the prefetch planner sees it: what it has of a hit, room for the rest, and a hold on both."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from kvkeep.core.extents import aligned
from kvkeep.core.hits import Present
from kvkeep.core.keys import KEY_BYTES, Key, Keys, split_keys
from kvkeep.core.placement import cells
from kvkeep.eviction.policy import Use
from kvkeep.store.jobs import HOLD_SECONDS, Chunks
from kvkeep.store.planning.chunk_order import Stretch
from kvkeep.store.planning.ram_index import Held
from kvkeep.store.planning.shared_index import SharedIndex

if TYPE_CHECKING:
    from kvkeep.store.planning.manager import Manager

Entry = TypeVar("Entry", bound=Hashable)


class Missing(NamedTuple):
    """A chunk of a hit that neither RAM nor the device has all of, and the shorter entries that it is to replace."""

    chunk: Chunks
    size: int
    is_late: bool = False
    overlaps: Sequence[int] = ()

    @property
    def first_key(self) -> Key:
        return Key(self.chunk.keys[:KEY_BYTES])


class Destination(Protocol[Entry]):
    """An entry stands for one chunk in RAM, or on its way there."""

    budget: int
    """How many bytes may be held for requests that wait."""

    def survey(self, stretch: Stretch, on_device: Present) -> tuple[list[Entry], list[int], list[Missing]]:
        """The entries that have some of a stretch, their places, and its missing chunks."""

    def size(self, entries: Iterable[Entry]) -> int: ...

    def hold(self, entries: list[Entry]) -> None:
        """Keep these from eviction."""

    def let_go(self, entries: list[Entry], *, were_loaded: bool) -> None: ...

    def remove(self, entries: list[Entry]) -> None: ...

    def reserve(
        self, keys: Keys, use: Use, entries: list[Entry], places: list[int], missing: list[Missing]
    ) -> list[tuple[Entry, Chunks]]:
        """Make room beside a survey's entries, for as many of the missing chunks as it can, in their order."""

    def filled(self, entries: list[Entry], are_whole: list[bool]) -> None:
        """No rank writes to these reserved entries any more."""


class PrivateDestination:
    """The manager's own index. Half of it is left to saves."""

    def __init__(self, manager: "Manager", ram: int) -> None:
        self._manager, self._ram, self.budget = manager, manager.ram, ram // 2

    def survey(self, stretch: Stretch, on_device: Present) -> tuple[list[int], list[int], list[Missing]]:
        found = self._ram.cover(stretch.keys, stretch.group, stretch.run, stretch.cell_pages, pending=True)
        entries = [entry for held in found for entry in held.entries]
        places = [place for held in found if held.entries for place in stretch.places_of(held.run)]
        return entries, places, list(_missing(stretch, found, on_device))

    def size(self, entries: Iterable[int]) -> int:
        return self._ram.size(entries)

    def hold(self, entries: list[int]) -> None:
        self._ram.lease(entries)

    def let_go(self, entries: list[int], *, were_loaded: bool) -> None:
        self._ram.release(entries)

    def remove(self, entries: list[int]) -> None:
        self._ram.remove(entries)

    def reserve(
        self, keys: Keys, use: Use, entries: list[int], places: list[int], missing: list[Missing]
    ) -> list[tuple[int, Chunks]]:
        def may_go(entry: int) -> bool:
            run = ram.ranking.run(entry)
            return not use.yields_to(run.until, run.level)

        ram, stamp = self._ram, self._manager.stamp(keys)
        new = [ram.add(m.chunk, [m.first_key], m.size, m.is_late, list(m.overlaps), stamp)[0] for m in missing]
        ram.lease(new)  # Whatever the policy makes of them, they are about to be used.
        ram.touch(keys, use, entries + new, places + [each.chunk.places[0] for each in missing])
        placed = new[: ram.reserve(new, may_go)]
        ram.release(new)
        located = zip(placed, missing, ram.offsets(placed), strict=False)
        return [(entry, each.chunk._replace(offsets=[offset])) for entry, each, offset in located]

    def filled(self, entries: list[int], are_whole: list[bool]) -> None:
        for entry, is_whole in zip(entries, are_whole, strict=True):
            (self._ram.publish if is_whole else self._ram.remove)([entry])
        self._ram.release(entries)


class SharedEntry(NamedTuple):
    """A chunk's group, its keys joined, and the bytes that this host's ranks have of it."""

    group: int
    keys: bytes
    size: int


class SharedDestination:
    """Shared RAM, in which each rank makes room for itself. Other engines prefetch there too, so one gets a quarter."""

    def __init__(self, shared: SharedIndex) -> None:
        self._shared, self.budget = shared, shared.tier.capacity // 4
        self._arriving: set[SharedEntry] = set()

    def survey(self, stretch: Stretch, on_device: Present) -> tuple[list[SharedEntry], list[int], list[Missing]]:
        keys, group = stretch.keys, stretch.group
        page_bytes = keys.layout.groups[group].page_bytes * max(len(self._shared.parts(group)), 1)
        held = self._shared.held(keys, group, stretch.run) if self._shared.sees_all else []
        entries, missing = [], []
        for cell in cells(stretch.run, stretch.cell_pages):
            if not on_device[cell.start : cell.stop].all():
                (chunk,) = stretch.chunks(cell)
                entry = SharedEntry(group, chunk.keys, aligned(len(cell) * page_bytes))
                if entry in self._arriving or any(cell.start in run and cell[-1] in run for run in held):
                    entries.append(entry)
                else:
                    missing.append(Missing(chunk, entry.size))
        return entries, [], missing

    def size(self, entries: Iterable[SharedEntry]) -> int:
        return sum(entry.size for entry in entries)

    def hold(self, entries: list[SharedEntry]) -> None:
        self._spare(entries, HOLD_SECONDS)

    def let_go(self, entries: list[SharedEntry], *, were_loaded: bool) -> None:
        if not were_loaded:  # A load takes the hold over, and ends it.
            self._spare(entries, 0)

    def remove(self, entries: list[SharedEntry]) -> None:
        """`reserve` has given none to a request that is not to be stored."""

    def reserve(
        self, keys: Keys, use: Use, entries: list[SharedEntry], places: list[int], missing: list[Missing]
    ) -> list[tuple[SharedEntry, Chunks]]:
        new = [
            (SharedEntry(each.chunk.group, each.chunk.keys, each.size), each.chunk) for each in missing if use.stores
        ]
        self._arriving.update(entry for entry, _ in new)
        return new

    def filled(self, entries: list[SharedEntry], are_whole: list[bool]) -> None:
        self._arriving.difference_update(entries)

    def _spare(self, entries: list[SharedEntry], seconds: float) -> None:
        for entry in entries:
            for part in self._shared.parts(entry.group):
                self._shared.tier.spare(part, split_keys(entry.keys), seconds)


def _missing(stretch: Stretch, found: list[Held], on_device: Present) -> Iterator[Missing]:
    """A cell with any hole is fetched whole, as a save copies it, so that it replaces the shorter entries in it."""
    size, run = stretch.cell_pages, stretch.run
    holes = (hole for held in found if not held.entries for hole in cells(held.run, size))
    overlaps: dict[int, list[int]] = {
        hole.start // size: [] for hole in holes if not on_device[hole.start : hole.stop].all()
    }
    for held in found:
        overlaps.get(held.run.start // size, []).extend(held.entries)
    for cell, entries in overlaps.items():
        (chunk,) = stretch.chunks(range(max(cell * size, run.start), min((cell + 1) * size, run.stop)))
        page_bytes = stretch.keys.layout.groups[stretch.group].page_bytes
        yield Missing(chunk, chunk.pages * page_bytes, chunk.first % size > 0, entries)
