"""One request's failure ends that request alone, and leaves nothing behind for others to reuse."""

import contextlib
import functools

import pytest
import torch

from kvkeep import Engine
from tests.support.models import KINDS, VOCABULARY, tiny
from tests.support.serving import alone, assert_answers, check_each_step, ids

slow = functools.partial(pytest.param, marks=pytest.mark.slow)

CURSED = 1
"""No prompt from `ids` has this token."""


def open_engine(model, **options):
    return Engine(model, **{"device_size": "4MiB", "ram": "16MiB", "disk": "off", **options})


def nan(tensor, rows):
    tensor[rows] = torch.nan


def infinity(tensor, rows):
    tensor[rows] = torch.inf


def error(*_):
    raise RuntimeError("no such luck")


@contextlib.contextmanager
def spoiling(model, module, spoil):
    """Spoil a module's output in the rows that have the cursed token."""
    rows = []

    def note(_, inputs):
        rows[:] = (inputs[0] == CURSED).any(1).nonzero()[:, 0].tolist()

    with (
        model.get_input_embeddings().register_forward_pre_hook(note),
        module.register_forward_hook(lambda _, __, output: spoil(output, rows) if rows else None),
    ):
        yield


@pytest.mark.parametrize(
    ("family", "place", "spoil", "cause", "options"),
    [
        ("llama", "model.layers.0.mlp", nan, "NaN or infinity to its cache", {}),
        ("llama", "model.layers.1.self_attn.v_proj", infinity, "NaN or infinity to its cache", {}),
        ("llama", "lm_head", nan, "logits are NaN", {}),
        ("llama", "lm_head", infinity, "logits are NaN", {}),
        ("llama", "model.layers.1.mlp", error, "RuntimeError: no such luck", {}),
        ("llama", "model.layers.0.mlp", nan, "its cache", {"save": "on_eviction"}),
        *(slow(family, "model.embed_tokens", nan, "its cache", {}) for family in KINDS[1:]),
        *(slow(family, "model.norm", error, "no such luck", {}) for family in KINDS[1:]),
    ],
)
def test_it_harms_no_neighbour_and_no_later_request(family, place, spoil, cause, options, disk, monkeypatch):
    model = tiny(family)
    cursed = [*ids(20), CURSED, *ids(19, 1)]
    prompts, later = [ids(40, 2), cursed, ids(40, 3)], [cursed + ids(3, 4), ids(23)]
    expected = [alone(model, prompt, 2) for prompt in (prompts[0], prompts[2], *later)]
    with open_engine(model, disk=disk, **options) as engine:
        check_each_step(engine, monkeypatch)
        with spoiling(model, model.get_submodule(place), spoil):
            first, failed, last = engine.generate(prompts, 2)
        assert (failed.finish_reason, failed.token_ids, first.error) == ("error", [], None)
        assert cause in failed.error
        assert all(pages.view(torch.float32).isfinite().all() for pages in engine._cache.allocator.arena.pages)
        assert_answers([first, last, *engine.generate(later, 2)], expected)
        assert not any(engine._cache.allocator.used)
    with open_engine(model, disk=disk) as engine:
        done = engine.generate(later, 2)
    assert_answers(done, expected[2:])
    assert done[0].cached_tokens == 32


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
def test_nan_in_mid_prompt_keeps_the_steps_before_it_and_wakes_those_that_waited_for_it(kv_dtype):
    model = tiny()
    cursed = [*ids(40), CURSED, *ids(30, 1)]
    with open_engine(model, kv_dtype=kv_dtype, max_step_tokens=24) as engine:
        with spoiling(model, model.model.layers[0].mlp, nan):
            failed, twin = engine.submit(cursed, 2), engine.submit(cursed, 2)
            while not failed.finish_reason:
                changed = engine.step()
        assert (changed, failed.finish_reason) == ([failed], "error")
        while engine.pending:
            engine.step()
        assert 16 <= twin.cached_tokens <= 24
        assert_answers([twin], [(one.token_ids, one.logprobs) for one in engine.generate([cursed], 2, salt="x")], 2e-3)


def test_nan_in_mid_answer_keeps_the_tokens_so_far():
    model = tiny()
    expected = [alone(model, ids(30), 2), alone(model, ids(9, 1), 4)]
    with open_engine(model) as engine:
        failed, other = engine.submit(ids(30), 4), engine.submit(ids(9, 1), 4)
        engine.step(), engine.step()
        with model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: nan(output, [0])):
            engine.step()
        engine.step()
        assert_answers([failed, other], expected)
        assert (failed.finish_reason, other.finish_reason) == ("error", "length")
        resumed = ids(30) + failed.token_ids + ids(3, 2)
        assert_answers(engine.generate([resumed], 2), [alone(model, resumed, 2)])


@pytest.mark.parametrize("token", [VOCABULARY, -100, 1 << 40])
def test_a_bad_token_id_fails_its_own_prompt(token, caplog):
    model = tiny()
    with open_engine(model) as engine:
        bad, good = engine.generate([[5, token], ids(9)], 2)
        with pytest.raises(ValueError, match="token"):
            engine.submit([5, token])
    assert (bad.finish_reason, bad.token_ids) == ("error", [])
    assert f"1 of 2 prompts failed. Prompt 0: {bad.error}" in caplog.text
    assert_answers([good], [alone(model, ids(9), 2)])


@pytest.mark.parametrize(
    ("processor", "cause"), [(error, "no such luck"), (lambda _, scores: scores - torch.inf, "leave no token")]
)
def test_a_logits_processor_fails_its_own_request(processor, cause):
    model = tiny()
    with open_engine(model) as engine:
        bad = engine.submit(ids(9, 1), 2, logits_processor=[processor])
        assert_answers(engine.generate([ids(9)], 2), [alone(model, ids(9), 2)])
    assert bad.finish_reason == "error"
    assert cause in bad.error
