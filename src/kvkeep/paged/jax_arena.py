"""A paged cache's device memory, in JAX arrays."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from kvkeep.core.layout import Layout
from kvkeep.devices.jax.device import STAGING, JaxDevice, JaxFence
from kvkeep.devices.jax.programs import default_modes, page_copier
from kvkeep.errors import SettingsError
from kvkeep.host.limits import available_memory
from kvkeep.host.sizes import enough, format_size
from kvkeep.paged.geometry import Geometry, no_room_error


class JaxPages:
    """A `device` for `PagedCache`. Each set of arrays is a list that describes one page of each segment.

    Give one set for each group, or fewer: a group then uses the first set with its sizes, and shares it with others.
    """

    def __init__(self, *sets: Sequence[jax.ShapeDtypeStruct], page_axis: int = 0, staging: int | str = STAGING) -> None:
        for pages in sets:
            if not isinstance(pages, Sequence) or not all(isinstance(page, jax.ShapeDtypeStruct) for page in pages):
                raise TypeError(f"a set of arrays must be a list of jax.ShapeDtypeStruct, not {pages!r}")
            if not all(0 <= page_axis <= page.ndim for page in pages):
                raise ValueError(f"page_axis={page_axis} lies outside the arrays")
        self.sets, self.page_axis, self.staging = sets, page_axis, staging

    def slab_bytes(self, geometry: Geometry) -> int:
        """Arrays have a type, so unlike bytes they cannot pass from one set to another: a slab has room in each."""
        groups = {owner: group for group, owner in enumerate(self.owners(geometry.layout))}.values()
        return sum(geometry.slab_pages[group] * geometry.layout.groups[group].page_bytes for group in groups)

    def owners(self, layout: Layout) -> list[int]:
        """The set that each group uses."""
        sizes = [tuple(page.size * page.dtype.itemsize for page in pages) for pages in self.sets]
        wanted = [group.segments for group in layout.groups]
        if sizes == wanted:
            return list(range(len(sizes)))
        if set(sizes) != set(wanted) or len(set(sizes)) < len(sizes):
            raise ValueError(f"the groups have segments of {wanted} bytes, but the sets of arrays have {sizes}")
        return list(map(sizes.index, wanted))

    def __call__(self, geometry: Geometry) -> "JaxArena":
        return JaxArena(geometry, self)


class JaxArena(JaxDevice):
    """Allocates the arrays that a `JaxPages` describes, and owns them."""

    def __init__(self, geometry: Geometry, pages: JaxPages) -> None:
        owners = pages.owners(geometry.layout)
        counts = {owner: geometry.page_count(group) for group, owner in enumerate(owners)}
        if jax.default_backend() == "cpu" and geometry.size > (free := available_memory()):
            raise no_room_error(geometry.size, free, "cpu")  # The system would grant it, and later kill the process.
        try:
            sets = [[_zeros(page, counts[at], pages.page_axis) for page in each] for at, each in enumerate(pages.sets)]
            jax.block_until_ready(sets)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise SettingsError(
                f"device_size: {format_size(geometry.size)} is more than the device has free. "
                f"Example: {enough(geometry.size // 2)}"
            ) from None
        self._sets: list[list[jax.Array]] = sets
        super().__init__(
            geometry.layout,
            lambda group: sets[owners[group]],
            lambda group, arrays: sets.__setitem__(owners[group], arrays),
            page_axis=pages.page_axis,
            staging=pages.staging,
        )
        self._copiers = [(bank, page_copier(bank.spec, bank.count)) for bank in self.live.banks]

    @contextlib.contextmanager
    def arrays(self) -> Iterator[list[list[jax.Array]]]:
        with self.hold():
            yield self._sets
            self.live.check()

    def fence(self) -> JaxFence:
        if self.live.lock.is_held():
            raise RuntimeError("leave `with cache.arrays()` before calling the cache: its copies wait for the arrays")
        return super().fence()

    def copy(self, group: int, sources: Sequence[int], targets: Sequence[int]) -> None:
        with self.hold():
            for bank, copier in self._copiers:
                for source, target in zip(sources, targets, strict=True) if bank.group == group else ():
                    with default_modes(bank.spec.dtype):
                        self.live.replace(bank, copier(self.live.current(bank), np.int32(source), np.int32(target)))


def _zeros(page: jax.ShapeDtypeStruct, count: int, axis: int) -> jax.Array:
    sharding = page.sharding
    if isinstance(sharding, NamedSharding):
        spec = [*sharding.spec, *[None] * (page.ndim - len(sharding.spec))]
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*spec[:axis], None, *spec[axis:]))
    return jnp.zeros((*page.shape[:axis], count, *page.shape[axis:]), page.dtype, device=sharding)
