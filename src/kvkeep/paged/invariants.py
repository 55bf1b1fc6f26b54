"""`PagedCache.check`: recount all the bookkeeping from scratch, and compare."""

from collections import Counter

from kvkeep.core.retention import State
from kvkeep.paged.allocator import DRAINING, HELD, Allocator
from kvkeep.paged.claims import runs_of
from kvkeep.paged.page_index import GONE, Page
from kvkeep.paged.sequence import Sequence


def check(allocator: Allocator) -> None:
    users: Counter[Page] = Counter()
    holds: Counter[Page] = Counter()
    for sequence in allocator.sequences:
        users.update(_check_sequence(allocator, sequence))
        holds.update(page for page in sequence.held if page.number != GONE)
    leases = Counter(page for copy in allocator.offloader.in_flight for page in copy.pages())
    idle = {page: rank for rank, queue in allocator.queues.items() for page in queue}
    _require(len(idle) == sum(map(len, allocator.queues.values())), "a page waits in two queues")
    _require(users.keys().isdisjoint(idle), "a page in use can be evicted")
    pages = {*users, *idle}
    _require(pages >= {*holds, *leases}, "a page that is held or leased has been freed")
    for page in pages:
        _require(page.users == users[page], "a page counts other users than it has")
        _require(page.holds == holds[page], "a page counts other holds than it has")
        _require(page.copies == leases[page], "a page counts other leases than it has")
    for page, rank in idle.items():
        _require(rank == HELD if page.holds else rank in (page.priority, DRAINING), "a page waits in the wrong queue")
    _check_index(allocator, pages)
    _check_memory(allocator, pages)


def _check_sequence(allocator: Allocator, sequence: Sequence) -> list[Page]:
    """Check one sequence, and return the pages that it uses."""
    _require(sequence.committed <= sequence.history <= sequence.capacity, "a sequence's lengths are out of order")
    _require(sequence.status == "suspended" or not sequence.held, "an active sequence has holds")
    used = []
    lengths = sequence.committed, sequence.history, sequence.capacity
    claims = allocator.rules.claims(*lengths, sequence.committing, sequence.status == "active")
    for index, (table, claim) in enumerate(zip(sequence.tables, claims, strict=True)):
        group = allocator.geometry.layout.groups[index]
        places = [at for run in runs_of(claim) for at in run]
        pages = [table.pages[at] for at in places if at < len(table.pages)]
        exact = len(table.pages) == claim[2] and all(pages) and table.pages.count(None) == claim[2] - len(places)
        _require(exact, "a sequence does not hold exactly what its retention needs")
        numbers = table.numbers()
        _require(int((numbers != GONE).sum()) == len(places), "a page table lists a page that is gone")
        committed = 0 if isinstance(group.retention, State) else sequence.committed // group.page_tokens
        for at, page in zip(places, filter(None, pages), strict=True):
            _require((page.group, page.number) == (index, numbers[at]), "a page table is out of date")
            if at < committed:
                _require([page.key] == sequence.prompt.keys.pages(index, range(at, at + 1)), "a page has a wrong key")
            elif sequence.is_writable(index, at):
                _require(page.users == 1 and page.prompt is None, "a page that may be written is shared")
            used.append(page)
    return used


def _check_index(allocator: Allocator, pages: set[Page]) -> None:
    listed = {(group, key): page for group, by_key in enumerate(allocator.index.by_key) for key, page in by_key.items()}
    _require(listed == {(page.group, page.key): page for page in pages if page.key}, "the index is out of date")
    for by_parent in allocator.index.by_parent:
        for parent, siblings in by_parent.items():
            fine = siblings and all(page in pages and page.parent == parent for page in siblings)
            _require(fine, "the index of partial pages is out of date")


def _check_memory(allocator: Allocator, pages: set[Page]) -> None:
    """Each slab is free or belongs to one group, and each of its pages is free or exists once."""
    slabs = list(allocator.free_list.free_slabs)
    for group, each in enumerate(allocator.geometry.slab_pages):
        ours = [page for page in pages if page.group == group]
        counts = sum(page.users > 0 for page in ours), len(ours)
        _require(counts == (allocator.used[group], allocator.present[group]), "the allocator's counts are wrong")
        numbers = [page.number for page in ours] + [n for gap in allocator.free_list.gaps[group].values() for n in gap]
        owned = {number // each for number in numbers}
        _require(len(set(numbers)) == len(numbers) == len(owned) * each, "pages are not conserved")
        slabs += owned
    touched = allocator.geometry.slabs - len(allocator.free_list.untouched)
    _require(sorted(slabs) == list(range(touched)), "slabs are not conserved")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)
