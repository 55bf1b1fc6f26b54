"""`PagedCache`: a block of device memory as pages, with prefix reuse, on top of a store."""

import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from kvkeep.core.closing import Closing
from kvkeep.core.hints import DEFAULT_PRIORITY, MAX_PRIORITY
from kvkeep.core.keys import Key, Keys, Tokens, digest
from kvkeep.core.layout import Layout
from kvkeep.devices.base import using
from kvkeep.errors import SettingsError, explaining_extras
from kvkeep.host.interrupts import uninterrupted
from kvkeep.host.sizes import enough, parse_size
from kvkeep.paged import invariants, reuse
from kvkeep.paged.allocator import Allocator
from kvkeep.paged.geometry import Arena, Geometry
from kvkeep.paged.offloader import Offloader
from kvkeep.paged.page_index import PageIndex
from kvkeep.paged.prompt import Prompt, token_array
from kvkeep.paged.sequence import Sequence
from kvkeep.store.store import Store

if TYPE_CHECKING:
    import jax
    import torch


Saving = Literal["eager", "on_eviction"]


class PagedCache(Closing):
    """Owns `device_size` bytes of pages. Call it from one thread: the one that issues the model's work.

    `namespace` must cover all that decides the bytes besides the tokens, as for `Keys`. `device` is a torch device,
    `JaxPages`, or a function that makes an arena. The other keywords are the settings of a store of its own, unless
    given a `store`.
    """

    def __init__(
        self,
        layout: Layout,
        namespace: bytes | str,
        *,
        device_size: int | str,
        device: "torch.device | str | Callable[[Geometry], Arena]" = "cpu",
        save: Saving = "eager",
        partial_pages: bool = True,
        model: str = "",
        store: Store | None = None,
        **settings: Any,
    ) -> None:
        geometry = _plan(layout, device_size, device)
        if save not in ("eager", "on_eviction"):
            raise SettingsError(f"save: {save!r} is not one of eager, on_eviction. Example: eager")
        if store is not None and settings:
            raise SettingsError(f"{next(iter(settings))}: a cache that is given a store takes no settings for one")
        self.layout = layout
        self._namespace, self._model = namespace, model
        self._own_store: Store | None = None
        try:
            with uninterrupted():
                if store is None:
                    store = self._own_store = Store(**settings)
            self.store, copier = store, store.settings.copier
            arena = device(geometry) if callable(device) else _torch_arena(geometry, device, copier)
            if copier == "kernel":
                using(arena.fence(), copier)  # An arena that it cannot copy is refused now.
            index = PageIndex(layout, partial_pages)
            offloader = Offloader(store, arena, index, eager=save == "eager")
            self._allocator: Allocator | None = Allocator(geometry, arena, index, offloader)
        except BaseException:
            self._release()
            raise

    @property
    def allocator(self) -> Allocator:
        """Internal: the scheduler reads the geometry and the free room here."""
        if self._allocator is None:
            raise RuntimeError("this cache is closed")
        return self._allocator

    def tensor(self, group: int, segment: int, dtype: "torch.dtype", shape: tuple[int, ...] = (-1,)) -> "torch.Tensor":
        """One segment of all of a group's pages, shaped [page, *shape]. Touch only pages that a table lists."""
        arena = self._arena("segments", "tensor() is for pages on a torch device; on JAX, use arrays()")
        pages: torch.Tensor = arena.segments[group][segment].view(dtype).unflatten(1, shape)
        return pages

    def arrays(self) -> "AbstractContextManager[list[list[jax.Array]]]":
        """The live arrays of `JaxPages`, by set. Dispatch a step in the block, and store its results in the list."""
        arena = self._arena("arrays", "arrays() is for JaxPages; on a torch device, use tensor()")
        held: AbstractContextManager[list[list[jax.Array]]] = arena.arrays()
        return held

    def prompt(
        self,
        tokens: Tokens,
        *,
        salt: bytes | str = b"",
        adapter: bytes | str = b"",
        media: Mapping[int, bytes] | None = None,
    ) -> Prompt:
        """Hash tokens once for several calls, or with the keywords of `Keys`. It can stand wherever tokens can."""
        ids = token_array(tokens)
        keys = Keys(self.layout, self._namespace, ids, salt=salt, adapter=adapter, media=media, model=self._model)
        return Prompt(keys, ids, None if media else Key(digest(salt, adapter)))

    def open(self, tokens: Tokens | Prompt = (), *, priority: int = DEFAULT_PRIORITY) -> Sequence:
        """Start a sequence, with as much of its prompt as the device and the tiers have, less one token.

        Idle pages of a lower `priority`, from 0 to 100, are evicted first.
        Raises OutOfPagesError if there is no room for the hit.
        """
        return self.open_prompt(self.as_prompt(tokens), check_priority(priority), "whole")

    def probe(self, tokens: Tokens | Prompt) -> int:
        """The tokens that `open` would reuse now. It loads nothing, and changes no order of eviction."""
        prompt = self.as_prompt(tokens)
        self.allocator.offloader.collect()
        return reuse.extension(self.allocator, prompt, reuse.whole_hit(self.allocator, prompt))[0]

    def prefetch(self, tokens: Tokens | Prompt, *, priority: int = DEFAULT_PRIORITY) -> None:
        """A hint that `open` will follow: start loading the hit, into idle pages or else into RAM."""
        prompt = self.as_prompt(tokens)
        check_priority(priority)
        if self.allocator.offloader.has_tiers:
            reuse.prefetch(self.allocator, prompt, priority)

    def check(self) -> None:
        """Raise AssertionError if any invariant is broken. It takes time in proportion to the pages."""
        invariants.check(self.allocator)

    def flush(self) -> bool:
        """Save every committed page that is not saved yet, and wait. False if a save missed its deadline."""
        if self.allocator.offloader.has_tiers and self.store.is_open:
            listed = (page for pages in self.allocator.index.by_key for page in pages.values())
            self.allocator.offloader.save_pages(p for p in listed if p.prompt is not None and not p.prompt.is_private)
        flushed = self.store.flush()
        self.allocator.offloader.collect()
        return flushed

    def close(self) -> None:
        """Close the sequences, flush, and let go of the memory."""
        try:
            if self._allocator is not None:
                for sequence in list(self._allocator.sequences):
                    sequence.close()
                for keys in list(self._allocator.offloader.waiting):
                    self.store.prefetcher.end(keys)
                self.flush()
            self._release()
        except BaseException:  # Unlike `finally`, this also runs if Ctrl-C cuts the release itself short.
            self._release()
            raise

    def open_prompt(self, prompt: Prompt, priority: int, loading: reuse.Loading) -> Sequence:
        """Internal: `open`, with a choice of how the hit is loaded."""
        hit, runs = reuse.take_hit(self.allocator, prompt, loading)
        return Sequence(self.allocator, prompt.with_priority(priority), runs, priority, committed=hit, history=hit)

    def as_prompt(self, tokens: Tokens | Prompt) -> Prompt:
        """Internal: hash these tokens, unless they are a `Prompt` already."""
        return tokens if isinstance(tokens, Prompt) else self.prompt(tokens)

    def _arena(self, needed: str, otherwise: str) -> Any:
        if not hasattr(self.allocator.arena, needed):
            raise TypeError(otherwise)
        return self.allocator.arena

    def _release(self) -> None:
        self._allocator = None
        if self._own_store is not None:
            self._own_store.close()


