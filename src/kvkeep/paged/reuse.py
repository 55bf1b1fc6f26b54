"""Find a prompt's pages on the device and in the tiers, and bring them into use."""

import time
from collections import defaultdict
from itertools import chain, starmap
from typing import Literal

import numpy as np

from kvkeep.core.hits import Present, hit_limit, longest_hit
from kvkeep.paged.allocator import Allocator
from kvkeep.paged.offloader import Run, Transfer, stretches
from kvkeep.paged.page_index import Page
from kvkeep.paged.prompt import Prompt

WantedRun = tuple[Prompt, int, range]
"""A run of one group's whole pages, under the keys of a prompt."""
Found = list[list[Page | None]]
"""For each wanted run, its pages on the device, with None for those that are not there."""
Loading = Literal["whole", "layered", "none"]
"""How a hit comes from the tiers: all before the sequence opens, layer by layer after that, or not at all."""


def wants_at(prompt: Prompt, length: int) -> list[WantedRun]:
    """The pages that a sequence needs to continue a prompt at `length`."""
    groups = prompt.keys.layout.groups
    return [(prompt, index, run) for index, group in enumerate(groups) for run in group.needed(length)]


def whole_hit(allocator: Allocator, prompt: Prompt, *, tiers: bool = True, counts: bool = False) -> int:
    """The longest hit in whole pages, each of which may be on the device or in any tier."""
    length, flags = _device_hit(allocator, prompt)
    if tiers and allocator.offloader.has_tiers and length < hit_limit(prompt.keys.layout, len(prompt.tokens)):
        return allocator.offloader.store.lookup(prompt.keys, held=length, on_device=_arrays(flags), counts=counts)
    return length


