"""Hand out pages, take them back, and make room by evicting those that no active sequence uses."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from operator import add

from kvkeep.core.hints import MAX_PRIORITY
from kvkeep.errors import OutOfPagesError
from kvkeep.paged.arena import Arena
from kvkeep.paged.claims import Rules
from kvkeep.paged.copies import Copies
from kvkeep.paged.geometry import Geometry
from kvkeep.paged.index import GONE, Page, PageIndex
from kvkeep.paged.slots import Slots

HELD = MAX_PRIORITY + 1
"""The queue of pages that suspended sequences want back. They go after all that is merely cached."""
DRAINING = MAX_PRIORITY + 2
"""The queue of pages that nobody wants, but that a copy may still touch."""


class Pool:
    """Idle pages wait in one queue for each priority, the least recently used first, whatever their group.

    Whether pages can be had is plain arithmetic on the pages in use. That holds because the pool moves pages out of a
    slab when another group needs it; `on_move` is given the group if that renumbers a page in use.
    """

    def __init__(
        self,
        geometry: Geometry,
        arena: Arena,
        index: PageIndex,
        copies: Copies,
        on_move: Callable[[int], None],
    ) -> None:
        self.geometry = geometry
        self.rules = Rules(geometry.layout)
        self.arena = arena
        self.index = index
        self.copies = copies
        self.slots = Slots(geometry)
        self.used = [0] * len(geometry.slab_pages)
        self.present = [0] * len(geometry.slab_pages)
        """By group: the pages in use, and all pages."""
        self.queues: defaultdict[int, OrderedDict[Page, None]] = defaultdict(OrderedDict)
        self._movable: dict[int, dict[int, Page]] = {at: {} for at, each in enumerate(geometry.slab_pages) if each > 1}
        """By number, the pages of the groups that have several in a slab."""
        self._on_move = on_move

    def has_room(self, wanted: Sequence[int]) -> bool:
        """Whether this many more pages of each group can be in use."""
        return self.geometry.slabs_for(list(map(add, self.used, wanted))) <= self.geometry.slabs

    def check_room(self, wanted: Sequence[int]) -> None:
        if not self.has_room(wanted):
            raise OutOfPagesError(
                f"there is no room for {list(wanted)} more pages, by group, beside the {self.used} that active "
                "sequences use; suspend or close one"
            )

    def allocate(self, wanted: list[int]) -> list[list[Page]]:
        """New pages for each group, each with one user. Their bytes are undefined."""
        if self.copies.in_flight or DRAINING in self.queues:
            self.check_room(wanted)
            self.copies.collect()
            self._drop([page for page in self.queues[DRAINING] if not page.copies])
            if not self.queues[DRAINING]:
                del self.queues[DRAINING]
        self._evict(wanted)
        while self._movable and self.slots.slabs_lacking(wanted) > 0:
            self._vacate(wanted)
        fresh = []
        for group, count in enumerate(wanted):
            numbers = self.slots.take(group, count)
            fresh.append([Page(group, number) for number in numbers])
            self.used[group] += count
            self.present[group] += count
            if group in self._movable:
                self._movable[group].update(zip(numbers, fresh[-1], strict=True))
        return fresh

    def duplicate(self, sources: Sequence[Page]) -> list[Page]:
        """A new page with the bytes of each source. The sources must be in use, and of different groups."""
        wanted = [0] * len(self.used)
        for source in sources:
            wanted[source.group] += 1
        fresh = self.allocate(wanted)
        for source in sources:
            self.arena.copy(source.group, [source.number], [fresh[source.group][0].number])
        return [fresh[source.group][0] for source in sources]

    def use(self, pages: Iterable[Page]) -> None:
        used = self.used
        for page in pages:
            if not page.users:
                del page.queue[page]
                used[page.group] += 1
            page.users += 1

    def release(self, pages: Iterable[Page], priority: int = 0) -> None:
        """The first of these pages is the first to be evicted. A page keeps the highest priority that it has had."""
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
            self._put_away(others)

    def let_go(self, held: Sequence[Page]) -> None:
        """End a suspended sequence's holds."""
        for page in held:
            page.holds -= 1
        idle = [page for page in held if not page.users and page.number != GONE]
        self.use(idle)
        self.release(idle)

    def release_loading(self, pages: Sequence[Page], priority: int) -> None:
        """Leave pages that a load is filling to age as if they had arrived."""
        queue = self.queues[priority]
        for page in pages:
            page.users, page.priority, page.queue = 0, priority, queue
            self.used[page.group] -= 1
            queue[page] = None

    def discard(self, page: Page) -> None:
        """Forget a listed page that nothing uses or holds."""
        if page.number != GONE and not page.users and not page.holds:
            self.use([page])
            self.index.withdraw([page])
            self.release([page])

    def _put_away(self, pages: list[Page]) -> None:
        unwanted = []
        for page in pages:
            if not page.holds:
                self.index.withdraw([page])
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
        if self.copies.has_tiers:
            self.copies.save_pages(victims)
            self.copies.free_up(victims)
        self._drop(victims)

    def _vacate(self, wanted: list[int]) -> None:
        """Free one slab of a group whose gaps add up to more than it needs."""
        for group, each in enumerate(self.geometry.slab_pages):
            if sum(map(len, self.slots.gaps[group].values())) - wanted[group] >= each:
                break
        movable, sources = self._movable[group], self.slots.emptiest(group)
        self.copies.free_up([movable[number] for number in sources])
        targets = self.slots.vacate(group, sources)
        self.arena.copy(group, sources, targets)
        for source, target in zip(sources, targets, strict=True):
            page = movable[target] = movable.pop(source)
            page.number = target
        if any(movable[number].users for number in targets):
            self._on_move(group)

    def _drop(self, idle: list[Page]) -> None:
        for page in idle:
            del page.queue[page]
        self.index.withdraw(idle)
        self._free(idle)

    def _free(self, pages: list[Page]) -> None:
        for group in range(len(self.present)):
            numbers = [page.number for page in pages if page.group == group]
            self.present[group] -= len(numbers)
            self.slots.give_back(group, numbers)
            if group in self._movable:
                for number in numbers:
                    del self._movable[group][number]
        for page in pages:
            page.number = GONE
