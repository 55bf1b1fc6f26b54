"""Which page numbers are free, and which group has each slab."""

from kvkeep.paged.geometry import Geometry


class Slots:
    def __init__(self, geometry: Geometry) -> None:
        self._slab_pages = geometry.slab_pages
        self.free_slabs: list[int] = []
        self.untouched = range(geometry.slabs)
        """The slabs that have never been used. They go last, since fresh memory is slow."""
        self.gaps: list[dict[int, list[int]]] = [{} for _ in geometry.slab_pages]
        """By group: its slabs that are partly used, and their free pages."""

    def slabs_lacking(self, wanted: list[int]) -> int:
        """How many more slabs must be free before each group can take this many pages."""
        needed = 0
        for group, count in enumerate(wanted):
            for gap in self.gaps[group].values():
                if count <= 0:
                    break
                count -= len(gap)
            needed += -(-max(count, 0) // self._slab_pages[group])
        return needed - len(self.free_slabs) - len(self.untouched)

    def take(self, group: int, count: int) -> list[int]:
        each, gaps, free = self._slab_pages[group], self.gaps[group], self.free_slabs
        if self.untouched and (short := -(-count // each) - len(free)) > 0:
            free[:0], self.untouched = reversed(self.untouched[:short]), self.untouched[short:]
        if each == 1:
            numbers = free[: -count - 1 : -1]
            del free[len(free) - count :]
            return numbers
        numbers = []
        while len(numbers) < count:
            slab, gap = gaps.popitem() if gaps else (free.pop(), [])
            gap = gap or list(range(slab * each, (slab + 1) * each))
            short = count - len(numbers)
            numbers += gap[:short]
            if len(gap) > short:
                gaps[slab] = gap[short:]
        return numbers

    def give_back(self, group: int, numbers: list[int]) -> None:
        each, gaps = self._slab_pages[group], self.gaps[group]
        if each == 1:
            self.free_slabs += numbers
            return
        for number in numbers:
            gap = gaps.setdefault(number // each, [])
            gap.append(number)
            if len(gap) == each:
                del gaps[number // each]
                self.free_slabs.append(number // each)

    def emptiest(self, group: int) -> list[int]:
        """The used pages of the group's slab that has the fewest."""
        each, gaps = self._slab_pages[group], self.gaps[group]
        slab = max(gaps, key=lambda slab: len(gaps[slab]))
        return sorted(set(range(slab * each, (slab + 1) * each)).difference(gaps[slab]))

    def vacate(self, group: int, numbers: list[int]) -> list[int]:
        """Free the slab that `emptiest` described. Returns new numbers for its pages, in the group's other slabs."""
        slab = numbers[0] // self._slab_pages[group]
        del self.gaps[group][slab]
        moved = self.take(group, len(numbers))
        self.free_slabs.append(slab)
        return moved
