"""The XLA programs that move pages: a gather into staging, a scatter from it, and a copy. All work in place.

Each runs shard by shard, so no byte crosses from one device to another.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from kvkeep.errors import UnsupportedError

Numbers = npt.NDArray[np.int32]

_NARROW = "bf16 f16 f8e3m4 f8e4m3 f8e4m3b11fnuz f8e4m3fn f8e4m3fnuz f8e5m2 f8e5m2fnuz f8e8m0fnu"
_WIDENING = ",".join(f"float-normalization-{name}" for name in _NARROW.split())
"""On the CPU these passes widen a whole pool to scatter into it, which copies it and rewrites its NaNs. A bitcast to
integers would copy it too."""
_CPU_OPTIONS = {"xla_disable_hlo_passes": _WIDENING, "xla_cpu_prefer_vector_width": 512}
_TOKEN_FLOPS = 1024
"""On the CPU, JAX runs a program with less arithmetic than this on the calling thread, however much it copies."""


class Shard(NamedTuple):
    """The pages of an array that one device holds."""

    pages: slice
    within: tuple[slice, ...]
    """Its part of each of those pages."""


@dataclass(frozen=True)
class ArraySpec:
    """The shape, dtype and sharding of an array of pages: all that a compiled program depends on."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    format: Format
    axis: int
    """The axis that counts pages."""

    @property
    def sharding(self) -> Sharding:
        return self.format.sharding

    @property
    def first_device(self) -> Any:
        return min(self.sharding.device_set, key=lambda device: device.id)

    @functools.cached_property
    def page_shape(self) -> tuple[int, ...]:
        return self.shape[: self.axis] + self.shape[self.axis + 1 :]

    @functools.cached_property
    def page_bytes(self) -> int:
        return prod(self.page_shape) * self.dtype.itemsize

    @functools.cached_property
    def shard_pages(self) -> int:
        return int(self.sharding.shard_shape(self.shape)[self.axis])

    @functools.cached_property
    def shard_page_shape(self) -> tuple[int, ...]:
        shape = self.sharding.shard_shape(self.shape)
        return (*shape[: self.axis], *shape[self.axis + 1 :])

    @functools.cached_property
    def shards(self) -> dict[Any, Shard]:
        """By device, with one replica of each shard."""
        first: dict[tuple[range, ...], Any] = {}
        for device, index in self.sharding.devices_indices_map(self.shape).items():
            first.setdefault(tuple(range(size)[cut] for size, cut in zip(self.shape, index, strict=True)), device)
        cuts = [(device, [slice(run.start, run.stop) for run in runs]) for runs, device in first.items()]
        return {device: Shard(index.pop(self.axis), tuple(index)) for device, index in cuts}

    @functools.cached_property
    def partition(self) -> tuple[Any, ...]:
        """The mesh axes that each dimension is split over."""
        split = tuple(self.sharding.spec) if isinstance(self.sharding, NamedSharding) else ()
        return split + (None,) * (len(self.shape) - len(split))

    def sharded(self, *partition: Any) -> Sharding:
        """Another sharding over the same devices."""
        if isinstance(self.sharding, NamedSharding):
            return NamedSharding(self.sharding.mesh, PartitionSpec(*partition))
        return self.sharding


