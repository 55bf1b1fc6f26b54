"""Direct calls that want only their last logits, as in `model(ids, logits_to_keep=k)`."""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

import kvkeep
from tests.support.models import KINDS, cache_name, cache_of, counting, generate, joined, left_padded, text, tiny

PREFIX = text(70)
FIRST, SECOND = (joined(PREFIX, text(9, seed)) for seed in (1, 2))


@torch.no_grad()
def score(model, ids, keep=3, **options):
    """The outputs, and the tokens that the model computed."""
    with counting(model) as passes:
        return model(ids, logits_to_keep=keep, **options), sum(passes)


def assert_close(outputs, cold):
    torch.testing.assert_close(outputs.logits, cold.logits, atol=2e-4, rtol=0)


def right_padded(*rows):
    return (tensor.flip(1) for tensor in left_padded(*(row.flip(1) for row in rows)))


@pytest.mark.parametrize("family", [*KINDS, "falcon_h1"])
def test_a_shared_prefix_is_computed_once_and_serves_generate_too(family):
    model = tiny(family)
    with kvkeep.attach(model, disk="off") as kept:
        assert score(model, FIRST)[1] == 79
        out, computed = score(model, SECOND)
        assert (computed, kept.last.cached_tokens, kept.last.reason) == (15, 64, None)
        assert generate(model, SECOND).prefilled == 15
    assert_close(out, score(model, SECOND)[0])


def test_the_hit_ends_before_the_first_logit_that_is_wanted():
    model = tiny()
    cases = [(15, 15), (16, 31), (79, 79), (500, 79), (torch.tensor([77, 40, -1]), 47), (torch.tensor([64]), 15)]
    with kvkeep.attach(model, disk="off"):
        score(model, FIRST)
        results = [score(model, FIRST, keep) for keep, _ in cases]
    for (keep, expected), (out, computed) in zip(cases, results, strict=True):
        assert computed == expected
        assert_close(out, score(model, FIRST, keep)[0])


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("has_positions", [False, True])
def test_a_left_padded_batch(family, has_positions):
    model, (ids, mask) = tiny(family), left_padded(FIRST, SECOND[:, :75])
    options = {"attention_mask": mask} | ({"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if has_positions else {})

    def next_step(outputs):
        longer = {"attention_mask": joined(mask, mask[:, -1:]), cache_name(model): cache_of(outputs)}
        return score(model, ids[:, -1:], **longer)[0]

    with kvkeep.attach(model, disk="off") as kept:
        score(model, FIRST)
        out, computed = score(model, ids, **options)
        if family == "gpt2" and not has_positions:  # Its positions are absolute, and count the padding.
            assert (computed, "position_ids" in kept.last.reason) == (ids.numel(), True)
        else:
            assert computed <= 15 + 11
    cold = score(model, ids, **options)[0]
    assert_close(out, cold)
    assert_close(next_step(out), next_step(cold))


def test_a_cache_that_is_computed_on_first_use_outlasts_autocast_but_not_the_weights():
    model, (ids, mask) = tiny(), left_padded(FIRST, PREFIX)
    with kvkeep.attach(model, disk="off"), torch.autocast("cpu", torch.bfloat16):
        early, late = (cache_of(score(model, ids, attention_mask=mask)[0]) for _ in range(2))
    assert early.get_seq_length() == 79
    model.load_state_dict(tiny(seed=1).state_dict())
    with pytest.raises(RuntimeError, match="the model has changed"):
        late.get_seq_length()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_choices_that_are_padded_on_the_right_and_no_padding_is_saved(family):
    model = tiny(family)
    ids, mask = right_padded(*(joined(PREFIX, text(length, length)) for length in (2, 30, 11)))
    with kvkeep.attach(model, disk="off") as kept:
        (first, cold), (again, warm) = (score(model, ids, 31, attention_mask=mask) for _ in range(2))
        assert (kept.last.prompt_tokens, kept.last.cached_tokens) == (253, 3 * 64)
        unmasked, _ = score(model, ids[:1], 1)
        assert kept.last.cached_tokens == 64
    assert cold <= 64 + warm == 64 + 3 * 36
    for out in (first, again):
        assert_close(out, score(model, ids, 31, attention_mask=mask)[0])
    assert_close(unmasked, score(model, ids[:1], 1)[0])


@pytest.mark.parametrize("kind", [None, DynamicCache, StaticCache])
def test_the_cache_that_comes_back_can_be_continued(kind):
    model = tiny("gemma3_text")
    size = {"max_cache_len": 100} if kind is StaticCache else {}
    with kvkeep.attach(model, disk="off"):
        score(model, FIRST)
        given = kind and kind(config=model.config, **size)
        out, computed = score(model, SECOND, **{cache_name(model): given})
        assert (computed, kind is None or cache_of(out) is given) == (15, True)
        after, _ = score(model, text(5), **{cache_name(model): copy.deepcopy(cache_of(out))})
    assert_close(after, score(model, joined(SECOND, text(5)))[0])


def test_the_outputs_have_the_form_that_was_asked_for():
    model = tiny()
    with kvkeep.attach(model, disk="off") as kept, torch.inference_mode():
        model(input_ids=FIRST, logits_to_keep=1)
        assert list(model(FIRST, logits_to_keep=1, use_cache=False)) == ["logits"]
        logits, cache = model(FIRST, torch.ones_like(FIRST), logits_to_keep=2, return_dict=False)
        assert (logits.shape[1], cache.get_seq_length(), kept.last.cached_tokens) == (2, 79, 64)
        model(FIRST, logits_to_keep=1, salt="other")
        assert kept.last.cached_tokens == 0


WHOLE = {
    "every token": {"logits_to_keep": 0},
    "labels": {"logits_to_keep": 79, "labels": FIRST},
    "output_hidden_states": {"logits_to_keep": 1, "output_hidden_states": True},
    "position_ids of its own": {"logits_to_keep": 1, "position_ids": torch.arange(79)[None] * 2},
    "gradients": {"logits_to_keep": 1},
}


@pytest.mark.parametrize("reason", WHOLE)
def test_a_call_that_needs_every_token_stays_whole_and_says_so_once(reason, caplog):
    model = tiny()
    with kvkeep.attach(model, disk="off") as kept:
        score(model, FIRST)
        with torch.set_grad_enabled(reason == "gradients"), counting(model) as passes:
            outs = [model(FIRST, **WHOLE[reason]) for _ in range(2)]
        assert reason in kept.last.reason
        assert kept.stats().uncached_calls == {kept.last.reason: 2}
    assert (passes, caplog.text.count(kept.last.reason)) == ([79, 79], 1)
    assert outs[1].logits.requires_grad == (reason == "gradients")
    assert_close(outs[1], model(FIRST, **WHOLE[reason]))
