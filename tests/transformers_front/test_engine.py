import functools
import signal
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvkeep import Engine, RequestTooLargeError, SettingsError, UnsupportedError
from kvkeep.paged.page_index import PageIndex
from kvkeep.paged.page_table import PageTable
from kvkeep.paged.torch_arena import TorchArena
from tests.support.models import FAMILIES, KINDS, REAL_MODEL, WINDOW, counting, tiny
from tests.support.paged import RefusingPinner
from tests.support.serving import alone, assert_answers, check_each_step, ids, least_size

slow = functools.partial(pytest.param, marks=pytest.mark.slow)

PROMPTS = [ids(9, 1), ids(14, 2), ids(9, 1) + ids(4, 3), ids(1, 4)]
NEW = 26
"""They start side by side, and outgrow the memory together."""


@functools.cache
def reference(family):
    model = tiny(family)
    return model, [alone(model, prompt, NEW) for prompt in PROMPTS]


def open_engine(model, **options):
    return Engine(model, **{"device_size": "4MiB", "ram": "16MiB", "disk": "off", **options})


def under_pressure(model, prompts, expected, size, memory, monkeypatch, tolerance=2e-4, **options):
    with open_engine(model, device_size=f"{size}B", ram=0 if memory == "no_ram" else "256MiB", **options) as engine:
        if memory == "pinning_fails":
            engine._cache.allocator.arena.pinner = RefusingPinner()
        check_each_step(engine, monkeypatch)
        new = len(expected[0][0])
        with counting(model) as passes:
            assert_answers(engine.generate(prompts, new), expected, tolerance)
        stats = engine.stats()
    assert (stats.suspended > 0, stats.recomputed > 0) == (memory != "no_ram", memory == "no_ram")
    assert memory == "no_ram" or sum(passes) <= sum(len(prompt) + new - 1 for prompt in prompts)
    assert memory == "no_ram" or stats.loaded_bytes["ram"] > 0


