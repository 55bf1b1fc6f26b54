"""The scheduler's policy follows the tiers that really exist."""

import pytest

from kvkeep import PagesLostError, Scheduler
from kvkeep.host.memory import HostMemory
from kvkeep.paged.sequence import Sequence
from tests.support.engine import FULL, sequence
from tests.support.paged import CheckingEngine, RefusingPinner, answer


def crowd(engine):
    """Three requests start together, and no two of them can finish side by side."""
    scheduler = Scheduler(engine.cache)
    requests = [scheduler.add(sequence(14, seed), 30) for seed in range(3)]
    engine.drain(scheduler, limit=200)
    assert [request.output for request in requests] == [answer(sequence(14, seed), 30) for seed in range(3)]
    return scheduler.suspended, scheduler.recomputed


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_with_a_tier_requests_are_suspended_and_no_token_is_computed_twice(tier, disk):
    with CheckingEngine(FULL, 12, **{tier: {"ram": "1MiB", "disk": disk}[tier]}) as engine:
        assert (crowd(engine), engine.computed) == ((2, 0), 3 * 43)


@pytest.mark.parametrize("ram", [0, "512B"])
def test_with_no_room_in_any_tier_they_are_recomputed(ram):
    with CheckingEngine(FULL, 12, ram=ram) as engine:
        assert crowd(engine) == (0, 2)
        assert engine.computed > 3 * 43


def test_a_request_that_its_tier_has_lost_is_recomputed():
    with CheckingEngine(FULL, 12, ram="4KiB") as engine:
        assert crowd(engine) == (2, 1)  # The tier has room for either of the two, and not for both.


def test_when_pinning_fails_they_are_suspended_to_pageable_memory(caplog):
    with CheckingEngine(FULL, 12, ram="4MiB", pinner=RefusingPinner()) as engine:
        assert (crowd(engine), engine.computed) == ((2, 0), 3 * 43)
        engine.cache.store.wait_for_pinning()
    assert caplog.text.count("The rest is pageable") == 1


def test_twin_without_the_fallback_a_failure_to_pin_loses_them(monkeypatch):
    monkeypatch.setattr(HostMemory, "reserve", lambda _, end, pinner: pinner.pin(0, end))
    with CheckingEngine(FULL, 12, ram="4MiB", pinner=RefusingPinner()) as engine:
        assert crowd(engine) == (2, 2)


def test_twin_a_scheduler_that_trusts_a_missing_tier_never_gets_further(monkeypatch):
    monkeypatch.setattr(Scheduler, "_can_suspend", lambda *_: True)
    monkeypatch.setattr(Scheduler, "_recompute", lambda _, request: Sequence.resume(request.sequence))
    with CheckingEngine(FULL, 12) as engine:
        scheduler = Scheduler(engine.cache)
        for seed in range(3):
            scheduler.add(sequence(14, seed), 30)
        for _ in range(3):
            with pytest.raises(PagesLostError):
                engine.drain(scheduler)
        assert len(scheduler) == 2
