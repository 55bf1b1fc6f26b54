"""`PagedCache`: a block of device memory as pages, with prefix reuse, on top of a store."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from kvkeep.core.hints import DEFAULT_PRIORITY, MAX_PRIORITY
from kvkeep.core.keys import Tokens
from kvkeep.core.layout import Layout
from kvkeep.devices.base import using
from kvkeep.errors import SettingsError, explaining_extras
from kvkeep.host.sizes import enough, parse_size
from kvkeep.paged import invariants, reuse
from kvkeep.paged.allocator import Pool
from kvkeep.paged.arena import Arena
from kvkeep.paged.copies import Copies
from kvkeep.paged.geometry import Geometry
from kvkeep.paged.index import PageIndex
from kvkeep.paged.prompt import Prompt
from kvkeep.paged.sequence import Sequence
from kvkeep.store.store import Store

if TYPE_CHECKING:
    import jax
    import torch


Saving = Literal["eager", "on_eviction"]


class PagedCache:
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
        self.store = store or Store(**settings)
        self._owns_store = store is None
        self._namespace, self._model, self._eager = namespace, model, save == "eager"
        self._sequences: dict[Sequence, None] = {}
        self._closed = False
        copier = self.store.settings.copier
        try:
            arena = device(geometry) if callable(device) else _torch_arena(geometry, device, copier)
            if copier == "kernel":
                using(arena.fence(), copier)  # An arena that it cannot copy is refused now.
            index = PageIndex(layout, partial_pages)
            copies = Copies(self.store, arena, index)
            self._pool = Pool(geometry, arena, index, copies, partial(_renumber, self._sequences))
        except BaseException:
            if self._owns_store:
                self.store.close()
            raise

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
        return Prompt.of(self.layout, self._namespace, self._model, tokens, salt, adapter, media)

    def open(self, tokens: Tokens | Prompt = (), *, priority: int = DEFAULT_PRIORITY) -> Sequence:
        """Start a sequence, with as much of its prompt as the device and the tiers have, less one token.

        Idle pages of a lower `priority`, from 0 to 100, are evicted first.
        Raises OutOfPagesError if there is no room for the hit.
        """
        prompt = self._hashed(tokens)
        check_priority(priority)
        return self._open(prompt, priority, "whole")

    def probe(self, tokens: Tokens | Prompt) -> int:
        """The tokens that `open` would reuse now. It loads nothing, and changes no order of eviction."""
        prompt = self._hashed(tokens)
        self._pool.copies.collect()
        return reuse.extension(self._pool, prompt, reuse.whole_hit(self._pool, prompt))[0]

    def prefetch(self, tokens: Tokens | Prompt, *, priority: int = DEFAULT_PRIORITY) -> None:
        """A hint that `open` will follow: start loading the hit, into pages that no active sequence uses."""
        prompt = self._hashed(tokens)
        check_priority(priority)
        if self._pool.copies.has_tiers:
            reuse.prefetch(self._pool, prompt, priority)

    def check(self) -> None:
        """Raise AssertionError if any invariant is broken. It takes time in proportion to the pages."""
        self._check_open()
        invariants.check(self._pool, self._sequences)

    def flush(self) -> bool:
        """Save every committed page that is not saved yet, and wait. False if a save missed its deadline."""
        self._check_open()
        if self._pool.copies.has_tiers and self.store.is_open:
            listed = (page for pages in self._pool.index.by_key for page in pages.values())
            self._pool.copies.save_pages(p for p in listed if p.prompt is not None and not p.prompt.is_private)
        flushed = self.store.flush()
        self._pool.copies.collect()
        return flushed

    def close(self) -> None:
        """Close the sequences, flush, and let go of the memory."""
        if self._closed:
            return
        try:
            for sequence in list(self._sequences):
                sequence.close()
            self.flush()
        finally:
            self._closed = True
            del self._pool
            if self._owns_store:
                self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, prompt: Prompt, priority: int, loading: reuse.Loading) -> Sequence:
        self._check_open()
        hit, runs = reuse.take_hit(self._pool, prompt, loading)
        return Sequence(
            self._pool,
            self._sequences,
            prompt,
            runs,
            committed=hit,
            history=hit,
            committing=True,
            priority=priority,
            eager=self._eager,
        )

    def _arena(self, needed: str, otherwise: str) -> Any:
        self._check_open()
        if not hasattr(self._pool.arena, needed):
            raise TypeError(otherwise)
        return self._pool.arena

    def _hashed(self, tokens: Tokens | Prompt) -> Prompt:
        self._check_open()
        return tokens if isinstance(tokens, Prompt) else self.prompt(tokens)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this cache is closed")


def _renumber(sequences: dict[Sequence, None], group: int) -> None:
    for sequence in sequences:
        sequence._tables[group].changed(0)


def check_priority(priority: int) -> None:
    if not isinstance(priority, int) or not 0 <= priority <= MAX_PRIORITY:
        raise ValueError(f"priority must be an integer from 0 to {MAX_PRIORITY}, not {priority!r}")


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
