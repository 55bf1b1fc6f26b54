"""Find a prompt's pages on the device and in the tiers, and bring them into use."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, groupby, starmap
from typing import Literal

import numpy as np

from kvkeep.core.hits import hit_limit, longest_hit
from kvkeep.paged.allocator import Pool
from kvkeep.paged.copies import Copy, Run
from kvkeep.paged.index import Page
from kvkeep.paged.prompt import Prompt

Want = tuple[Prompt, int, range]
"""A run of one group's whole pages, under the keys of a prompt."""
Loading = Literal["whole", "layered", "none"]
"""How a hit is brought from the tiers."""


def wants_at(prompt: Prompt, length: int) -> list[Want]:
    groups = prompt.keys.layout.groups
    return [(prompt, index, run) for index, group in enumerate(groups) for run in group.needed(length)]


def whole_hit(pool: Pool, prompt: Prompt, *, tiers: bool = True, counts: bool = False) -> int:
    """The longest hit in whole pages, each of which may be on the device or in any tier."""
    layout = prompt.keys.layout
    length = limit = hit_limit(layout, len(prompt.tokens))
    flags = []
    for index, group in enumerate(layout.groups):
        keys = prompt.keys.pages(index, range(limit // group.page_tokens))
        flags.append(bytes(map(pool.index.by_key[index].__contains__, keys)))
        if (hole := flags[-1].find(0)) >= 0:
            length = min(length, hole * group.page_tokens // layout.hit_tokens * layout.hit_tokens)
    if length < limit and not pool.rules.only_full:  # Windows and states can continue beyond a hole.
        length = longest_hit(layout, [np.frombuffer(row, bool) for row in flags], limit)
    if length < limit and tiers and pool.copies.has_tiers:
        on_device = [np.frombuffer(row, bool) for row in flags]
        return pool.copies.store.lookup(prompt.keys, held=length, on_device=on_device, counts=counts)
    return length


def extension(pool: Pool, prompt: Prompt, length: int) -> tuple[int, list[list[Page]]]:
    """How far pages on the device take a whole hit further, and those pages by group. The last may match in part."""
    layout = prompt.keys.layout
    reach = min(len(prompt.tokens) - 1, length + layout.hit_tokens - 1) if pool.index.partial else length
    found: list[list[Page]] = []
    for index, tokens in pool.rules.paged:
        found.append([])
        at, shared = length, tokens
        while at < reach and shared == tokens:
            shared, page = pool.index.closest(prompt, index, at // tokens)
            found[-1] += [page] if page else []
            at += shared
        if at == length:
            return length, []
        reach = min(reach, at)
    return reach, [found[index][: -((length - reach) // tokens)] for index, tokens in pool.rules.paged]


def acquire(
    pool: Pool, wants: Sequence[Want], spare: Sequence[int], seconds: float | None, layered: bool = False
) -> list[Run] | None:
    """Put all the wanted pages to use, or none: None if one is in no tier.

    Raises OutOfPagesError, before changing anything, unless there is room for them and `spare` pages besides.
    """
    found = list(starmap(pool.index.find, wants))
    if all(map(all, found)):
        if any(spare):
            pool.check_room(_not_in_use(wants, found, spare))
        return _use(pool, wants, found)
    if not pool.copies.has_tiers:
        return None
    pool.check_room(_not_in_use(wants, found, spare))
    borrowed = [page for _, _, pages in _use(pool, wants, found) for page in pages]
    try:
        loads = _start_loads(pool, wants, found, seconds, layered)
        borrowed += [page for load in loads for page in load.pages()]
        pool.copies.await_loads(load for load in loads if not any(load is other for other in pool.copies.arriving))
        found = list(starmap(pool.index.find, wants))
        return _use(pool, wants, found) if all(map(all, found)) else None
    finally:
        pool.release(reversed(borrowed))


def take_hit(pool: Pool, prompt: Prompt, loading: Loading) -> tuple[int, list[Run]]:
    """The length of a prompt's hit, and runs of pages in use, from which a sequence can continue there."""
    pool.copies.store.witness(prompt.keys)
    length, runs = _take_whole_hit(pool, prompt, loading)
    states = pool.rules.states
    sources = [pages[0] for group, _, pages in runs if group in states] if states else []
    try:
        if not states:
            return _extend(pool, prompt, length, runs)
        runs = [run for run in runs if run[0] not in states]
        live = pool.duplicate(sources) if length else [pages[0] for pages in pool.allocate(_live(pool)) if pages]
        return length, runs + [(page.group, 0, [page]) for page in live]
    except BaseException:
        pool.release(page for _, _, pages in runs for page in reversed(pages))
        raise
    finally:
        if sources:
            pool.release(sources)


def prefetch(pool: Pool, prompt: Prompt, priority: int) -> None:
    """Start loading a prompt's hit into idle pages, if there is room for all of it."""
    pool.copies.collect()
    if any(copy.prompt is prompt for copy in pool.copies.in_flight):
        return
    wants = wants_at(prompt, whole_hit(pool, prompt))
    found = [pool.index.find(*want) for want in wants]
    if all(map(all, found)) or not pool.has_room(_not_in_use(wants, found, [0] * len(pool.used))):
        return
    present = [page for pages in found for page in pages if page]
    pool.use(present)
    try:
        for load in _start_loads(pool, wants, found, None):
            pool.release_loading(list(load.pages())[::-1], priority)
    finally:
        pool.release(reversed(present))


def _take_whole_hit(pool: Pool, prompt: Prompt, loading: Loading) -> tuple[int, list[Run]]:
    if pool.copies.has_tiers and loading != "none":
        start, timeout = time.monotonic(), pool.copies.store.settings.timeout
        pool.copies.await_prefetch(prompt)
        prompt.keys.visit.miss = None
        length = whole_hit(pool, prompt, counts=True)
        seconds = max(timeout - (time.monotonic() - start), timeout / 4)
        if (loaded := acquire(pool, wants_at(prompt, length), _live(pool), seconds, loading == "layered")) is not None:
            return length, loaded
    length = whole_hit(pool, prompt, tiers=False)  # After one failure, the tiers get no second try.
    runs = []
    for group, tokens in pool.rules.paged if pool.rules.only_full else ():  # The usual case, without the detours.
        pages = list(map(pool.index.by_key[group].__getitem__, prompt.keys.pages(group, range(length // tokens))))
        pool.use(pages)
        runs.append((group, 0, pages))
    return length, runs or acquire(pool, wants_at(prompt, length), _live(pool), None) or []


def _live(pool: Pool) -> list[int]:
    """By group, the pages for a sequence's own recurrent states."""
    pages = [0] * len(pool.used)
    for group in pool.rules.states:
        pages[group] = 1
    return pages


def _extend(pool: Pool, prompt: Prompt, length: int, runs: list[Run]) -> tuple[int, list[Run]]:
    """Take a hit beyond its last whole page, if there is room to copy the pages that it ends in."""
    groups = prompt.keys.layout.groups
    reach, found = extension(pool, prompt, length)
    if reach == length or pool.copies.are_arriving(chain(*found)):
        return length, runs
    cut = [reach % group.page_tokens > 0 for group in groups]
    idle = [sum(not page.users for page in pages) + copied for pages, copied in zip(found, cut, strict=True)]
    if not pool.has_room(idle):
        return length, runs
    borrowed = [page for pages in found for page in pages]
    pool.use(borrowed)
    try:
        tails = pool.duplicate([pages.pop() for pages, copied in zip(found, cut, strict=True) if copied])
        pool.use(page for pages in found for page in pages)
    finally:
        pool.release(reversed(borrowed))
    for page in tails:
        found[page.group].append(page)
    return reach, runs + [(at, length // groups[at].page_tokens, pages) for at, pages in enumerate(found)]


def _use(pool: Pool, wants: Sequence[Want], found: list[list[Page | None]]) -> list[Run]:
    runs = []
    for at, (_, group, run) in enumerate(wants):
        pages = list(filter(None, found[at]))
        pool.use(pages)
        runs.append((group, run.start, pages))
    return runs


def _not_in_use(wants: Sequence[Want], found: list[list[Page | None]], spare: Sequence[int]) -> list[int]:
    counts = list(spare)
    for (_, group, _), pages in zip(wants, found, strict=True):
        counts[group] += len([page for page in pages if page is None or not page.users])
    return counts


def _start_loads(
    pool: Pool, wants: Sequence[Want], found: list[list[Page | None]], seconds: float | None, layered: bool = False
) -> list[Copy]:
    """Allocate the pages that were not found, and start filling them."""
    missing = [0] * len(pool.used)
    for (_, group, _), pages in zip(wants, found, strict=True):
        missing[group] += pages.count(None)
    fresh = [iter(pages) for pages in pool.allocate(missing)]
    runs: defaultdict[Prompt, list[Run]] = defaultdict(list)
    for (prompt, group, run), pages in zip(wants, found, strict=True):
        at = run.start
        for is_present, members in groupby(pages, bool):
            count = len(list(members))
            if not is_present:
                runs[prompt].append((group, at, [next(fresh[group]) for _ in range(count)]))
            at += count
    return [pool.copies.load(prompt, its_runs, seconds, layered=layered) for prompt, its_runs in runs.items()]
