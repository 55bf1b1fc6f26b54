"""Layered loads on the simulated device, whose streams run late and in a random order."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvkeep import Full, Group, Layout, Lease, Store, Window
from kvkeep.core.stages import stage_count, stage_of, stage_segments
from kvkeep.devices.simulated import SimulatedDevice
from tests.support.engine import HYBRID, Engine, page_bytes, sequence
from tests.support.stages import LastStage

LAYERS = Layout((Group(Full(), 4, (32,) * 8), Group(Window(10), 4, (32,) * 3)))
TOKENS = sequence(65)


@pytest.fixture(params=["private", "shared"])
def store(request, ram_folder):
    folder = ram_folder if request.param == "shared" else None
    with Store(ram="1MiB", ram_folder=folder, disk="off", chunk_tokens=16, timeout=60) as opened:
        yield opened


def start(engine, store):
    request = engine.prepare_load(TOKENS, 64)
    return request, store.load(request.keys, request.spans, fence=engine.device.fence(), lease=Lease(), layered=True)


def read_layer(engine, request, group, segment, seen):
    """Run one layer on the compute stream, and note whether its bytes were right."""

    def read():
        span, where = request.spans[group], slice(32 * segment, 32 * segment + 32)
        right = [page_bytes(LAYERS, TOKENS, group, page)[where] for page in span.run]
        seen.append(np.array_equal(engine.device.pages[group][list(span.pages), where], right))

    engine.device.launch(read)
    engine.device.fence().wait(0)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("waits", [True, False], ids=["guarded", "twin"])
def test_the_first_layer_computes_before_the_last_has_loaded_and_none_before_its_own(store, monkeypatch, seed, waits):
    engine, stage, seen = Engine(LAYERS, seed=seed), LastStage(monkeypatch, SimulatedDevice), []
    engine.save(store, TOKENS)
    request, load = start(engine, store)
    for group, segment in [(0, 0), (1, 0), (0, 1), (0, 2), (1, 1), (0, 3), (0, 4), (0, 5), (1, 2), (0, 6), (0, 7)]:
        if waits or not seen:
            assert store.wait_for_layer(load, LAYERS.groups[group], segment)
        read_layer(engine, request, group, segment, seen)
        if waits and len(seen) == 1:
            stage.first_layer_has_run()
    stage.first_layer_has_run()
    assert (store.wait(load), load.complete, load.stages, stage.overlapped()) == (True, True, 8, True)
    assert all(seen) == waits
    assert (store.stats().hit_tokens, store.stats().leases) == ({"ram": 64}, 0)


@pytest.mark.parametrize("fault", ["error", "cancel"])
def test_a_load_that_ends_early_brings_no_page(store, monkeypatch, fault):
    engine, stage = Engine(LAYERS), LastStage(monkeypatch, SimulatedDevice, fails=True)
    engine.save(store, TOKENS)
    _, load = start(engine, store)
    wait = partial(store.wait_for_layer, load, LAYERS.groups[0])
    assert wait(0)
    if fault == "cancel":
        store.cancel(load)
    stage.go.set()
    assert (wait(7), wait(0), any(pages.any() for pages in load.present)) == (False, False, False)


def test_unverified_records_and_recurrent_states_are_loaded_whole(disk, monkeypatch):
    LastStage(monkeypatch, SimulatedDevice)
    for layout, ram in ((LAYERS, 0), (HYBRID, "1MiB")):
        with Store(ram=ram, disk=disk, chunk_tokens=16, timeout=60) as store:
            engine = Engine(layout)
            engine.save(store, TOKENS)
            request, request.ticket = start(engine, store)
            assert store.wait_for_layer(request.ticket, layout.groups[0], 0)
            assert (request.ticket.stages, request.ticket.done, engine.wrong_pages(request)) == (1, True, [])


@given(st.integers(1, 200), st.integers(1, 8))
def test_each_segment_comes_in_exactly_the_stage_that_is_waited_for(count, stages):
    group = Group(Full(), 16, (1,) * count)
    brought = [(segment, stage) for stage in range(stages) for segment in stage_segments(group, stage, stages)]
    assert brought == [(segment, stage_of(group, segment, stages)) for segment in range(count)]


def test_a_stage_copies_enough_of_each_chunk_to_be_worth_a_call():
    llama = Layout((Group(Full(), 16, (32 << 10,) * 64),))
    assert [stage_count(llama, size << 10) for size in (1000, 2048, 8192)] == [1, 4, 8]
