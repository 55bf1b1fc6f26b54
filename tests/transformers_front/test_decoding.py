"""Every way of decoding gives what it gives without kvkeep, and reuses prefixes."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, pipeline

import kvkeep
from tests.support.models import KINDS, assert_as_cold, counting, generate, joined, left_padded, text, tiny

LETTERS = {letter: 250 + index for index, letter in enumerate("abcdef")}
"""transformers tries a tokenizer on these before it looks for stop strings."""
MODES = {
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 0.8},
    "several": {"do_sample": True, "num_return_sequences": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "chunked prefill": {"prefill_chunk_size": 24},
    "guidance": {"guidance_scale": 1.5, "repetition_penalty": 1.2},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", KINDS)
@pytest.mark.slow
def test_modes(family, mode):
    model, prompt = tiny(family), text(70)
    cold = generate(model, prompt, new=14, **MODES[mode])
    with kvkeep.attach(model, disk="off") as kept:
        first, again = (generate(model, prompt, new=14, **MODES[mode]) for _ in range(2))
        assert (kept.last.prompt_tokens, kept.last.cached_tokens) == (70, 64)
        turn = joined(first.sequences[:1], text(3, 1))
        after = generate(model, turn)
    assert first.prefilled - again.prefilled == 64
    assert after.prefilled == 7
    assert_as_cold(first, cold)
    assert_as_cold(again, cold)
    assert_as_cold(after, generate(model, turn))


def test_stop_strings_and_a_tokenizer_in_generate_and_in_a_pipeline():
    words = Tokenizer(models.WordLevel({chr(0x100 + index): index for index in range(250)} | LETTERS, "a"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    model, tokenizer, prompt, reports = tiny(), PreTrainedTokenizerFast(tokenizer_object=words), text(70), []
    options = {"stop_strings": [tokenizer.decode(generate(model, prompt).sequences[0, 71:73])], "tokenizer": tokenizer}
    chat = pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    with kvkeep.attach(model, disk="off"):
        first, again = (generate(model, prompt, new=9, **options) for _ in range(2))
        answer = chat(tokenizer.decode(prompt[0]), do_sample=False, on_report=reports.append, **options)
    assert (first.prefilled, again.prefilled, again.sequences.shape[1], reports[0].cached_tokens) == (70, 6, 73, 64)
    assert answer[0]["generated_text"] == tokenizer.decode(again.sequences[0])
    assert_as_cold(again, generate(model, prompt, new=9, **options))


@pytest.mark.parametrize("family", [*KINDS, "gpt2", "mamba2"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
@pytest.mark.slow
def test_each_row_of_a_padded_batch_reuses_its_own_prefix(family, options):
    model, rows = tiny(family), [text(90, 1), text(37, 2), text(1, 3), text(50, 4), text(90, 1)]
    ids, mask = left_padded(*rows)
    with kvkeep.attach(model, disk="off") as kept:
        generate(model, rows[0], new=1)
        generate(model, rows[1], new=1)
        out = generate(model, ids, new=20, attention_mask=mask, **options)
        assert (out.prefilled, kept.last.prompt_tokens, kept.last.cached_tokens) == (10 + 5 + 1 + 50, 268, 192)
        turns = [joined(out.sequences[row : row + 1, -20 - rows[row].shape[1] :], text(2)) for row in (1, 2, 3)]
        after = [generate(model, turn) for turn in turns]
    assert_as_cold(out, generate(model, ids, new=20, attention_mask=mask, **options))
    for turn, out in zip(turns, after, strict=True):
        assert out.prefilled - 2 <= 16
        assert_as_cold(out, generate(model, turn))


@pytest.mark.parametrize("family", KINDS)
def test_a_cold_batch_stays_a_batch_and_serves_single_calls_later(family):
    model, rows = tiny(family), [text(length, length) for length in (50, 47, 49, 48, 46, 45)]
    ids, mask = left_padded(*rows)
    with kvkeep.attach(model, disk="off"):
        with counting(model) as passes:
            out = generate(model, ids, attention_mask=mask, new=1)
        singles = [generate(model, row) for row in rows]
    assert (sum(passes), len(passes) <= 7) == (ids.numel(), True)
    assert_as_cold(out, generate(model, ids, attention_mask=mask, new=1))
    for row, single in zip(rows, singles, strict=True):
        assert single.prefilled <= 16
        assert_as_cold(single, generate(model, row))


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
@pytest.mark.slow
def test_a_row_that_ends_early_is_kept_where_it_ended(family):
    model, rows = tiny(family), [text(30, 1), text(60, 2)]
    ids, mask = left_padded(*rows)

    def stop_first_row(input_ids, *_, **__):
        return torch.tensor([input_ids.shape[1] >= 66, False])

    options = {"attention_mask": mask, "stopping_criteria": [stop_first_row], "eos_token_id": 2, "min_new_tokens": 300}
    with kvkeep.attach(model, disk="off"):
        out = generate(model, ids, new=300, **options)
        turn = joined(out.sequences[:1, 30:66], text(20))
        after = generate(model, turn)
    assert not out.sequences[0, 66:].any()
    assert after.prefilled == 24
    assert_as_cold(out, generate(model, ids, new=300, **options))
    assert_as_cold(after, generate(model, turn))


@pytest.mark.slow
def test_beams_that_outgrow_their_room():
    model, prompt = tiny("gemma3_text"), text(20)
    with kvkeep.attach(model, disk="off"):
        out = generate(model, prompt, new=280, num_beams=2)
        turn = joined(out.sequences, text(3))
        after = generate(model, turn)
    assert after.prefilled <= 19
    assert_as_cold(out, generate(model, prompt, new=280, num_beams=2))
    assert_as_cold(after, generate(model, turn))


def test_the_beam_that_wins_at_the_last_step_is_saved():
    model = tiny("qwen3_5_text")
    with kvkeep.attach(model, disk="off"):
        for seed in range(8):
            turn = generate(model, text(20, seed), new=13, num_beams=4).sequences
            assert generate(model, turn, new=1).prefilled == 1