class Programs:
    """Moves `rows` pages of `count` arrays with one spec. Rows that are not needed name a page beyond the last.

    Each shard gathers into staging of its own, shaped [array, row, element]. If the page axis is sharded, only
    the row of a page's owner means anything.
    """

    def __init__(self, spec: ArraySpec, count: int, rows: int) -> None:
        self.rows = rows
        self._spec, self._cpu = spec, has_host_memory(spec.sharding)
        pool = [jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=spec.format)] * count
        numbers = jax.ShapeDtypeStruct((rows,), np.int32, sharding=spec.sharded())
        token = jax.ShapeDtypeStruct((_TOKEN_FLOPS,), np.int32, sharding=spec.sharded())
        width = prod(spec.shard_page_shape) * len(spec.shards)
        names = tuple(jax.tree.leaves(spec.partition)) or None
        self.gather_buffer = jax.ShapeDtypeStruct(
            (count, rows, width), spec.dtype, sharding=spec.sharded(None, None, names)
        )
        self.gather_bytes: int = count * rows * width * spec.dtype.itemsize
        # An accelerator wants one large transfer. The CPU transfers nothing, but would copy each slice of a block.
        lead = (rows,) if self._cpu else (count, rows)
        rest = spec.partition[: spec.axis] + spec.partition[spec.axis + 1 :]
        self._block = jax.ShapeDtypeStruct(
            (*lead, *spec.page_shape), spec.dtype, sharding=spec.sharded(*[None] * len(lead), *rest)
        )
        blocks = [self._block] * count if self._cpu else self._block
        # As constants, these would make XLA compile one kernel for each array.
        with default_modes(spec.dtype):
            self._places = jax.device_put([np.int32(at) for at in range(count)], spec.sharded())
        places = [jax.ShapeDtypeStruct((), np.int32, sharding=spec.sharded())] * count
        self._gather = _compile(
            spec, self._gathered, (self.gather_buffer, pool, numbers, places), (self.gather_buffer, token)
        )
        self._scatter = _compile(spec, self._scattered, (pool, blocks, numbers), (pool, token))

    def blank(self) -> jax.Array:
        """A new gather buffer. It is uploaded, since a program to make it would queue behind the engine's steps."""
        zeros = np.zeros(self.gather_buffer.shape, self._spec.dtype)
        with default_modes(self._spec.dtype):
            return cast(jax.Array, jax.device_put(zeros, self.gather_buffer.sharding))

    def gather(self, staging: jax.Array, arrays: list[jax.Array], numbers: Numbers) -> tuple[jax.Array, jax.Array]:
        """Donates `staging`. Returns its successor, and a token that is ready when that is."""
        with default_modes(self._spec.dtype):
            successor, token = self._gather(staging, arrays, numbers, self._places)
        return successor, token

    def upload(self, staging: npt.NDArray[Any]) -> Any:
        """Host staging, shaped [array, row, *page], as `scatter` takes it. JAX may read it until that has ended."""
        blocks, sharding = list(staging) if self._cpu else staging, self._block.sharding
        # Left to `scatter`, shards would be cut out and copied while the engine waits for the lock.
        with default_modes(self._spec.dtype):
            return blocks if self._cpu and sharding.num_devices == 1 else jax.device_put(blocks, sharding)

    def scatter(self, arrays: list[jax.Array], uploaded: Any, numbers: Numbers) -> tuple[list[jax.Array], jax.Array]:
        """Donates `arrays`. Returns their successors, and a token that is ready when they are."""
        with default_modes(self._spec.dtype):
            successors, token = self._scatter(arrays, uploaded, numbers)
        return successors, token

    def _gathered(
        self, staging: jax.Array, pool: list[jax.Array], numbers: jax.Array, places: list[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        axis, own = self._spec.axis, self._shard_numbers(numbers)
        for array, place in zip(pool, places, strict=True):
            # Long rows make fast loops on the CPU. In an accelerator's tiled memory, this reshape may be a copy.
            source = array.reshape(*array.shape[: axis + 1], -1) if self._cpu else array
            pages = jnp.moveaxis(jnp.take(source, own, axis, mode="clip"), axis, 0).reshape(self.rows, -1)
            staging = lax.dynamic_update_index_in_dim(staging, pages, place, 0, allow_negative_indices=False)
        return staging, _token(numbers)

    def _scattered(self, pool: list[jax.Array], staging: Any, numbers: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        axis = self._spec.axis
        where = (*[slice(None)] * axis, self._shard_numbers(numbers))
        successors = [
            array.at[where].set(jnp.moveaxis(pages, 0, axis), mode="drop")
            for array, pages in zip(pool, staging, strict=True)
        ]
        return successors, _token(numbers)

    def _shard_numbers(self, numbers: jax.Array) -> jax.Array:
        """Page numbers within this shard. Those of other shards lie beyond its end."""
        spec = self._spec
        if spec.shard_pages == spec.shape[spec.axis]:
            return numbers
        numbers = numbers - lax.axis_index(spec.partition[spec.axis]) * spec.shard_pages
        return jnp.where(numbers < 0, spec.shard_pages, numbers)


@functools.lru_cache(maxsize=64)
def page_copier(spec: ArraySpec, count: int) -> Callable[..., list[jax.Array]]:
    """Compile `copy(arrays, source, target)`, which donates the arrays. Their page axis must not be sharded."""

    def copy(pool: list[jax.Array], source: jax.Array, target: jax.Array) -> list[jax.Array]:
        pages = lax.optimization_barrier([lax.dynamic_slice_in_dim(array, source, 1, spec.axis) for array in pool])
        return [lax.dynamic_update_slice_in_dim(*pair, target, spec.axis) for pair in zip(pool, pages, strict=True)]

    pool = [jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=spec.format)] * count
    number = jax.ShapeDtypeStruct((), np.int32, sharding=spec.sharded())
    return _compile(spec, copy, (pool, number, number), pool)


programs = functools.lru_cache(maxsize=64)(Programs)


@contextlib.contextmanager
def default_modes(dtype: np.dtype[Any]) -> Iterator[None]:
    """Suspend the engine's JAX modes. A check for NaNs would wait for the step, and raise after the donation."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        jax.enable_x64(dtype.itemsize > 4),
    ):
        yield


def _compile(
    spec: ArraySpec, function: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any
) -> Callable[..., Any]:
    sharding = spec.sharding
    if isinstance(sharding, NamedSharding):
        ins, outs = jax.tree.map(lambda struct: struct.sharding.spec, (inputs, outputs))
        function = jax.shard_map(function, mesh=sharding.mesh, in_specs=ins, out_specs=outs, check_vma=False)
    jitted = jax.jit(
        function,
        donate_argnums=0,
        keep_unused=True,
        out_shardings=jax.tree.map(lambda struct: struct.format, outputs),
        compiler_options=_CPU_OPTIONS if next(iter(sharding.device_set)).platform == "cpu" else None,
    )
    with jax.set_mesh(None), default_modes(spec.dtype):  # The caller's mesh has no say in it.
        return cast(Callable[..., Any], jitted.lower(*inputs).compile())


def _token(numbers: jax.Array) -> jax.Array:
    """A small output that is ready when its program has ended, and is never donated."""
    return numbers[0] + jnp.arange(_TOKEN_FLOPS, dtype=np.int32)


def has_host_memory(sharding: Sharding) -> bool:
    return all(device.platform == "cpu" for device in sharding.device_set)


@functools.cache
def check_exact(dtype: np.dtype[Any], device: Any) -> None:
    """Refuse a dtype unless this device's compiler moves its bits untouched: every pattern, for 8 and 16 bits."""
    words = np.arange(1 << 16, dtype=np.uint16)
    pages = np.tile(np.concatenate([words, words[:1], words, words[1:]]), 2).view(dtype).reshape(4, -1)
    with jax.set_mesh(None), default_modes(dtype):
        pool = jax.device_put(pages, device, may_alias=False)
        moves = Programs(ArraySpec(pool.shape, dtype, pool.format, 0), 1, 2)
        sources, targets = np.array([[0, 1], [3, 2]], np.int32)
        gathered = np.asarray(moves.gather(moves.blank(), [pool], sources)[0])
        (pool,), _ = moves.scatter([pool], moves.upload(gathered), targets)
        result = np.asarray(pool)
    if result.tobytes() != pages[[0, 1, 1, 0]].tobytes():
        raise UnsupportedError(
            f"XLA does not keep the exact bytes of {dtype} on {device}; hold these pages as unsigned integers"
        )
