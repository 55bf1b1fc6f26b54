"""The allocator of device pages. It makes room by evicting pages that no active sequence uses."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import chain, islice
from operator import add
from typing import TYPE_CHECKING

from kvkeep.core.hints import MAX_PRIORITY
from kvkeep.errors import OutOfPagesError
from kvkeep.paged.claims import RetentionRules
from kvkeep.paged.geometry import Arena, Geometry
from kvkeep.paged.offloader import Offloader
from kvkeep.paged.page_index import GONE, Page, PageIndex

if TYPE_CHECKING:
    from kvkeep.paged.sequence import Sequence

HELD = MAX_PRIORITY + 1
"""The queue of pages that suspended sequences want back. They go after all that is merely cached."""
DRAINING = MAX_PRIORITY + 2
"""The queue of pages that nobody wants, but that a copy may still touch."""


class FreeList:
    """The free slabs, and the free page numbers in the slabs that a group has partly filled."""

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
        """The numbers of the pages in the group's emptiest slab."""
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


class Allocator:
    """Counts each page's users, and evicts idle pages: the lowest priority first, then the least recently used.

    `has_room` needs only the counts of pages in use, because the allocator compacts a group's pages when another group
    needs a slab. That renumbers them, in the tables of the open `sequences` too.
    """

    def __init__(self, geometry: Geometry, arena: Arena, index: PageIndex, offloader: Offloader) -> None:
        self.geometry = geometry
        self.rules = RetentionRules(geometry.layout)
        self.arena = arena
        self.index = index
        self.offloader = offloader
        self.sequences: dict[Sequence, None] = {}
        self.free_list = FreeList(geometry)
        self.used = [0] * len(geometry.slab_pages)
        self.present = [0] * len(geometry.slab_pages)
        """By group: the pages in use, and all pages."""
        self.queues: defaultdict[int, OrderedDict[Page, None]] = defaultdict(OrderedDict)
        self._movable: dict[int, dict[int, Page]] = {at: {} for at, each in enumerate(geometry.slab_pages) if each > 1}
        """By number, the pages of the groups that have several in a slab."""

    def counts(self, groups: Iterable[int]) -> list[int]:
        """Pages by group, given the group of each page."""
        counts = [0] * len(self.used)
        for group in groups:
            counts[group] += 1
        return counts

    def has_room(self, wanted: list[int]) -> bool:
        """Whether this many more pages of each group can be in use."""
        return self.geometry.slabs_for(list(map(add, self.used, wanted))) <= self.geometry.slabs

    def check_room(self, wanted: list[int]) -> None:
        if not self.has_room(wanted):
            raise OutOfPagesError(
                f"there is no room for {wanted} more pages, by group, beside the {self.used} that active "
                "sequences use; suspend or close one"
            )

    def allocate(self, wanted: list[int]) -> list[list[Page]]:
        """New pages for each group, each with one user. Their bytes are undefined."""
        if self.offloader.in_flight or DRAINING in self.queues:
            self.check_room(wanted)
            self.offloader.collect()
            self._remove_idle([page for page in self.queues[DRAINING] if not page.copies])
            if not self.queues[DRAINING]:
                del self.queues[DRAINING]
        self._evict(wanted)
        while self._movable and self.free_list.slabs_lacking(wanted) > 0:
            self._compact(wanted)
        fresh = []
        for group, count in enumerate(wanted):
            numbers = self.free_list.take(group, count)
            fresh.append([Page(group, number) for number in numbers])
            self.used[group] += count
            self.present[group] += count
            if group in self._movable:
                self._movable[group].update(zip(numbers, fresh[-1], strict=True))
        return fresh

    def duplicate(self, sources: list[Page]) -> list[Page]:
        """A new page with the bytes of each source. The sources must be in use, and of different groups."""
        fresh = self.allocate(self.counts([source.group for source in sources]))
        for source in sources:
            self.arena.copy(source.group, [source.number], [fresh[source.group][0].number])
        return [fresh[source.group][0] for source in sources]

    def use(self, pages: Iterable[Page]) -> None:
        """Add a user to each page, which keeps it from being evicted."""
        used = self.used
        for page in pages:
            if not page.users:
                del page.queue[page]
                used[page.group] += 1
            page.users += 1

    def release(self, pages: Iterable[Page], priority: int = 0) -> None:
        """Take a user from each page. The first is evicted first. A page keeps the highest priority that it has had."""
        used, queues, others = self.used, self.queues, []
        for page in pages:
            if page.priority < priority:
                page.priority = priority
            page.users -= 1
            if not page.users:
                used[page.group] -= 1
                if page.prompt is None or page.holds or page.prompt.is_private:
                    others.append(page)
                else:
                    page.queue = queue = queues[page.priority]
                    queue[page] = None
        if others:
            self._retire_unshared(others)

    def release_holds(self, held: list[Page]) -> None:
        """Undo the holds that a sequence put on its pages when it was suspended."""
        for page in held:
            page.holds -= 1
        idle = [page for page in held if not page.users and page.number != GONE]
        self.use(idle)
        self.release(idle)

    def release_loading(self, pages: list[Page], priority: int) -> None:
        """Make pages evictable while a prefetch is still filling them."""
        queue = self.queues[priority]
        for page in pages:
            page.users, page.priority, page.queue = 0, priority, queue
            self.used[page.group] -= 1
            queue[page] = None

    def discard(self, page: Page) -> None:
        """Free a published page, unless a sequence uses or holds it."""
        if page.number != GONE and not page.users and not page.holds:
            self.use([page])
            self.index.unpublish([page])
            self.release([page])

    def _retire_unshared(self, pages: list[Page]) -> None:
        """Free idle pages that no other sequence can reuse, or queue them while a hold or a copy keeps them."""
        unwanted = []
        for page in pages:
            if not page.holds:
                self.index.unpublish([page])
            if page.holds or page.copies:
                page.queue = self.queues[HELD if page.holds else DRAINING]
                page.queue[page] = None
            else:
                unwanted.append(page)
        self._free(unwanted)

    def _evict(self, wanted: list[int]) -> None:
        counts = list(map(add, self.present, wanted))
        excess = self.geometry.slabs_for(counts) - self.geometry.slabs
        if excess <= 0:
            return
        idle = chain.from_iterable(map(self.queues.__getitem__, sorted(self.queues)))
        victims = list(islice(idle, 0 if self._movable else excess))
        if len(victims) < excess:
            self.check_room(wanted)
        while self._movable and excess:  # Only the page that leaves a group with whole slabs frees one.
            victims.append(page := next(idle))
            counts[page.group] -= 1
            excess -= not counts[page.group] % self.geometry.slab_pages[page.group]
        if self.offloader.has_tiers:
            self.offloader.save_pages(victims)
            self.offloader.wait_until_idle(victims)
        self._remove_idle(victims)

    def _compact(self, wanted: list[int]) -> None:
        """Free one slab of a group whose gaps add up to more than it needs."""
        for group, each in enumerate(self.geometry.slab_pages):
            if sum(map(len, self.free_list.gaps[group].values())) - wanted[group] >= each:
                break
        movable, sources = self._movable[group], self.free_list.emptiest(group)
        self.offloader.wait_until_idle([movable[number] for number in sources])
        targets = self.free_list.vacate(group, sources)
        self.arena.copy(group, sources, targets)
        for source, target in zip(sources, targets, strict=True):
            page = movable[target] = movable.pop(source)
            page.number = target
        if any(movable[number].users for number in targets):
            for sequence in self.sequences:
                sequence.tables[group].changed(0)

    def _remove_idle(self, idle: list[Page]) -> None:
        for page in idle:
            del page.queue[page]
        self.index.unpublish(idle)
        self._free(idle)

    def _free(self, pages: list[Page]) -> None:
        for group in range(len(self.present)):
            numbers = [page.number for page in pages if page.group == group]
            self.present[group] -= len(numbers)
            self.free_list.give_back(group, numbers)
            if group in self._movable:
                for number in numbers:
                    del self._movable[group][number]
        for page in pages:
            page.number = GONE
