"""An image's contents are in the key, and a hit past it skips the vision tower."""

import contextlib

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import kvkeep
from tests.support.models import assert_as_cold, generate, joined, left_padded, text, tiny

pytestmark = pytest.mark.slow

IMAGE, START, END = 256, 257, 258
TOKENS = 16
FAMILIES = pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "qwen3_vl", "gemma3"])
"""With plain positions, with multimodal RoPE, with features for deeper layers, and with attention across an image."""


def vision_model(family):
    language = tiny("gemma3_text" if family == "gemma3" else "llama", vocab_size=260).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2, "initializer_range": 0.3}
    if family.startswith("qwen"):
        del language["model_type"]
        language["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "temporal_patch_size": 1}
        vision |= {"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {"fullatt_block_indexes": [1]}
        marks = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
    else:
        vision |= {"image_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        vision |= {"model_type": "clip_vision_model"} if family == "llava" else {}
        marks = {"image_token_index": IMAGE} | ({"mm_tokens_per_image": TOKENS} if family == "gemma3" else {})
    config = AutoConfig.for_model(family, text_config=language, vision_config=vision, **marks)
    model = AutoModelForImageTextToText.from_config(config).eval()
    if family == "gemma3":  # It starts as zeros, with which all images look alike.
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    return model


def page(question, images=1):
    """Text, an image in columns 21 to 36, and more text, for each image. Then a question."""
    shown = torch.tensor([[START, *[IMAGE] * TOKENS, END]])
    return joined(*[text(20), shown, text(12, 1)] * images, text(8, 10 + question))


def inputs(model, ids, *seeds):
    """What a processor would give for the images with these seeds."""
    is_qwen = "qwen" in model.config.model_type
    shape = (64, 12) if is_qwen else (1, 3, 8, 8)
    given = {"pixel_values": torch.cat([torch.randn(shape, generator=torch.manual_seed(seed)) for seed in seeds])}
    if is_qwen:
        given |= {"image_grid_thw": torch.tensor([[1, 8, 8]] * len(seeds)), "mm_token_type_ids": (ids == IMAGE).int()}
    return given | ({"token_type_ids": (ids == IMAGE).long()} if model.config.model_type == "gemma3" else {})


@contextlib.contextmanager
def looking(model):
    """Yields a list that grows with each run of the vision tower."""
    runs, tower = [], getattr(model.model, "visual", None) or model.model.vision_tower
    hook = tower.register_forward_hook(lambda *_: runs.append(1))
    try:
        yield runs
    finally:
        hook.remove()


def ask(model, ids, *seeds, **options):
    with looking(model) as runs:
        out = generate(model, ids, **inputs(model, ids, *seeds), **options)
    out.looked = len(runs)
    return out


@FAMILIES
def test_a_hit_passes_the_same_image_and_stops_before_another(family):
    model = vision_model(family)
    calls = [(page(0), 1), (page(1), 1), (page(1), 2), (page(2, images=2), 1, 2), (page(3, images=2), 1, 2)]
    with kvkeep.attach(model, disk="off") as kept:
        outs = [ask(model, *call) for call in calls]
        assert not kept.stats().uncached_calls
    assert [(out.prefilled, out.looked) for out in outs] == [(58, 1), (10, 0), (42, 1), (60, 1), (12, 0)]
    assert not torch.allclose(outs[1].logits[0], outs[2].logits[0], atol=1e-2)
    for out, call in zip(outs, calls, strict=True):
        assert_as_cold(out, ask(model, *call))


@FAMILIES
def test_a_hit_that_would_end_inside_an_image_and_a_next_turn(family):
    model, short = vision_model(family), page(0)[:, :40]
    with kvkeep.attach(model, disk="off") as kept:
        ask(model, short, 1, new=1)
        out = ask(model, page(0), 1, new=12)
        assert kept.last.cached_tokens in (16, 32)
        turn = joined(out.sequences, text(3))
        after = ask(model, turn, 1)
    assert (after.prefilled, after.looked) == (9, 0)
    assert_as_cold(out, ask(model, page(0), 1, new=12))
    assert_as_cold(after, ask(model, turn, 1))


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_a_padded_batch_looks_at_each_distinct_image_once(family, options):
    model, (ids, mask) = vision_model(family), left_padded(page(0), page(1)[:, :55], page(2))
    with kvkeep.attach(model, disk="off"):
        first, again = (ask(model, ids, 1, 1, 2, attention_mask=mask, **options) for _ in range(2))
    assert (first.looked, again.looked) == (2, 0)
    assert again.prefilled <= 27 < first.prefilled <= 2 * 58 + 5
    cold = ask(model, ids, 1, 1, 2, attention_mask=mask, **options)
    assert_as_cold(first, cold)
    assert_as_cold(again, cold)


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_scoring_and_drafting_behind_an_image_and_then_text_alone(family):
    model = vision_model(family)

    def calls():
        with torch.no_grad():
            scored = model(page(1), logits_to_keep=2, **inputs(model, page(1), 1)).logits
        return scored, ask(model, page(2), 1, prompt_lookup_num_tokens=3), generate(model, text(40))

    with kvkeep.attach(model, disk="off") as kept:
        ask(model, page(0), 1)
        with looking(model) as runs:
            scored, drafted, plain = calls()
        assert (runs, kept.stats().hit_tokens.total()) == ([], 48 + 48 + 16)
    cold = calls()
    torch.testing.assert_close(scored, cold[0], atol=2e-4, rtol=0)
    assert_as_cold(drafted, cold[1])
    assert_as_cold(plain, cold[2])


def test_a_call_that_runs_uncached_still_sees_its_image():
    model = vision_model("llava")
    with kvkeep.attach(model, disk="off") as kept:
        out = ask(model, page(0), 1, output_hidden_states=True, num_beams=2)
        assert "output_hidden_states" in kept.last.reason
    assert_as_cold(out, ask(model, page(0), 1, num_beams=2), tolerance=0)
