"""Find a prompt's pages on the device and in the tiers, and bring them into use."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from kvkeep.core.hits import hit_limit, longest_hit
from kvkeep.core.retention import State
from kvkeep.paged.copies import Copy, Run
from kvkeep.paged.index import Page
from kvkeep.paged.pool import Pool
from kvkeep.paged.prompt import Prompt


class Want(NamedTuple):
    """A run of one group's whole pages, under the keys of `prompt`."""

    prompt: Prompt
    group: int
    run: range


def wants_at(prompt: Prompt, length: int) -> list[Want]:
    groups = prompt.keys.layout.groups
    return [Want(prompt, index, run) for index, group in enumerate(groups) for run in group.needed(length)]


def whole_hit(pool: Pool, prompt: Prompt, *, tiers: bool = True) -> int:
    """The longest hit in whole pages, each of which may be on the device or in any tier."""
    layout = prompt.keys.layout
    limit = hit_limit(layout, len(prompt))
    present = [
        np.frombuffer(bytes(map(by_key.__contains__, prompt.keys.pages(at, range(limit // group.page_tokens)))), bool)
        for at, (group, by_key) in enumerate(zip(layout.groups, pool.index.by_key, strict=True))
    ]
    length = longest_hit(layout, present, limit)
    if length < limit and tiers and pool.copies.has_tiers:
        return max(length, pool.copies.store.lookup(prompt.keys, on_device=present))
    return length


def extension(pool: Pool, prompt: Prompt, length: int) -> tuple[int, list[list[Page]]]:
    """How far pages on the device take a whole hit further, and those pages by group. The last may match in part."""
    layout = prompt.keys.layout
    reach = min(len(prompt) - 1, length + layout.hit_tokens - 1) if pool.index.partial else length
    found: list[list[Page]] = []
    for index, group in enumerate(layout.groups):
        found.append([])
        at, shared = length, group.page_tokens
        while at < reach and shared == group.page_tokens:
            shared, page = pool.index.closest(prompt, index, at // group.page_tokens)
            found[-1] += [page] if page else []
            at += shared
        reach = min(reach, at)
    reach = max(reach, length)
    return reach, [pages[: -((length - reach) // g.page_tokens)] for g, pages in zip(layout.groups, found, strict=True)]


def acquire(pool: Pool, wants: Sequence[Want], spare: Sequence[int], seconds: float | None) -> list[list[Page]] | None:
    """Put all the wanted pages to use, or none: None if one is in no tier.

    Raises OutOfPagesError, before changing anything, unless there is room for them and `spare` pages besides.
    """
    found = [pool.index.find(*want) for want in wants]
    if not pool.copies.has_tiers and not all(map(all, found)):
        return None
    pool.check_room(_not_in_use(wants, found, spare))
    taken = [list(filter(None, pages)) for pages in found]
    pool.use(page for pages in taken for page in pages)
    if all(map(all, found)):
        return taken
    borrowed = [page for pages in taken for page in pages]
    try:
        loads = _start_loads(pool, wants, found, seconds)
        borrowed += [page for load in loads for page in load.pages()]
        pool.copies.await_loads(loads)
        found = [pool.index.find(*want) for want in wants]
        if not all(map(all, found)):
            return None
        taken = [list(filter(None, pages)) for pages in found]
        pool.use(page for pages in taken for page in pages)
        return taken
    finally:
        pool.release(reversed(borrowed))


def take_hit(pool: Pool, prompt: Prompt) -> tuple[int, list[tuple[int, int, list[Page]]]]:
    """The length of a prompt's hit, and runs of pages in use, from which a sequence can continue there."""
    groups = prompt.keys.layout.groups
    states = [int(isinstance(group.retention, State)) for group in groups]
    start, timeout = time.monotonic(), pool.copies.store.settings.timeout
    pool.copies.await_prefetch(prompt)
    for tiers in (True, False):  # After one failure, the tiers get no second try.
        length = whole_hit(pool, prompt, tiers=tiers)
        wants = wants_at(prompt, length)
        taken = acquire(pool, wants, states, max(timeout - (time.monotonic() - start), timeout / 4))
        if taken is not None:
            break
    assert taken is not None
    runs = [(want.group, want.run.start, pages) for want, pages in zip(wants, taken, strict=True)]
    sources = [pages[0] for group, _, pages in runs if states[group]]
    runs = [run for run in runs if not states[run[0]]]
    try:
        if not any(states):
            return _extend(pool, prompt, length, runs)
        live = pool.duplicate(sources) if length else [pages[0] for pages in pool.allocate(states) if pages]
        return length, runs + [(page.group, 0, [page]) for page in live]
    except BaseException:
        pool.release(page for _, _, pages in runs for page in reversed(pages))
        raise
    finally:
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


def _extend(pool: Pool, prompt: Prompt, length: int, runs: list[Run]) -> tuple[int, list[Run]]:
    """Take a hit beyond its last whole page, if there is room to copy the pages that it ends in."""
    groups = prompt.keys.layout.groups
    reach, found = extension(pool, prompt, length)
    cut = [reach % group.page_tokens > 0 for group in groups]
    idle = [sum(not page.users for page in pages) + copied for pages, copied in zip(found, cut, strict=True)]
    if reach == length or not pool.has_room(idle):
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


def _not_in_use(wants: Sequence[Want], found: list[list[Page | None]], spare: Sequence[int]) -> list[int]:
    counts = list(spare)
    for want, pages in zip(wants, found, strict=True):
        counts[want.group] += len([page for page in pages if page is None or not page.users])
    return counts


def _start_loads(
    pool: Pool, wants: Sequence[Want], found: list[list[Page | None]], seconds: float | None
) -> list[Copy]:
    """Allocate the pages that were not found, and start filling them."""
    missing = [0] * len(pool.used)
    for want, pages in zip(wants, found, strict=True):
        missing[want.group] += pages.count(None)
    fresh = [iter(pages) for pages in pool.allocate(missing)]
    runs: defaultdict[Prompt, list[Run]] = defaultdict(list)
    for (prompt, group, run), pages in zip(wants, found, strict=True):
        at = run.start
        for is_present, members in groupby(pages, bool):
            count = len(list(members))
            if not is_present:
                runs[prompt].append((group, at, [next(fresh[group]) for _ in range(count)]))
            at += count
    return [pool.copies.load(prompt, its_runs, seconds) for prompt, its_runs in runs.items()]
