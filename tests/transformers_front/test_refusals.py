"""What cannot be cached safely runs as it would without kvkeep, and says why."""

from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, DynamicCache
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, DynamicLayer
from transformers.generation import GenerateDecoderOnlyOutput

import kvkeep
from kvkeep.integrations.transformers import probe
from kvkeep.store.metadata import Metadata
from tests.support.models import (
    VOCABULARY,
    assert_as_cold,
    cache_name,
    counting,
    generate,
    joined,
    left_padded,
    text,
    tiny,
)

pytestmark = pytest.mark.slow

PROMPT = text(50)
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def assert_uncached(model, reason, ids=PROMPT, options=dict):
    """After a plain call that could have left a hit, the call with `options` is as cold, twice."""
    cold = generate(model, ids, **options())
    with kvkeep.attach(model, disk="off") as kept:
        generate(model, PROMPT)
        for _ in range(2):
            out = generate(model, ids, **options())
            assert reason in kept.last.reason
            assert (kept.last.cached_tokens, out.prefilled) == (0, cold.prefilled)
            assert_as_cold(out, cold, tolerance=0)
        return kept.last


def own_cache(model):
    cache = DynamicCache(config=model.config)
    for layer in range(3):
        cache.update(torch.ones(1, 2, 5, 8), torch.ones(1, 2, 5, 8), layer)
    return {cache_name(model): cache}


def own_decoding(model, input_ids, logits_processor, **_):
    logits = model(input_ids).logits[:, -1].detach()
    logits_processor(input_ids, logits)
    return GenerateDecoderOnlyOutput(input_ids, logits=(logits,))


CALLS = {
    "cache of its own": own_cache,
    "no cache": lambda _: {"use_cache": False},
    "OddCache": lambda model: {cache_name(model): type("OddCache", (DynamicCache,), {})(config=model.config)},
    "inputs_embeds": lambda model: {"inputs_embeds": model.get_input_embeddings()(PROMPT).detach() * 2},
    "position_ids of its own": lambda _: {"position_ids": torch.arange(50)[None] * 2},
    "more than padding": lambda _: {"attention_mask": (torch.arange(50) != 9).long()[None]},
    "padded on the right": lambda _: {"attention_mask": (torch.arange(50) != 49).long()[None]},
    "output_hidden_states": lambda _: {"output_hidden_states": True},
    "prefills of their own": lambda _: {"custom_generate": own_decoding},
}


@pytest.mark.parametrize("reason", CALLS)
def test_calls(reason):
    model = tiny()
    last = assert_uncached(model, reason, options=lambda: CALLS[reason](model))
    assert last.prompt_tokens == 50 - (reason in ("more than padding", "padded on the right"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        (
            "phi3",
            {
                "original_max_position_embeddings": 64,
                "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4},
            },
        ),
    ],
)
def test_length_dependent_rope_is_cached_only_within_its_original_length(family, settings):
    model, plain = tiny(family, **settings), tiny(family, **settings)
    long = joined(PROMPT, text(50, 1))
    with kvkeep.attach(model, disk="off") as kept:
        for ids, new, cached in ((long, 2, 0), (PROMPT, 40, 0), (long, 2, 0), (PROMPT, 40, 48), (long[:, :64], 2, 0)):
            assert_as_cold(generate(model, ids, new), generate(plain, ids, new))
            assert kept.last.cached_tokens == cached
        assert "RoPE" in kept.last.reason
        assert kept.flush()
        assert kept.stats().saved_bytes["ram"] == 48 * 3 * 2 * 16 * 4


@DTYPES
@pytest.mark.parametrize("scale", [0.02, 0.15])
def test_a_window_that_only_the_cache_keeps_to_limits_what_is_cached(dtype, scale):
    model = tiny(dtype=dtype, sliding_window=40, initializer_range=scale)
    assert_uncached(model, "beyond its cache's 40-token window")
    with kvkeep.attach(model, disk="off"):
        assert [generate(model, PROMPT[:, :40], new=20).prefilled for _ in range(2)] == [40, 8]


def test_declared_bidirectional_attention():
    assert_uncached(tiny("gemma3_text", use_bidirectional_attention=True), "not causal")


@DTYPES
def test_undeclared_bidirectional_attention(dtype):
    model = tiny(dtype=dtype, initializer_range=0.02)
    model.model.layers[1].self_attn.is_causal = False
    assert_uncached(model, "not causal")


@DTYPES
def test_a_layer_that_restarts_its_state_on_a_multi_token_step(dtype):
    def restart(module, args, kwargs):
        cache = next(value for value in kwargs.values() if isinstance(value, DynamicCache))
        state = cache.layers[2].recurrent_states[0]
        if state is not None and (args or [kwargs["hidden_states"]])[0].shape[1] > 1:
            state.zero_()

    model = tiny("qwen3_5_text", dtype)
    model.model.layers[2].linear_attn.register_forward_pre_hook(restart, with_kwargs=True)
    assert_uncached(model, "resumed prefill differs from a whole one in the recurrent state 0 of layer 2")


@DTYPES
def test_a_model_that_restarts_its_positions(dtype):
    model = tiny(dtype=dtype)
    forward = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda x, position_ids: forward(x, position_ids - position_ids[:, :1])
    assert_uncached(model, "resumed prefill differs")


