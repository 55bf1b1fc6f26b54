"""No copy without a fence."""

import threading

import pytest

from kvkeep import Lease, Store
from kvkeep.devices.simulated import SimulatedFence
from tests.support.engine import FULL, Engine, sequence
from tests.support.jax_engine import PLATFORMS, JaxEngine, read_by_address, use_first_handles
from tests.support.machine import run_machine

TOKENS = sequence(129)


@pytest.fixture
def store():
    with Store(disk="off") as store:
        yield store


def switch_off(monkeypatch):
    """Worker threads go ahead at once. The checking engine's own waits, which pass no time, still work."""
    wait = SimulatedFence.wait
    monkeypatch.setattr(SimulatedFence, "wait", lambda self, seconds: bool(seconds) or wait(self, seconds))


def test_copies_wait_for_earlier_writers(store):
    engine = Engine(FULL)
    engine.save(store, TOKENS)
    assert engine.fetch(store, TOKENS) == 128


def test_twin_an_unfenced_save_keeps_stale_bytes(store, monkeypatch):
    engine = Engine(FULL)
    with monkeypatch.context() as patch:
        switch_off(patch)
        engine.save(store, TOKENS)
    with pytest.raises(AssertionError, match="wrong bytes"):
        engine.fetch(store, TOKENS)


def test_twin_an_unfenced_load_is_overwritten(store, monkeypatch):
    engine = Engine(FULL)
    engine.save(store, TOKENS)
    switch_off(monkeypatch)
    with pytest.raises(AssertionError, match="wrong bytes"):
        engine.fetch(store, TOKENS)


def test_twin_the_state_machine_notices(monkeypatch):
    switch_off(monkeypatch)
    with pytest.raises(AssertionError, match="wrong bytes"):
        run_machine(examples=1000, shrink=False)


@pytest.mark.parametrize("fence", [{}, {"fence": None}])
def test_there_is_no_default_and_no_opt_out(store, fence):
    request = Engine(FULL).compute(TOKENS)
    for submit in (store.save, store.load):
        with pytest.raises(TypeError, match="fence"):
            submit(request.keys, request.spans, lease=Lease(), **fence)


def test_a_fence_that_is_never_reached_ends_in_a_miss_with_no_copy(monkeypatch):
    engine, copies = Engine(FULL), []
    monkeypatch.setattr(SimulatedFence, "wait", lambda _, seconds: threading.Event().wait(seconds))
    monkeypatch.setattr(engine.device, "to_host", copies.append)
    with Store(disk="off", timeout=0.05) as store:
        request = engine.start_save(store, TOKENS)
        assert store.wait(request.ticket, 30)
        assert store.lookup(request.keys) == 0
    assert (copies, request.releases) == ([], [True])


@pytest.mark.jax
@pytest.mark.parametrize("platform", PLATFORMS)
def test_on_jax_copies_follow_a_slow_writer_and_survive_later_donations(store, platform):
    engine = JaxEngine(platform)
    with engine.slow_step():
        request = engine.start_save(store, TOKENS)
        assert request.releases  # The pages are free already, and the next step takes them.
        engine.scribble(request)
        assert not request.ticket.visible
    assert store.flush()
    with engine.slow_step():
        request = engine.start_load(store, TOKENS, 128)
        assert store.wait(request.ticket)
    assert request.ticket.complete
    assert not engine.wrong_pages(request)


@pytest.mark.jax
def test_twin_on_jax_a_copy_that_does_not_wait_reads_stale_bytes(store, monkeypatch):
    engine = JaxEngine()
    with monkeypatch.context() as patch:
        read_by_address(patch, engine)
        with engine.slow_step():
            engine.save(store, TOKENS)
    with pytest.raises(AssertionError, match="wrong bytes"):
        engine.fetch(store, TOKENS)


@pytest.mark.jax
def test_twin_on_jax_a_handle_from_registration_is_retired(store, monkeypatch, caplog):
    engine = JaxEngine()
    use_first_handles(monkeypatch, engine)
    engine.save(store, TOKENS)
    assert engine.fetch(store, TOKENS) == 0
    assert "deleted" in caplog.text
