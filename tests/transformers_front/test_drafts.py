"""Assisted generation reuses prefixes, and never saves a token that was only drafted."""

import pytest
import torch

import kvkeep
from tests.support.models import assert_as_cold, counting, generate, joined, text, tiny

pytestmark = pytest.mark.slow

PROMPT = joined(text(30), text(20, 1), text(20))
"""It ends as it began, so that a lookup in the prompt finds a draft, which a random model rejects."""
DRAFTERS = {
    "lookup": lambda _: {"prompt_lookup_num_tokens": 20},
    "wrong model": lambda _: {"assistant_model": tiny(seed=1)},
    "right model": lambda family: {"assistant_model": tiny(family)},
}
CASES = [("llama", drafter) for drafter in DRAFTERS] + [("gemma3_text", "lookup"), ("gemma3_text", "right model")]


def assisted(model, ids, **options):
    with counting(model) as passes:
        out = model.generate(ids, max_new_tokens=28, return_dict_in_generate=True, output_logits=True, **options)
    return out, sum(passes)


@pytest.mark.parametrize(("family", "drafter"), [*CASES, ("qwen3_5_text", "lookup"), ("qwen3_5_text", "right model")])
def test_the_prompt_and_the_accepted_tokens_are_reused(family, drafter):
    model = tiny(family)
    cold, whole = assisted(model, PROMPT, **DRAFTERS[drafter](family))
    with kvkeep.attach(model, disk="off") as kept:
        (first, _), (again, computed) = (assisted(model, PROMPT, **DRAFTERS[drafter](family)) for _ in range(2))
        assert (whole - computed, kept.last.cached_tokens, kept.last.reason) == (64, 64, None)
        turn = joined(first.sequences, text(3, 2))
        after = generate(model, turn)
    # A recurrent state can be saved only if a step ends on a page's end, which accepted drafts may leap over.
    assert after.prefilled == (37 if (family, drafter) == ("qwen3_5_text", "right model") else 5)
    assert_as_cold(first, cold)
    assert_as_cold(again, cold)
    assert_as_cold(after, generate(model, turn))


def test_a_rejected_draft_is_not_saved():
    model, passes = tiny(), []
    with kvkeep.attach(model, disk="off") as kept:
        hook = model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0]))
        out, _ = assisted(model, PROMPT, prompt_lookup_num_tokens=20)
        hook.remove()
        drafted = torch.cat(passes[:2], 1)
        assert not torch.equal(drafted[:, :80], out.sequences[:, :80])
        kept.flush()
        assert kept.stats().saved_bytes["ram"] <= (64 + 96) * 3 * 2 * 16 * 4
        assert generate(model, drafted).prefilled == 90 - 64


def test_an_attached_model_drafts_from_its_own_hit_and_saves_no_draft():
    model, draft = tiny(), tiny(seed=1)
    with kvkeep.attach(draft, disk="off") as kept:
        with counting(draft) as passes:
            assisted(model, PROMPT, assistant_model=draft)
            first = len(passes)
            out, _ = assisted(model, PROMPT, assistant_model=draft)
        kept.flush()
        assert (passes[0], passes[first], kept.stats().saved_bytes["ram"]) == (70, 6, 64 * 3 * 2 * 16 * 4)
    assert_as_cold(out, generate(model, PROMPT, new=28))


def test_a_model_that_drafts_with_its_first_layers_reports_on_the_outer_call():
    model = tiny()
    with kvkeep.attach(model, disk="off") as kept:
        outs = [assisted(model, PROMPT, assistant_early_exit=1)[0] for _ in range(2)]
    assert (kept.last.cached_tokens, kept.last.reason) == (64, None)
    assert_as_cold(outs[1], generate(model, PROMPT, new=28))