def test_a_model_whose_single_steps_differ_from_its_prefill():
    model = tiny()
    forward = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda x, position_ids: forward(x, position_ids * (1 + (x.shape[1] == 1)))
    assert_uncached(model, "a step of one token differs")


def test_a_model_that_keeps_state_outside_its_cache():
    def remember(module, args, kwargs, output):
        past = next(value for value in kwargs.values() if isinstance(value, DynamicCache)).get_seq_length(2)
        totals = output.cumsum(1) + (module.total if past else 0)
        module.total = totals[:, -1:]
        return totals

    model = tiny()
    model.model.layers[1].register_forward_hook(remember, with_kwargs=True)
    assert_uncached(model, "resumed prefill differs")


def test_a_layer_with_an_extra_tensor_is_refused_by_name():
    def add_scales(module, args, kwargs):
        next(value for value in kwargs.values() if isinstance(value, DynamicCache)).layers[1].scales = torch.ones(3)

    model = tiny()
    model.model.layers[1].register_forward_pre_hook(add_scales, with_kwargs=True)
    assert_uncached(model, "cache layer 1 (DynamicLayer) holds a tensor that kvkeep would not restore: scales")


def test_an_unknown_kind_of_layer_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(DYNAMIC_LAYER_TYPE_MAPPING, "full_attention", type("OddLayer", (DynamicLayer,), {}))
    assert_uncached(tiny(), "OddLayer")


def test_dropout():
    assert_uncached(tiny("gpt2").train(), "model.eval()")


def test_weights_that_cannot_be_read():
    model = tiny()
    model.register_buffer("offloaded", torch.empty(3, device="meta"))
    assert_uncached(model, "offloaded is offloaded")


def test_a_model_that_padding_changes_is_cached_for_unpadded_calls_only():
    model = tiny(
        "bart", decoder_layers=2, encoder_layers=2, decoder_attention_heads=4, init_std=0.2, forced_eos_token_id=None
    )
    ids, mask = left_padded(PROMPT, text(60, 1))
    assert_uncached(model, "padding changes", ids, lambda: {"attention_mask": mask})
    with kvkeep.attach(model, disk="off"):
        assert [generate(model, PROMPT).prefilled for _ in range(2)] == [50, 2]


LLAMA_4 = {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layer_interval": 2}


@DTYPES
def test_padding_that_matters_only_from_a_length_in_the_configuration(dtype):
    model = tiny("llama4_text", dtype, floor_scale=64, attention_chunk_size=1024, **LLAMA_4)
    ids, mask = left_padded(text(100, 1), text(70, 2))
    assert_uncached(model, "beyond 63 columns, padding changes", ids, lambda: {"attention_mask": mask})
    short, mask = left_padded(PROMPT, text(20, 2))
    with kvkeep.attach(model, disk="off") as kept:
        turn = generate(model, short, new=50, attention_mask=mask, suppress_tokens=[0]).sequences[1:, 30:]
        assert kept.last.reason is None
        out = generate(model, turn)
        assert kept.last.cached_tokens == 32  # Its later tokens were computed in columns past the limit.
    if dtype == torch.float32:
        assert_as_cold(out, generate(model, turn))


def test_the_probe_reaches_a_length_that_is_too_far_to_prefill():
    model = tiny("llama4_text", floor_scale=500_000, max_position_embeddings=1 << 20, **LLAMA_4)
    with counting(model) as passes:
        verdict = probe.Prober(Metadata([], 1)).check(model)[2]
    assert (verdict.padding_limit, verdict.resume_limit) == (499_999, None)
    assert sum(passes) < 20_000


def test_resuming_that_differs_only_from_a_length_in_the_configuration():
    model = tiny(long_from=64)
    forward = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda x, position_ids: forward(x, position_ids / (1 + (position_ids.max() >= 64)))
    assert_uncached(model, "beyond 63 tokens, a resumed prefill differs", joined(PROMPT, PROMPT))


def test_an_encoder_decoder_model_and_the_single_warning(caplog):
    config = AutoConfig.for_model(
        "t5", vocab_size=VOCABULARY, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0
    )
    model = AutoModelForSeq2SeqLM.from_config(config).eval()
    with kvkeep.attach(model, disk="off") as kept:
        outs = [model.generate(PROMPT, max_new_tokens=3) for _ in range(2)]
    assert "encoder-decoder" in kept.last.reason
    assert caplog.text.count("encoder-decoder") == 1
    assert torch.equal(outs[1], model.generate(PROMPT, max_new_tokens=3))


def test_a_cache_that_is_cropped_in_mid_reply_saves_nothing_after_that():
    def crop(module, args, kwargs):
        cache = next(value for value in kwargs.values() if isinstance(value, DynamicCache))
        if cache.get_seq_length() == 60 and not cropped:
            cropped.append(cache.crop(-5))

    model = tiny()
    with kvkeep.attach(model, disk="off"):
        cropped, hook = [], model.register_forward_pre_hook(crop, with_kwargs=True)
        turn = generate(model, PROMPT, new=40).sequences
        hook.remove()
        out = generate(model, turn)
    assert out.prefilled == 90 - 48
    assert_as_cold(out, generate(model, turn))


def test_tf32_is_allowed_the_rounding_of_its_ten_bits(request):
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    strict = probe._tolerance(torch.float32, cuda)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert probe._tolerance(torch.float32, cuda) == probe._tolerance(torch.float16, cuda) > strict
    assert probe._tolerance(torch.float32, cpu) == strict
