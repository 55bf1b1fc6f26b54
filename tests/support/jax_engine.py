"""The checking engine on JAX: every write is a dispatched step that donates all the arrays."""

import contextlib
import ctypes
import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kvkeep import JaxDevice
from kvkeep.devices.jax import job_copier, programs
from kvkeep.devices.jax.live_arrays import LiveArrays
from kvkeep.host.memory import allocate
from tests.support import engine as checking

PLATFORMS = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


@functools.cache
def devices(platform="cpu"):
    """The first call starts JAX, with four CPU devices. No other test's processes inherit the flag."""
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"
    with mock.patch.dict(os.environ, XLA_FLAGS=flags, XLA_PYTHON_CLIENT_PREALLOCATE="false"):
        return jax.devices(platform)


def sharding(*spec):
    return NamedSharding(Mesh(np.array(devices()).reshape(2, 2), ("x", "y")), PartitionSpec(*spec))


def array(raw, shape, dtype, where):
    return jax.device_put(raw.view(jnp.dtype(dtype)).reshape(shape), where, may_alias=False)


def page_bytes(array, axis=0):
    """As [page, byte]."""
    return np.moveaxis(np.array(array), axis, 0).copy().view(np.uint8).reshape(array.shape[axis], -1)


def as_on_an_accelerator(monkeypatch):
    """Unflattened gathers, pinned host memory and uploads in one block. Only the compiler's options stay the CPU's."""
    for module in (job_copier, programs):
        monkeypatch.setattr(module, "has_host_memory", lambda _: False)
    monkeypatch.setattr("kvkeep.devices.jax.pieces.programs", _accelerator_programs)
    monkeypatch.setattr(job_copier, "_pinned", job_copier._pinned.__wrapped__)


_accelerator_programs = functools.cache(programs.Programs)


@jax.jit
def _spin(flag, turns):
    """The sines also keep JAX from running this on the calling thread, as it does with cheap programs and callbacks."""
    _, waves = jax.lax.while_loop(
        lambda state: (flag[state[0] % len(flag)] == 0) & (state[0] < turns),
        lambda state: (state[0] + 1, jnp.sin(state[1])),
        (0, jnp.ones(4096)),
    )
    return (waves.sum() < 0).astype(np.int32)


@contextlib.contextmanager
def brake(device):
    """A zero that is not ready until the block ends, nor is any step that takes it.

    A program on the CPU sees the host's memory change. One on a GPU just runs for some seconds.
    """
    flag = allocate(4096)
    try:
        yield _spin(jax.device_put(flag, device), 2**31 - 1 if device.platform == "cpu" else 10**6)
    finally:
        flag[:] = 1


@functools.partial(jax.jit, donate_argnums=0)
def write(arrays, numbers, rows, zero):
    """`rows` has the bytes of whole pages."""
    cuts = np.cumsum([array.shape[1] for array in arrays])[:-1]
    parts = jnp.split(rows, cuts, axis=1)
    return [array.at[numbers + zero].set(part, mode="drop") for array, part in zip(arrays, parts, strict=True)]


class JaxEngine(checking.Engine):
    def __init__(self, platform="cpu", layout=checking.FULL, pages=256, **options):
        super().__init__(layout, pages)
        self.where, self.pages, self.zero = devices(platform)[0], pages, np.int32(0)
        self.kv = {
            index: [jnp.zeros((pages, size), np.uint8, device=self.where) for size in group.segments]
            for index, group in enumerate(layout.groups)
        }
        self.device = JaxDevice(layout, self.kv.__getitem__, self.kv.__setitem__, **options)
        self.devices = []

    @contextlib.contextmanager
    def slow_step(self):
        """Steps that are dispatched in the block start to write when it ends."""
        with brake(self.where) as self.zero:
            yield
        self.zero = np.int32(0)

    def step(self, request, content):
        for span in request.spans:
            numbers = np.full(self.pages, self.pages, np.int32)
            rows = np.zeros((self.pages, self.layout.groups[span.group].page_bytes), np.uint8)
            for at, page in enumerate(span.run):
                numbers[at], rows[at] = span.pages[at], content(span.group, page)
            with self.device.hold():
                self.kv[span.group] = write(self.kv[span.group], numbers, rows, self.zero)

    def scribble(self, request):
        self.step(request, lambda *_: 0xEE)

    def compute(self, tokens, **options):
        request = super().compute(tokens, **options)
        self.step(request, functools.partial(checking.page_bytes, self.layout, tokens))
        return request

    def prepare_load(self, tokens, length, held=0, **options):
        request = super().prepare_load(tokens, length, held, **options)
        self.scribble(request)
        return request

    def wrong_pages(self, request):
        with self.device.hold():
            copies = {group: [jnp.copy(array) for array in arrays] for group, arrays in self.kv.items()}
        pages = {group: np.hstack(arrays) for group, arrays in copies.items()}
        return [
            (span.group, page)
            for span in request.spans
            for page, number in zip(span.run, span.pages, strict=True)
            if request.ticket.present[span.group][page]
            and not np.array_equal(
                pages[span.group][number], checking.page_bytes(self.layout, request.tokens, span.group, page)
            )
        ]


def read_by_address(monkeypatch, engine):
    """Saves read the pool's memory as a DMA engine would, with no regard for the steps. Donation keeps it in place."""
    memory = [
        np.ctypeslib.as_array(ctypes.cast(array.unsafe_buffer_pointer(), ctypes.POINTER(ctypes.c_uint8)), array.shape)
        for array in jax.block_until_ready(engine.kv[0])
    ]

    def to_host(_, moves):
        for chunk, placement in moves:
            chunk[:] = np.concatenate([segment[list(placement.pages)].ravel() for segment in memory])

    monkeypatch.setattr(job_copier.JobCopier, "snapshot", lambda *_: False)
    monkeypatch.setattr(job_copier.JobCopier, "to_host", to_host)


def use_first_handles(monkeypatch, engine):
    first = list(engine.kv[0])
    monkeypatch.setattr(LiveArrays, "check", lambda _: None)
    monkeypatch.setattr(LiveArrays, "current", lambda _, bank: first[bank.members])
