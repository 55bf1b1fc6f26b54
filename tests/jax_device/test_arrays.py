"""Shards, dtypes, compilations, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvkeep import Full, Group, JaxDevice, Keys, Layout, Lease, SettingsError, Span, Store, UnsupportedError
from kvkeep.devices.jax import job_copier, programs
from kvkeep.devices.jax.live_arrays import LiveArrays
from tests.support import jax_engine
from tests.support.faults import records
from tests.support.jax_engine import PLATFORMS, devices, page_bytes, sharding

pytestmark = [pytest.mark.jax, pytest.mark.slow]

PAGES = 64
SOURCES, TARGETS = (np.random.default_rng(seed).permutation(PAGES)[:41] for seed in (1, 2))


class Pages:
    """Three arrays of random bits, NaNs among them."""

    def __init__(self, where, dtype="bfloat16", page=(4, 4, 64), axis=0, seed=0):
        shape, self.axis = (*page[:axis], PAGES, *page[axis:]), axis
        size = int(np.prod(page)) * jnp.dtype(dtype).itemsize
        raw = np.random.default_rng(seed).integers(0, 256, (3, PAGES * size), np.uint8)
        self.kv = {0: [jax_engine.array(row, shape, dtype, where) for row in raw]}
        layout = Layout([Group(Full(), 4, [size] * 3)])
        self.device = JaxDevice(layout, self.kv.__getitem__, self.kv.__setitem__, page_axis=axis, staging="1MiB")
        self.keys = Keys(layout, "model", range(4 * PAGES))

    def read(self):
        return np.stack([page_bytes(array, self.axis) for array in self.kv[0]])

    def save(self, store, pages=SOURCES):
        store.save(self.keys, [Span(0, 0, pages)], fence=self.device.fence(), lease=Lease())
        assert store.flush()

    def load(self, store, pages=TARGETS):
        ticket = store.load(self.keys, [Span(0, 0, pages)], fence=self.device.fence(), lease=Lease())
        assert store.wait(ticket)
        assert ticket.complete


def move(source, target, **settings):
    expected = target.read()
    expected[:, TARGETS] = source.read()[:, SOURCES]
    with Store(**{"disk": "off", "timeout": 30, **settings}) as store:
        source.save(store)
        target.load(store)
        assert np.array_equal(target.read(), expected)
        return store.stats()


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "float32", "int8"])
def test_every_bit_survives_in_the_loaded_pages_and_in_the_others(dtype, platform):
    where = devices(platform)[0]
    move(Pages(where, dtype), Pages(where, dtype, seed=1))


@pytest.mark.parametrize(
    ("name", "value"),
    [("jax_debug_nans", True), ("jax_debug_infs", True), ("jax_disable_jit", True), ("jax_transfer_guard", "disallow")],
)
def test_modes_for_debugging_the_engine_leave_the_copies_alone(name, value):
    programs.programs.cache_clear()
    programs.check_exact.cache_clear()
    before = getattr(jax.config, name)
    jax.config.update(name, value)  # For all threads, unlike a `with` block.
    try:
        move(Pages(devices()[0], "float16"), Pages(devices()[0], "float16", seed=1))
    finally:
        jax.config.update(name, before)


def test_64_bits_that_only_the_engine_s_thread_has_enabled():
    with jax.enable_x64(True):
        move(Pages(devices()[0], "float64"), Pages(devices()[0], "float64", seed=1))


def test_a_page_that_is_listed_many_times_fills_each_of_its_chunks():
    pages = Pages(devices()[0])
    with Store(disk="off", chunk_tokens=8, timeout=30) as store:
        pages.save(store, [5] * 6)
        pages.load(store, range(10, 16))
    assert (pages.read()[:, 10:16] == pages.read()[:, [5]]).all()


def test_twin_a_compiler_that_rewrites_nans_is_refused(monkeypatch):
    monkeypatch.setattr(programs, "_CPU_OPTIONS", {})
    with pytest.raises(UnsupportedError, match="exact bytes of bfloat16"):
        programs.check_exact.__wrapped__(jnp.dtype("bfloat16"), devices()[0])


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize(
    ("axis", "spec"),
    [
        (0, ()),
        (0, (None, None, "x")),
        (0, (None, None, ("y", "x"))),
        (0, (None, "y", "x")),
        (0, ("x", None, "y")),
        (0, (("x", "y"),)),
        (1, ("y",)),
        (1, ("y", "x")),
    ],
    ids=str,
)
def test_records_are_the_same_under_any_sharding_and_hold_replicas_once(axis, spec, accelerator, disk, monkeypatch):
    if accelerator:
        jax_engine.as_on_an_accelerator(monkeypatch)
    sharded, plain = Pages(sharding(*spec), axis=axis), Pages(devices()[3], seed=1)
    stats = move(sharded, plain, ram=0, disk=disk)
    assert stats.saved_bytes["disk"] == len(SOURCES) * sharded.device.layout.groups[0].page_bytes
    assert len(records(disk)) == 1
    move(Pages(devices()[0], seed=2), sharded)
    for array in sharded.kv[0]:
        assert array.sharding.is_equivalent_to(sharding(*spec), array.ndim)
        whole = np.array(array).view(np.uint16)
        assert all(np.array_equal(np.array(s.data).view(np.uint16), whole[s.index]) for s in array.addressable_shards)


def test_shards_are_copied_before_a_load_takes_its_turn(monkeypatch):
    pages, blocks, scatter = Pages(sharding(None, None, "x")), [], LiveArrays.scatter
    monkeypatch.setattr(LiveArrays, "scatter", lambda *arguments: blocks.extend(arguments[2]) or scatter(*arguments))
    move(pages, pages)
    assert {block.sharding.num_devices for block in blocks} == {4}


def test_a_mesh_with_explicit_axes_that_is_set():
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2, devices=devices())
    with jax.set_mesh(mesh):
        where = jax.NamedSharding(mesh, jax.P(None, None, "x"))
        move(Pages(where), Pages(where, seed=1))


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_gathers_go_to_pinned_memory_on_an_accelerator(platform, monkeypatch):
    if platform == "cpu":
        jax_engine.as_on_an_accelerator(monkeypatch)
    kinds, read = set(), job_copier.Gathered.read
    monkeypatch.setattr(
        job_copier.Gathered, "read", lambda *a: kinds.add(a[0]._result.sharding.memory_kind) or read(*a)
    )
    move(Pages(devices(platform)[0]), Pages(devices(platform)[0], seed=1))
    assert kinds == {"pinned_host"}


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_load_donates_and_needs_no_copy_of_the_pool(dtype, platform):
    pages = Pages(devices(platform)[0], dtype)
    before = list(pages.kv[0])
    addresses = [array.unsafe_buffer_pointer() for array in before]
    with Store(disk="off", timeout=30) as store:
        pages.save(store)
        pages.load(store)
    assert all(array.is_deleted() for array in before)
    assert [array.unsafe_buffer_pointer() for array in pages.kv[0]] == addresses

    kind = programs.ArraySpec((1 << 14, 4, 4, 64), jnp.dtype(dtype), pages.kv[0][0].format, 0)
    large = programs.Programs(kind, 2, 4)
    for program in (large._gather, large._scatter, programs.page_copier(kind, 2)):
        assert program.memory_analysis().temp_size_in_bytes < 32 * kind.page_bytes


def test_no_size_of_job_compiles_anything(caplog):
    pages = Pages(devices()[0])
    with Store(disk="off", timeout=30) as store, caplog.at_level("DEBUG", "jax"):
        for count in range(1, len(SOURCES), 3):
            pages.save(store, SOURCES[:count])
            pages.load(store, TARGETS[:count])
        assert "Compiling" not in caplog.text
        jax.jit(lambda: jnp.ones(3))()
        assert "Compiling" in caplog.text


def device_of(arrays, sizes=(64,), put=None, **options):
    kv = {0: arrays}
    return kv, JaxDevice(Layout([Group(Full(), 4, sizes)]), kv.__getitem__, put or kv.__setitem__, **options)


def zeros(shape=(8, 16), dtype="float32"):
    return jnp.zeros(shape, dtype, device=devices()[0])


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: device_of([zeros((8, 4))]), ValueError, r"segments of \(64,\) bytes, but its arrays have \(16,\)"),
        (lambda: device_of([np.zeros((8, 8))]), TypeError, "is a ndarray, not a jax.Array"),
        (lambda: device_of([zeros()] * 2, (64, 64)), ValueError, "one array twice"),
        (lambda: device_of([zeros()], page_axis=2), ValueError, "no pages along page_axis=2"),
        (lambda: device_of([zeros()], staging="lots"), SettingsError, "staging: .* Example"),
        (lambda: device_of([zeros()], put=lambda *_: None), ValueError, "what `put` was given"),
        (lambda: device_of([zeros((8, 64), "int4")]), UnsupportedError, "int4"),
    ],
)
def test_mistakes_are_named_at_the_start(make, error, words):
    with pytest.raises(error, match=words):
        make()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda arrays: arrays[0].delete(), "has been donated"),
        (lambda arrays: arrays.clear(), "as many arrays as segments"),
        (lambda arrays: arrays.insert(0, zeros(dtype="int32")), "is now int32"),
        (lambda arrays: arrays.insert(0, jax.device_put(arrays[0], sharding("x"))), "is now .*NamedSharding"),
    ],
)
def test_a_fence_names_arrays_that_have_changed(change, words):
    kv, device = device_of([zeros()])
    change(kv[0])
    with pytest.raises(ValueError, match=words):
        device.fence()
