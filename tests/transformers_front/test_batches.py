"""Rows that share a prefix compute it once, and rows may choose their adapters."""

import pytest
import torch
from peft import LoraConfig, PeftModel

import kvkeep
from tests.support.models import KINDS, assert_as_cold, generate, joined, left_padded, text, tiny

PREFIX = text(100)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("tails", [(5, 5, 5, 5), (3, 9, 20, 1)], ids=["equal", "padded"])
def test_a_cold_batch_computes_its_shared_prefix_once(family, tails):
    model = tiny(family)
    ids, mask = left_padded(*(joined(PREFIX, text(length, 1 + row)) for row, length in enumerate(tails)))
    with kvkeep.attach(model, disk="off", ram=0):  # It takes no tier to share a prefix.
        out = generate(model, ids, attention_mask=mask)
    assert out.prefilled <= 100 + sum(tails) + (3 * 4 if family == "qwen3_5_text" else 0)
    assert_as_cold(out, generate(model, ids, attention_mask=mask))


def test_prefixes_within_prefixes_are_computed_once_each_and_saved():
    model = tiny()
    rows = [joined(PREFIX, text(60, 1 + row // 2), text(4 + row, 5 + row)) for row in range(4)]
    ids, mask = left_padded(*rows, text(30, 9))
    with kvkeep.attach(model, disk="off"):
        out = generate(model, ids, attention_mask=mask)
        single = generate(model, rows[3])
    assert (out.prefilled, single.prefilled) == (100 + 2 * 60 + 22 + 30, 7)
    assert_as_cold(out, generate(model, ids, attention_mask=mask))
    assert_as_cold(single, generate(model, rows[3]))


@pytest.fixture
def adapted():
    lora = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    model = PeftModel(tiny(), LoraConfig(**lora), "one")
    model.add_adapter("two", LoraConfig(**lora))
    return model.eval()


@pytest.mark.parametrize("beams", [1, 2])
def test_each_row_has_the_keys_of_its_adapter(adapted, beams):
    ids, names = PREFIX.expand(3, -1), ["two", "__base__", "one"]
    calls = [{"adapter_names": each, "num_beams": beams} for each in (names, names[::-1])]
    with kvkeep.attach(adapted, disk="off") as kept:
        generate(adapted, PREFIX)
        outs = [generate(adapted, ids, **call) for call in calls]
        assert kept.last.cached_tokens == 3 * 96
        adapted.set_adapter("two")
        alone = generate(adapted, PREFIX)
        assert kept.last.cached_tokens == 96
    assert [out.prefilled for out in outs] == [204, 12 * beams]
    assert_as_cold(alone, generate(adapted, PREFIX))
    for out, call in zip(outs, calls, strict=True):
        assert_as_cold(out, generate(adapted, ids, **call))


@torch.no_grad()
def test_scoring_with_an_adapter_that_is_not_active_sees_its_weights_change(adapted):
    def score():
        return adapted(input_ids=PREFIX, logits_to_keep=1, adapter_names=["two"]).logits

    with kvkeep.attach(adapted, disk="off") as kept:
        hits = []
        for factor in (1, 1, 2, 1):
            adapted.get_base_model().model.layers[0].self_attn.v_proj.lora_B["two"].weight.mul_(factor)
            logits = score()
            hits.append(kept.last.cached_tokens)
    assert hits == [0, 96, 0, 96]
    torch.testing.assert_close(logits, score(), atol=2e-4, rtol=0)
