"""Budgets count the right thing."""

import pytest

from kvkeep import Engine, RequestTooLargeError, Scheduler
from kvkeep.paged.claims import attended_tokens
from tests.support.engine import FULL, sequence
from tests.support.models import tiny
from tests.support.paged import WINDOWED, CheckingEngine
from tests.support.serving import ids


def busiest(engine, **limits):
    """The most requests, new tokens and attended tokens in a step, for prompts whose first 32 tokens are cached."""
    engine.serve(sequence(32))
    scheduler = Scheduler(engine.cache, **limits)
    for seed in range(1, 7):
        scheduler.add(sequence(32) + sequence(4, seed), 3)
    steps = [(len(s), sum(w.stop - w.start for w in s), sum(w.stop for w in s)) for s in engine.drain(scheduler)]
    return tuple(map(max, zip(*steps, strict=True)))


@pytest.mark.parametrize(
    ("limits", "most"),
    [
        ({}, (6, 24, 228)),
        ({"max_batch_size": 4}, (4, 16, 152)),
        ({"max_resident": 2}, (2, 8, 76)),
        ({"max_step_tokens": 5}, (3, 5, 111)),
        ({"max_attended_tokens": 120}, (3, 12, 114)),
    ],
)
def test_each_limit_binds_alone(limits, most):
    with CheckingEngine(FULL) as engine:
        assert busiest(engine, **limits) == most


def test_twin_counting_only_new_tokens_overruns_the_attended_ones(monkeypatch):
    monkeypatch.setattr("kvkeep.paged.scheduler.attended_tokens", lambda _, start, stop: stop - start)
    with CheckingEngine(FULL) as engine:
        assert busiest(engine, max_attended_tokens=120)[2] > 120


@pytest.mark.parametrize(("resident", "sizes"), [(6, [2, 2, 2, 0]), (None, [2, 0, 0, 0])])
def test_steps_in_flight_hold_more_requests_than_one_batch(resident, sizes):
    """The second case is the twin: with one limit for both, a pipeline has only one step in it."""
    with CheckingEngine(FULL) as engine:
        scheduler = Scheduler(engine.cache, max_batch_size=2, max_resident=resident)
        for seed in range(8):
            scheduler.add(sequence(5, seed), 2)
        assert [len(scheduler.step()) for _ in sizes] == sizes


def test_a_request_that_attends_to_too_much_is_refused_unless_a_window_bounds_it():
    with CheckingEngine(FULL) as engine, pytest.raises(RequestTooLargeError, match="from 16 to 42"):
        Scheduler(engine.cache, max_attended_tokens=16).add(sequence(40), 3)
    with CheckingEngine(WINDOWED) as engine:
        scheduler = Scheduler(engine.cache, max_attended_tokens=16)
        scheduler.add(sequence(40), 3)
        assert [work.stop for (work,) in engine.drain(scheduler)] == [16, 21, 26, 31, 36, 40, 41, 42]


@pytest.mark.parametrize(("start", "stop"), [(5, 4), (-1, 4)])
def test_a_negative_length_is_an_error(start, stop):
    with pytest.raises(ValueError, match="negative"):
        attended_tokens(FULL, start, stop)


def long_prefix_and_few_new_tokens(kv_dtype):
    model = tiny(num_hidden_layers=1)
    with Engine(model, device_size="128KiB", max_step_tokens=64, kv_dtype=kv_dtype, disk="off") as engine:
        engine.generate([ids(400)], 1)
        return [done.cached_tokens for done in engine.generate([ids(400) + ids(2, seed) for seed in range(1, 9)], 2)]


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
def test_the_workspace_fits_a_long_reused_prefix_with_few_new_tokens(kv_dtype):
    assert long_prefix_and_few_new_tokens(kv_dtype) == [400] * 8


def test_twin_a_workspace_for_the_new_tokens_is_too_small(monkeypatch):
    monkeypatch.setattr(
        "kvkeep.engine.engine.workspace_tokens", lambda geometry, batch, context, step, attended: [step]
    )
    with pytest.raises(RuntimeError, match="the workspace was planned for"):
        long_prefix_and_few_new_tokens("fp8")
