"""`PagedCache` on JAX arrays."""

import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvkeep import Full, Group, JaxPages, Layout, PagedCache, SettingsError, State, Window
from kvkeep.devices.jax.job_copier import JobCopier
from tests.support.faults import Stall
from tests.support.jax_engine import PLATFORMS, brake, devices, page_bytes, sharding, write

pytestmark = [pytest.mark.jax, pytest.mark.slow]

PAGE, WIDTH, PAGES = 4, 16 << 10, 32
LAYOUT = Layout([Group(Full(), PAGE, [WIDTH, WIDTH])])


def spec(shape=(WIDTH,), dtype=np.uint8, where=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=where or jax.sharding.SingleDeviceSharding(devices()[0]))


def open_cache(platform="cpu", **options):
    pages = JaxPages([spec(where=jax.sharding.SingleDeviceSharding(devices(platform)[0]))] * 2)
    options = {"disk": "off", "timeout": 30, **options}
    return PagedCache(LAYOUT, "model", device_size=PAGES * 2 * WIDTH, device=pages, **options)


def content(tokens):
    """A token fills its quarter of each segment."""
    return np.tile(np.repeat(np.reshape(tokens, (-1, PAGE)).astype(np.uint8), WIDTH // PAGE, axis=1), 2)


def prefill(cache, tokens, zero=0):
    sequence = cache.open()
    sequence.resize(len(tokens))
    with cache.arrays() as kv:
        kv[0] = write(kv[0], np.array(sequence.table()), content(tokens), zero)
    sequence.advance(len(tokens))
    sequence.commit(tokens)
    return sequence


def read(cache, sequence):
    with cache.arrays() as kv:
        return np.hstack([page_bytes(array) for array in kv[0]])[sequence.table()]


@pytest.mark.parametrize("platform", PLATFORMS)
def test_eviction_waits_for_neither_the_running_step_nor_the_host_copy(platform, monkeypatch):
    first, second = (list(range(start, start + PAGE * PAGES)) for start in (0, 100))
    with open_cache(platform, save="on_eviction") as cache:
        with brake(devices(platform)[0]) as zero, Stall(monkeypatch, JobCopier, "to_host"):
            prefill(cache, first, zero).close()
            prefill(cache, second, zero).close()
            assert not cache.store.stats().saved_bytes["ram"]
        for tokens in (first, second):
            with cache.open([*tokens, 0]) as sequence:
                assert sequence.history == len(tokens)
                assert np.array_equal(read(cache, sequence), content(tokens))
        assert not sum(cache.store.stats().dropped_saves.values())
        cache.check()


def test_a_sequence_resumes_while_its_eviction_is_still_on_the_way(monkeypatch):
    tokens = list(range(PAGE * PAGES))
    with open_cache(save="on_eviction") as cache, Stall(monkeypatch, JobCopier, "to_host") as stall:
        sequence = prefill(cache, tokens)
        sequence.suspend()
        prefill(cache, [7] * len(tokens)).close()
        # The save can go on only once the resume waits for it.
        clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: stall.__exit__() or time.sleep(seconds))
        monkeypatch.setattr("kvkeep.paged.offloader.time", clock)
        sequence.resume()
        assert np.array_equal(read(cache, sequence), content(tokens))


def test_a_hit_in_the_middle_of_a_page_copies_it_after_the_running_step():
    with open_cache() as cache:
        with brake(devices()[0]) as zero:
            first = prefill(cache, list(range(8)), zero)
            second = cache.open([0, 1, 2, 3, 4, 5, 99, 99])
        assert second.history == 6
        assert second.table()[1] != first.table()[1]
        assert np.array_equal(read(cache, second), content(range(8)))


def test_groups_with_the_same_pages_share_arrays_and_all_sets_fit_in_device_size(disk):
    layout = Layout([Group(Full(), 4, [4096] * 2), Group(Window(8), 4, [4096] * 2), Group(State(), 8, [2048])])
    attention = [spec((4, 4, 128), jnp.bfloat16, sharding("x"))] * 2
    pages = JaxPages(attention, [spec((4, 128), jnp.float32, sharding())], page_axis=1)
    tokens, seen = list(range(24)), []

    for restarted in (False, True):
        with PagedCache(layout, "model", device_size="1MiB", device=pages, disk=disk, timeout=30) as cache:
            sequence = cache.open([*tokens, 0])
            assert sequence.history == 24 * restarted
            sequence.resize(24)
            with cache.arrays() as kv:
                assert [len(arrays) for arrays in kv] == [2, 1]
                assert kv[0][0].sharding.shard_shape(kv[0][0].shape)[0] == 2
                assert 0.95 < sum(array.nbytes for arrays in kv for array in arrays) / 2**20 <= 1
                if not restarted:
                    noise = np.random.default_rng(0).standard_normal
                    kv[:] = jax.tree.map(lambda a: jax.device_put(noise(a.shape).astype(a.dtype), a.sharding), kv)  # noqa: B023
            if not restarted:
                sequence.advance(24)
                sequence.commit(tokens, mark=True)
            tables = [sequence.table(group)[sequence.table(group) >= 0] for group in range(3)]
            with cache.arrays() as kv:
                seen.append([page_bytes(kv[at // 2][-1], 1)[table].tobytes() for at, table in enumerate(tables)])
    assert seen[0] == seen[1]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"segments of \[\(16384, 16384\)\] bytes, but the sets .* \[\(16384,\)\]"):
        PagedCache(LAYOUT, "model", device_size="1MiB", device=JaxPages([spec()]), disk="off")
    with pytest.raises(SettingsError, match=r"device_size: .* is more than"):
        PagedCache(LAYOUT, "model", device_size="64TiB", device=JaxPages([spec()] * 2), disk="off")
    with pytest.raises(TypeError, match=r"list of jax\.ShapeDtypeStruct"):
        JaxPages(spec())
    with open_cache() as cache:
        with pytest.raises(TypeError, match=r"use arrays\(\)"):
            cache.tensor(0, 0, None)
        sequence = prefill(cache, [1, 2, 3, 4])
        with pytest.raises(RuntimeError, match="before calling the cache"), cache.arrays():
            cache.flush()
        with pytest.raises(ValueError, match="has been donated"), cache.arrays() as kv:
            lost = write(kv[0], np.array(sequence.table()), content([1, 2, 3, 4]), 0)
        kv[0] = lost


def test_the_copy_kernel_is_refused_at_the_start(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(SettingsError, match="copier: the kernel copies torch tensors"):
        open_cache(copier="kernel")
