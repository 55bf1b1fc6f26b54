"""Hints and the trace, from `attach` and `Engine`."""

import pytest

import kvkeep
from kvkeep.planner import Trace
from tests.support.models import assert_as_cold, generate, text, tiny
from tests.support.serving import alone, assert_answers, check_each_step, ids, least_size


def traced(path):
    with Trace(path) as trace:
        return list(trace)


def test_attach_takes_hints_for_all_calls_and_for_one(tmp_path):
    model, prompt, hits = tiny(), text(70), []
    cold = generate(model, prompt, new=30)
    with kvkeep.attach(model, disk="off", chunk_tokens=32, hints={"save": False}, trace=tmp_path / "t") as kept:
        for hints in (None, kvkeep.Hints(), None):
            assert_as_cold(generate(model, prompt, new=30, hints=hints), cold)
            hits.append(kept.last.cached_tokens)
        with pytest.raises(kvkeep.SettingsError, match="nearest is keep_for"):
            generate(model, prompt, hints={"keep": 5})
    assert hits == [0, 0, 64]
    assert traced(tmp_path / "t") == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize(("hints", "hit"), [(None, 0), ({"keep_for": 60}, 64), ({"priority": 90}, 64)])
def test_a_kept_prefix_outlasts_other_calls(hints, hit):
    model = tiny()
    with kvkeep.attach(model, ram="128KiB", disk="off", chunk_tokens=32) as kept:
        for seed in range(8):
            generate(model, text(70, seed), new=1, hints=None if seed else hints)
            kept.flush()
        generate(model, text(70), new=1)
        assert kept.last.cached_tokens == hit


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_the_engine_keeps_nothing_of_requests_that_ask_so_even_under_pressure(family, tmp_path, monkeypatch):
    model, prompts = tiny(family), [ids(17, 1), ids(18, 2), ids(19, 3)]
    size, expected = least_size(model, 33), [alone(model, prompt, 30) for prompt in prompts]
    with kvkeep.Engine(model, device_size=f"{2 * size}B", disk="off", chunk_tokens=16) as engine:
        check_each_step(engine, monkeypatch)
        assert_answers(engine.generate(prompts, 30, hints={"save": False}), expected)
        engine.flush()
        assert (engine.stats().saved_bytes.total(), engine.stats().suspended) == (0, 0)
        assert engine.stats().recomputed
        assert engine.generate(prompts[-1:], 1)[0].cached_tokens == 0


def test_the_engine_traces_requests_that_never_leave_the_device(tmp_path):
    with kvkeep.Engine(tiny(), device_size="1MiB", ram=0, disk="off", chunk_tokens=16, trace=tmp_path / "t") as engine:
        engine.generate([ids(40, 1)] * 2 + [ids(40, 2)], 20)
    assert traced(tmp_path / "t") == [[0, 1], [0, 1], [4, 5]]