def check_count(name: str, value: object) -> int:
    try:
        count = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        count = 0
    if count < 1 or isinstance(value, bool):
        raise SettingsError(f"{name}: {value!r} is not a whole number of at least 1. Example: 64")
    return count


def check_priority(priority: int) -> int:
    if not isinstance(priority, int) or not 0 <= priority <= MAX_PRIORITY:
        raise ValueError(f"priority must be an integer from 0 to {MAX_PRIORITY}, not {priority!r}")
    return priority


def read_device_size(device_size: int | str) -> int:
    try:
        return parse_size(device_size)
    except ValueError as error:
        raise SettingsError(f"device_size: {error}. Example: 1GiB") from None


def _plan(layout: Layout, device_size: int | str, device: object) -> Geometry:
    size = read_device_size(device_size)
    geometry = Geometry.plan(layout, size)
    if hasattr(device, "slab_bytes"):  # Its slabs are not one stretch of bytes, and cost more or less than that.
        slab = device.slab_bytes(geometry)
        geometry = replace(geometry, slabs=size // slab, slab_bytes=slab)
    if geometry.slabs < len(layout.groups):
        least = enough(geometry.slab_bytes * len(layout.groups))
        raise SettingsError(f"device_size: {device_size!r} does not hold one page of each group. Example: {least}")
    return geometry


def _torch_arena(geometry: Geometry, device: "torch.device | str", copier: str) -> Arena:
    with explaining_extras():
        from kvkeep.paged.torch_arena import TorchArena
    return TorchArena(geometry, device, copier)