def extension(allocator: Allocator, prompt: Prompt, length: int) -> tuple[int, list[list[Page]]]:
    """Extend a hit past its last whole page. Returns the length, and the pages by group; the last may match in part."""
    layout = prompt.keys.layout
    reach = min(len(prompt.tokens) - 1, length + layout.hit_tokens - 1) if allocator.index.partial else length
    found: list[list[Page]] = []
    for index, tokens in allocator.rules.paged:
        found.append([])
        at, shared = length, tokens
        while at < reach and shared == tokens:
            shared, page = allocator.index.closest(prompt, index, at // tokens)
            found[-1] += [page] if page else []
            at += shared
        if at == length:
            return length, []
        reach = min(reach, at)
    return reach, [found[index][: -((length - reach) // tokens)] for index, tokens in allocator.rules.paged]


def acquire(
    allocator: Allocator, wants: list[WantedRun], spare: list[int], seconds: float | None = None, layered: bool = False
) -> list[Run] | None:
    """Become a user of all the wanted pages, loading those that the device lacks. None if one is in no tier.

    Raises OutOfPagesError, before changing anything, unless they fit, with one more page of each group in `spare`.
    """
    found = list(starmap(allocator.index.find, wants))
    if all(map(all, found)):
        if spare:
            allocator.check_room(_not_in_use(allocator, wants, found, spare))
        return _use(allocator, wants, found)
    if not allocator.offloader.has_tiers:
        return None
    allocator.check_room(_not_in_use(allocator, wants, found, spare))
    borrowed = [page for _, _, pages in _use(allocator, wants, found) for page in pages]
    try:
        loads = _start_loads(allocator, wants, found, seconds, layered)
        borrowed += [page for load in loads for page in load.pages()]
        allocator.offloader.wait_for_loads(load for load in loads if not load.is_layered)
        found = list(starmap(allocator.index.find, wants))
        return _use(allocator, wants, found) if all(map(all, found)) else None
    finally:
        allocator.release(reversed(borrowed))


def take_hit(allocator: Allocator, prompt: Prompt, loading: Loading) -> tuple[int, list[Run]]:
    """The length of a prompt's hit, and runs of pages in use, from which a sequence can continue there."""
    length, runs = _take_whole_hit(allocator, prompt, loading)
    try:
        if allocator.rules.states:
            hit = length, _with_live_states(allocator, runs)
        else:
            hit = _extend(allocator, prompt, length, runs)
    except BaseException:
        allocator.release(page for _, _, pages in runs for page in reversed(pages))
        raise
    allocator.offloader.store.witness(prompt.keys, hit[0])
    return hit


def prefetch_to_ram(allocator: Allocator, prompt: Prompt, *, is_held: bool) -> bool:
    """Have the store fetch what the device lacks of a prompt's hit. False if it takes on no more just now."""
    length, flags = _device_hit(allocator, prompt)
    allocator.offloader.waiting.add(prompt.keys)
    return allocator.offloader.store.prefetcher.add(prompt.keys, length, _arrays(flags), is_held=is_held)


def prefetch(allocator: Allocator, prompt: Prompt, priority: int, length: int | None = None) -> None:
    """Start loading a prompt's hit into idle pages or, with no room for all of it there, into RAM.

    `length` is that of the hit, if it is known.
    """
    allocator.offloader.collect()
    if any(copy.prompt is prompt for copy in allocator.offloader.in_flight):
        return
    wants = wants_at(prompt, whole_hit(allocator, prompt) if length is None else length)
    found = [allocator.index.find(*want) for want in wants]
    if all(map(all, found)):
        return
    if not allocator.has_room(_not_in_use(allocator, wants, found, spare=[])):
        prefetch_to_ram(allocator, prompt, is_held=False)
        return
    present = [page for pages in found for page in pages if page]
    allocator.use(present)
    try:
        for load in _start_loads(allocator, wants, found, None):
            allocator.release_loading(list(load.pages())[::-1], priority)
    finally:
        allocator.release(reversed(present))


def _device_hit(allocator: Allocator, prompt: Prompt) -> tuple[int, list[bytes]]:
    """The longest hit in whole pages on the device, and for each group a flag for each page that is there."""
    layout = prompt.keys.layout
    length = limit = hit_limit(layout, len(prompt.tokens))
    flags = []
    for index, group in enumerate(layout.groups):
        keys = prompt.keys.pages(index, range(limit // group.page_tokens))
        flags.append(bytes(map(allocator.index.by_key[index].__contains__, keys)))
        if (hole := flags[-1].find(0)) >= 0:
            length = min(length, hole * group.page_tokens // layout.hit_tokens * layout.hit_tokens)
    if length < limit and not allocator.rules.only_full:  # Windows and states can continue beyond a hole.
        length = longest_hit(layout, _arrays(flags), limit)
    return length, flags


def _arrays(flags: list[bytes]) -> list[Present]:
    return [np.frombuffer(row, bool) for row in flags]


def _take_whole_hit(allocator: Allocator, prompt: Prompt, loading: Loading) -> tuple[int, list[Run]]:
    if allocator.offloader.has_tiers and loading != "none":
        start, timeout = time.monotonic(), allocator.offloader.store.settings.timeout
        allocator.offloader.wait_for_prefetch(prompt)
        prompt.keys.visit.miss = None
        length = whole_hit(allocator, prompt, counts=True)
        seconds = max(timeout - (time.monotonic() - start), timeout / 4)
        loaded = acquire(allocator, wants_at(prompt, length), allocator.rules.states, seconds, loading == "layered")
        if loaded is not None:
            return length, loaded
    length = whole_hit(allocator, prompt, tiers=False)  # After one failure, the tiers get no second try.
    runs = []
    for group, tokens in allocator.rules.paged if allocator.rules.only_full else ():  # A fast path.
        pages = list(map(allocator.index.by_key[group].__getitem__, prompt.keys.pages(group, range(length // tokens))))
        allocator.use(pages)
        runs.append((group, 0, pages))
    return length, runs or acquire(allocator, wants_at(prompt, length), allocator.rules.states) or []


def _with_live_states(allocator: Allocator, runs: list[Run]) -> list[Run]:
    """Replace a hit's snapshots with copies that the sequence may update. With no hit, the states get new pages."""
    states = allocator.rules.states
    snapshots = [pages[0] for group, _, pages in runs if group in states]
    live = allocator.duplicate(snapshots) if snapshots else chain(*allocator.allocate(allocator.counts(states)))
    allocator.release(snapshots)
    return [run for run in runs if run[0] not in states] + [(page.group, 0, [page]) for page in live]


def _extend(allocator: Allocator, prompt: Prompt, length: int, runs: list[Run]) -> tuple[int, list[Run]]:
    """Take a hit beyond its last whole page, if there is room to copy the pages that it ends in."""
    groups = prompt.keys.layout.groups
    reach, found = extension(allocator, prompt, length)
    if reach == length or allocator.offloader.are_arriving(chain(*found)):
        return length, runs
    cut = [reach % group.page_tokens > 0 for group in groups]
    idle = [sum(not page.users for page in pages) + copied for pages, copied in zip(found, cut, strict=True)]
    if not allocator.has_room(idle):
        return length, runs
    borrowed = [page for pages in found for page in pages]
    allocator.use(borrowed)
    try:
        tails = allocator.duplicate([pages.pop() for pages, copied in zip(found, cut, strict=True) if copied])
        allocator.use(page for pages in found for page in pages)
    finally:
        allocator.release(reversed(borrowed))
    for page in tails:
        found[page.group].append(page)
    return reach, runs + [(at, length // groups[at].page_tokens, pages) for at, pages in enumerate(found)]


def _use(allocator: Allocator, wants: list[WantedRun], found: Found) -> list[Run]:
    runs = []
    for at, (_, group, run) in enumerate(wants):
        pages = list(filter(None, found[at]))
        allocator.use(pages)
        runs.append((group, run.start, pages))
    return runs


def _not_in_use(allocator: Allocator, wants: list[WantedRun], found: Found, spare: list[int]) -> list[int]:
    """By group, how many more pages would be in use with the wanted and the spare ones."""
    counts = allocator.counts(spare)
    for (_, group, _), pages in zip(wants, found, strict=True):
        counts[group] += len([page for page in pages if page is None or not page.users])
    return counts


def _start_loads(
    allocator: Allocator, wants: list[WantedRun], found: Found, seconds: float | None, layered: bool = False
) -> list[Transfer]:
    """Allocate the pages that were not found, and start filling them."""
    missing = [0] * len(allocator.used)
    for (_, group, _), pages in zip(wants, found, strict=True):
        missing[group] += pages.count(None)
    fresh = [iter(pages) for pages in allocator.allocate(missing)]
    runs: defaultdict[Prompt, list[Run]] = defaultdict(list)
    for (prompt, group, run), pages in zip(wants, found, strict=True):
        for is_present, part in stretches(run.start, pages, bool):
            if not is_present:
                runs[prompt].append((group, part.start, [next(fresh[group]) for _ in part]))
    return [allocator.offloader.load(prompt, its_runs, seconds, layered=layered) for prompt, its_runs in runs.items()]
