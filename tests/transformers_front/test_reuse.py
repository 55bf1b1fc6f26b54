"""How much is recomputed, counted at the model, and that the answers are as cold."""

import inspect

import pytest
import torch
from transformers import DynamicCache

import kvkeep
from kvkeep.integrations.transformers.managed_cache import ManagedCache
from tests.support.models import (
    FAMILIES,
    KINDS,
    RECURRENT,
    WINDOW,
    assert_as_cold,
    cache_of,
    generate,
    joined,
    log_probabilities,
    text,
    tiny,
)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_repeat_and_a_next_turn_after_a_restart(family, disk):
    model, plain, prompt = tiny(family), tiny(family), text(100)
    with kvkeep.attach(model, disk=disk, chunk_tokens=32) as kept:
        first = generate(model, prompt, new=29)
        assert (first.prefilled, kept.last.cached_tokens, kept.last.reason) == (100, 0, None)
        repeat = generate(model, prompt, new=29)
        assert (repeat.prefilled, kept.last.prompt_tokens, kept.last.cached_tokens, kept.last.tier) == (
            4,
            100,
            96,
            "ram",
        )
    cold = generate(plain, prompt, new=29)
    assert_as_cold(first, cold)
    assert_as_cold(repeat, cold)

    model, turn = tiny(family), joined(first.sequences, text(10, 1))
    with kvkeep.attach(model, disk=disk, chunk_tokens=32) as kept:
        tiers = []
        for ids, computed in ((turn, 11), (turn, 11), (prompt, 4), (prompt, 4)):
            out = generate(model, ids, new=1)
            assert out.prefilled == computed
            assert_as_cold(out, generate(plain, ids, new=1))
            tiers.append(kept.last.tier)
        assert (tiers[0], tiers[1], tiers[3]) == ("disk", "ram", "ram")  # A disk hit is promoted.
        assert not kept.stats().faults


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.slow
def test_lengths_around_a_page_a_chunk_and_a_window(family, disk):
    model, plain = tiny(family), tiny(family)
    with kvkeep.attach(model, disk=disk, ram=0, chunk_tokens=32):
        for length in (1, 15, 16, 17, 31, 32, 33, WINDOW - 1, WINDOW, WINDOW + 1, 64):
            prompt = text(length, seed=length)
            cold = generate(plain, prompt, new=3)
            assert_as_cold(generate(model, prompt, new=3), cold)
            repeat = generate(model, prompt, new=3)
            assert repeat.prefilled == (length - 1) % 16 + 1
            assert_as_cold(repeat, cold)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize(("prompt", "reply"), [(32, 1), (31, 1), (31, 2), (33, 15), (33, 16), (20, 300)])
@pytest.mark.slow
def test_a_next_turn_recomputes_at_most_16_old_tokens(family, prompt, reply):
    model = tiny(family)
    with kvkeep.attach(model, disk="off"):
        first = generate(model, text(prompt), new=reply)
        turn = joined(first.sequences, text(5, 1))
        out = generate(model, turn)
    assert out.prefilled - 5 <= 16
    assert_as_cold(first, generate(model, text(prompt), new=reply))
    assert_as_cold(out, generate(model, turn))


@pytest.mark.parametrize("family", KINDS)
def test_a_branch_in_the_middle_after_a_restart(family, disk):
    model, prompt = tiny(family), text(1100)
    with kvkeep.attach(model, disk=disk):
        generate(model, prompt, new=1)
    branches = {shared: joined(prompt[:, :shared], text(9, shared)) for shared in (511, 700, 1030)}
    with kvkeep.attach(model, disk=disk):
        outs = {shared: generate(model, branches[shared]) for shared in reversed(branches)}
    for shared, out in outs.items():
        assert out.prefilled - 9 == shared % (512 if family in RECURRENT else 16)
        assert_as_cold(out, generate(model, branches[shared]))


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
@pytest.mark.slow
def test_a_branch_in_a_long_reply(family):
    model = tiny(family)
    with kvkeep.attach(model, disk="off"):
        branch = joined(generate(model, text(400), new=400).sequences[:, :530], text(9, 1))
        out = generate(model, branch)
    assert out.prefilled - 9 == (18 if family in RECURRENT else 2)
    assert_as_cold(out, generate(model, branch))


def test_a_long_text_after_a_short_hit_is_as_cold():
    model, prompt = tiny("gemma3_text"), text(1300)
    with kvkeep.attach(model, disk="off"):
        generate(model, prompt[:, :40])
        out = generate(model, prompt)
    assert out.prefilled == 1300 - 32
    assert_as_cold(out, generate(model, prompt))


def tensors_in(cache):
    for layer in cache.layers:
        for name in ("keys", "values", "conv_states", "recurrent_states"):
            held = getattr(layer, name, None)
            yield from (t for t in (held.values() if isinstance(held, dict) else [held]) if t is not None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", KINDS)
def test_a_hit_is_bit_for_bit_plain_transformers_resumed_at_the_same_split(family, dtype, disk):
    model, prompt = tiny(family, dtype), text(107)
    shared = 107 if family in RECURRENT else 96  # Either way, the first 96 tokens are one forward pass.
    with kvkeep.attach(model, disk=disk):
        generate(model, prompt[:, :shared], new=1)
    with kvkeep.attach(model, disk=disk) as kept:
        out = generate(model, prompt, new=6)
        assert (out.prefilled, kept.last.tier) == (11, "disk")

    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    resumed = {name: DynamicCache(config=model.config)}
    with torch.no_grad():
        model(prompt[:, :96], **resumed)
    plain = generate(model, prompt, new=6, **resumed)
    assert torch.equal(log_probabilities(out), log_probabilities(plain))
    assert all(map(torch.equal, tensors_in(cache_of(out)), tensors_in(cache_of(plain))))


@pytest.mark.parametrize(
    ("family", "part"),
    [
        ("llama", lambda cache: cache.layers[1].values),
        ("gemma3_text", lambda cache: cache.layers[0].keys),
        ("qwen3_5_text", lambda cache: cache.layers[0].recurrent_states[0]),
        ("mamba2", lambda cache: cache.layers[0].recurrent_states[0]),
    ],
)
def test_these_checks_would_notice_a_part_that_is_not_restored(family, part, monkeypatch):
    model, prompt, resume = tiny(family), text(107), ManagedCache.resume
    with kvkeep.attach(model, disk="off"):
        cold = generate(model, prompt)
        monkeypatch.setattr(
            ManagedCache, "resume", lambda self, length: resume(self, length) or part(self.inner).zero_()
        )
        with pytest.raises(AssertionError):
            assert_as_cold(generate(model, prompt), cold)


@pytest.mark.gpu
@pytest.mark.parametrize("family", KINDS)
def test_on_an_accelerator(family, disk):
    device = torch.accelerator.current_accelerator()
    model, prompt = tiny(family).to(device), text(600).to(device)
    cold = generate(model, prompt, new=20)
    for tiers in ((None, "ram"), ("disk", "ram")):
        with kvkeep.attach(model, disk=disk) as kept:
            for tier in tiers:
                assert_as_cold(generate(model, prompt, new=20), cold, tolerance=2e-3)
                assert (kept.last.tier, kept.last.reason) == (tier, None)