@pytest.mark.parametrize(
    ("family", "memory"),
    [
        ("llama", "ram"),
        ("llama", "no_ram"),
        ("qwen3_5_text", "ram"),
        slow("gemma3_text", "ram"),
        slow("deepseek_v3", "ram"),
        *(slow(family, "no_ram") for family in KINDS[1:]),
        *(slow(family, "pinning_fails") for family in KINDS),
    ],
)
@pytest.mark.slow
def test_under_heavy_pressure_the_answers_are_those_of_generate(family, memory, monkeypatch, caplog):
    model, expected = reference(family)
    under_pressure(model, PROMPTS, expected, least_size(model, 48) * 3 // 2, memory, monkeypatch)
    assert ("The rest is pageable" in caplog.text) == (memory == "pinning_fails")


@pytest.mark.slow
def test_a_trained_model_under_heavy_pressure(monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    starts = ["The first ten prime numbers, in order, are 2, 3,", "Once upon a time, in a village by the sea, a"]
    prompts = [tokenizer(start).input_ids[:15] for start in starts]
    expected = [alone(model, prompt, 7) for prompt in prompts]
    for memory in ("ram", "no_ram", "pinning_fails"):
        under_pressure(model, prompts, expected, 2 * 737_280, memory, monkeypatch, tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "bloom", "gpt_neox_japanese"])
def test_every_family_reuses_prefixes_of_any_length_in_chunks_and_from_disk(family, disk, monkeypatch):
    model = tiny(family)
    prompts = [ids(97)[:length] for length in (97, 15, 16, 17, WINDOW - 1, WINDOW, WINDOW + 1, 64)]
    prompts.append(ids(97)[:70] + ids(9, 1))
    expected = [alone(model, prompt, 3) for prompt in prompts]
    for restarted in (False, True):
        with open_engine(model, disk=disk, max_step_tokens=24) as engine:
            check_each_step(engine, monkeypatch)
            done = engine.generate(prompts, 3)
        assert_answers(done, expected)
        assert done[0].cached_tokens == 96 * restarted


def test_the_comparison_notices_a_state_that_was_not_restored(monkeypatch):
    model, _ = reference("qwen3_5_text")
    expected = [alone(model, ids(20), 2)]
    with open_engine(model) as engine:
        assert_answers(engine.generate([ids(20)], 2), expected)
        assert_answers(engine.generate([ids(20)], 2), expected)
        monkeypatch.setattr(TorchArena, "copy", lambda self, group, _, targets: self.pages[group][targets[0]].zero_())
        with pytest.raises(AssertionError):
            assert_answers(engine.generate([ids(20)], 2), expected)


@pytest.mark.parametrize("options", [slow({"schedule": "no_evict"}), slow({"save": "on_eviction"})])
def test_the_other_policies_give_the_same_answers(options):
    model, expected = reference("gemma3_text")
    with open_engine(model, device_size=f"{least_size(model, 48) * 3 // 2}B", **options) as engine:
        assert_answers(engine.generate(PROMPTS, NEW), expected)
        assert (engine.stats().suspended > 0) == ("save" in options)


def test_decodes_share_a_pass_and_reused_tokens_are_not_computed():
    model, _ = reference("llama")
    with open_engine(model) as engine:
        engine.generate([ids(37)], 1)
        with counting(model) as passes:
            done = engine.generate([ids(37) + ids(2, 1), ids(21) + ids(2, 2), ids(5, 3)], 3)
    assert ([one.cached_tokens for one in done], passes) == ([37, 21, 0], [4, 5, 3, 3])


def test_other_salts_and_changed_weights_miss():
    model = tiny()
    with open_engine(model) as engine:
        assert [engine.generate([ids(33)], 1, salt=salt)[0].cached_tokens for salt in "aab"] == [0, 32, 0]
        model.model.layers[0].self_attn.k_proj.weight.data.mul_(1.5)
        assert_answers(done := engine.generate([ids(33)], 2, salt="a"), [alone(model, ids(33), 2)])
        assert done[0].cached_tokens == 0
        model.to(torch.bfloat16)
        with pytest.raises(UnsupportedError, match="start a new Engine"):
            engine.generate([ids(33)], 1)


def test_a_seed_gives_the_same_sample_alone_in_a_batch_and_under_pressure():
    model, expected = reference("llama")
    options = {"temperature": 1.5, "top_p": 0.95, "seed": 7}
    with open_engine(model) as engine:
        (sample,) = engine.generate(PROMPTS[1:2], 8, **options)
        assert engine.generate(PROMPTS[1:2], 8, **{**options, "seed": 8})[0].token_ids != sample.token_ids
        assert engine.generate(PROMPTS[1:2], 3, temperature=9, top_k=1)[0].token_ids == expected[1][0][:3]
    with open_engine(model, device_size="12KiB", ram=0) as engine:
        assert engine.generate(PROMPTS[:2], 8, **options)[1].token_ids == sample.token_ids
        assert engine.stats().recomputed == 1
    logits = model(torch.tensor([PROMPTS[1] + sample.token_ids[:-1]])).logits[0, -8:].log_softmax(-1)
    assert sample.logprobs == pytest.approx(logits[range(8), sample.token_ids].tolist(), abs=2e-4)


def test_stop_tokens_and_the_end_of_the_context(monkeypatch):
    model, expected = reference("llama")
    tokens = expected[0][0]
    monkeypatch.setattr(model.generation_config, "eos_token_id", tokens[2])
    with open_engine(model) as engine:
        ends = [engine.generate(PROMPTS[:1], 5, stop_token_ids=stops)[0] for stops in (None, [tokens[1]], [])]
    assert [(end.token_ids, end.finish_reason) for end in ends] == [
        (tokens[:3], "stop"),
        (tokens[:2], "stop"),
        (tokens[:5], "length"),
    ]
    with open_engine(tiny("gpt2", max_position_embeddings=32), device_size="auto") as engine:
        assert len(engine.generate([ids(29)], 100)[0].token_ids) == 3
        with pytest.raises(RequestTooLargeError, match="context holds 32"):
            engine.generate([ids(32)], 1)


def test_cancelling_from_any_thread_keeps_the_tokens_so_far_and_disturbs_no_other():
    model, expected = reference("llama")
    with open_engine(model, max_batch_size=2) as engine:
        running, other, waiting = (engine.submit(prompt, 4) for prompt in PROMPTS[:3])
        assert set(engine.step()) == {running, other}
        for completion in (running, waiting, running):
            thread = threading.Thread(target=engine.cancel, args=[completion])
            thread.start()
            thread.join()
        while engine.pending:
            engine.step()
        unfinished = engine.submit(PROMPTS[0], 4)
    outcomes = [(one.token_ids, one.finish_reason) for one in (running, other, waiting, unfinished)]
    assert outcomes == [(expected[0][0][:1], "cancelled"), (expected[1][0][:4], "length"), *[([], "cancelled")] * 2]
    with pytest.raises(RuntimeError, match="closed"):
        engine.generate(PROMPTS, 1)


def test_an_interrupt_in_mid_pass_leaves_no_half_written_page():
    model, _ = reference("llama")

    def interrupt(*_):
        raise KeyboardInterrupt

    with open_engine(model) as engine:
        with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            engine.generate([ids(40), ids(9, 1)], 2)
        assert (engine.pending, engine._cache.allocator.used) == (0, [0])
        assert_answers(engine.generate([ids(40)], 2), [alone(model, ids(40), 2)])


@pytest.mark.parametrize(("owner", "name"), [(PageTable, "put"), (PageIndex, "publish"), (PageTable, "narrow")])
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_never_leaves_the_bookkeeping_half_done(owner, name, monkeypatch):
    original = getattr(owner, name)

    def interrupted(*args):
        monkeypatch.setattr(owner, name, original)
        signal.raise_signal(signal.SIGINT)
        return original(*args)

    with open_engine(reference("llama")[0]) as engine:
        monkeypatch.setattr(owner, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.generate([ids(20), ids(20, 1)], 1)
        engine._cache.check()
        assert (engine.pending, engine._cache.allocator.used) == (0, [0])


@pytest.mark.parametrize(
    "settings",
    [
        {"sliding_window": 32},
        {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ],
    ids=["a window that attention ignores", "RoPE that depends on the length"],
)
def test_an_answer_ends_where_steps_would_change_the_kv(settings):
    model = tiny(**settings)
    with open_engine(model) as engine:
        assert_answers(engine.generate([ids(29)], 9), [alone(model, ids(29), 3)])


def test_an_answer_ends_where_the_probe_saw_resuming_differ():
    model = tiny(long_from=64)
    forward = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda x, position_ids: forward(x, position_ids / (1 + (position_ids.max() >= 64)))
    with open_engine(model) as engine:
        assert_answers(engine.generate([ids(60)], 9), [alone(model, ids(60), 3)])


def test_rows_are_not_padded_if_the_model_scales_queries_by_their_column():
    layers = {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layer_interval": 2}
    model, prompts = tiny("llama4_text", floor_scale=64, attention_chunk_size=1024, **layers), [ids(70), ids(40, 1)]
    with open_engine(model) as engine:
        assert_answers(engine.generate(prompts, 3), [alone(model, prompt, 3) for prompt in prompts], 2e-5)


@pytest.mark.parametrize("family", ["llama", *map(slow, KINDS[1:])])
def test_fp8_is_close_and_reuse_does_not_change_it(family):
    model, _ = reference(family)
    with open_engine(model, kv_dtype="fp8") as engine:
        cold, warm = (engine.generate([ids(60)], 4)[0] for _ in range(2))
    assert warm.cached_tokens >= 48
    assert_answers([warm], [(cold.token_ids, cold.logprobs)], 2e-3)
    logits = model(torch.tensor([ids(60) + cold.token_ids[:-1]])).logits[0, -4:].log_softmax(-1)
    assert 1e-4 < (logits[range(4), cold.token_ids] - torch.tensor(cold.logprobs)).abs().max() < 0.2


def test_fp8_halves_16_bit_pages_and_shares_no_record_with_them(disk):
    model, sizes = tiny(dtype=torch.bfloat16, head_dim=128, num_hidden_layers=1), []
    for kv_dtype in ("auto", "fp8"):
        with open_engine(model, kv_dtype=kv_dtype, disk=disk) as engine:
            assert engine.generate([ids(33)], 1)[0].cached_tokens == 0
            sizes.append(engine._cache.layout.groups[0].page_bytes)
    assert sizes[1] / sizes[0] == (128 + 2) / 256


def test_bad_requests_are_named_and_none_of_their_batch_runs():
    model, _ = reference("llama")
    with open_engine(model, device_size="12KiB") as engine, counting(model) as passes:
        for prompts, options, cause in [
            ([ids(5), ids(40)], {}, "prompt 1: .* needs 18 KiB of pages.* raise device_size to 18KiB"),
            ([ids(5), []], {}, "prompt 1: .* at least one token"),
            ([[3, 256]], {}, "prompt 0: token 256 is not in the model's vocabulary"),
            (["text"], {}, "prompt 0: tokens must be"),
            (ids(5), {}, "prompt 0: tokens must be"),
            ([ids(5)], {"max_new_tokens": 0}, "max_new_tokens: 0"),
            ([ids(5)], {"temperature": -1}, "temperature: -1"),
            ([ids(5)], {"top_p": 0}, "top_p: 0"),
            ([ids(5)], {"seed": "x"}, "seed: 'x'"),
            ([ids(5)], {"salt": 5}, "salt: 5"),
        ]:
            with pytest.raises(ValueError, match=cause):
                engine.generate(prompts, **{"max_new_tokens": 2, **options})
        assert (engine.generate([]), engine.pending, passes) == ([], 0, [])


def test_bad_settings_and_models_are_named_and_leave_no_thread():
    model, _ = reference("llama")
    threads = threading.active_count()
    for name in ("device_size", "max_batch_size", "max_attended_tokens", "schedule", "save", "kv_dtype"):
        with pytest.raises(SettingsError, match=f"{name}: 'x'"):
            open_engine(model, **{name: "x"})
    with pytest.raises(UnsupportedError, match="not causal"):
        open_engine(tiny("gemma3_text", use_bidirectional_attention=True))
    with pytest.raises(TypeError, match="can generate"):
        Engine("gpt2")
    assert threading.active_count() <= threads


@pytest.mark.gpu
@pytest.mark.parametrize("family", KINDS)
def test_on_an_accelerator(family, monkeypatch):
    model = tiny(family).to(torch.accelerator.current_accelerator())
    expected = [alone(model, prompt, NEW) for prompt in PROMPTS]
    under_pressure(model, PROMPTS, expected, least_size(model, 48) * 3 // 2, "ram", monkeypatch, tolerance=2e-3)


def test_each_request_counts_once_though_it_was_prefetched():
    with open_engine(tiny(), max_batch_size=1) as engine:
        answers = engine.generate([ids(100), ids(100), ids(100, 1), ids(100, 2)], 1)
        stats = engine.stats()
    assert [done.miss for done in answers] == ["new", None, "new", "new"]
    assert (stats.lookups, stats.missed_tokens) == (3, {"new": 3 * 96})
