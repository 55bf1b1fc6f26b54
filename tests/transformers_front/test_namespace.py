"""A hit needs the same weights, adapters, configuration and salt."""

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM

import kvkeep
from kvkeep.integrations.transformers import probe, weights
from kvkeep.integrations.transformers.identity import Identity
from tests.support.models import assert_as_cold, counting, generate, text, tiny

pytestmark = pytest.mark.slow

PROMPT = text(50)
WIDE = {"hidden_size": 96, "intermediate_size": 128}
"""Wide enough that the matrices are sampled, not compared whole."""


def cached(kept, model, **options):
    generate(model, PROMPT, new=1, **options)
    assert kept.last.reason is None
    return kept.last.cached_tokens


def test_other_weights_under_the_same_name_miss_and_the_same_under_another_name_hit(disk, tmp_path):
    hits = []
    for folder, seed in (("model", 0), ("model", 1), ("moved", 0)):
        tiny(seed=seed).save_pretrained(tmp_path / folder)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        with kvkeep.attach(model, disk=disk) as kept:
            hits.append(cached(kept, model))
    assert hits == [0, 0, 48]


def test_one_element_of_difference_misses_after_a_restart(disk):
    for nudge, hit in ((0, 0), (0.5, 0), (0, 48)):
        model = tiny(**WIDE)
        model.model.layers[1].mlp.up_proj.weight.data[7, 50] += nudge
        with kvkeep.attach(model, disk=disk) as kept:
            assert cached(kept, model) == hit


def value_weights(model):
    return model.model.layers[0].self_attn.v_proj.weight


CHANGES = {
    "in place": torch.no_grad()(lambda model: value_weights(model)[3, 50].add_(1)),
    "through data": lambda model: value_weights(model).data.mul_(1.01),
    "one row through data": lambda model: model.model.embed_tokens.weight.data[PROMPT[0, 5]].add_(1),
    "one column through data": lambda model: value_weights(model).data[:, 77].zero_(),
    "one element of a norm": lambda model: model.model.layers[0].input_layernorm.weight.data[9].add_(1),
    "new data": lambda model: setattr(value_weights(model), "data", value_weights(model).data * 2),
    "state dict": lambda model: model.load_state_dict(tiny(seed=1, **WIDE).state_dict()),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "dtype": lambda model: model.to(torch.bfloat16),
    "attention backend": lambda model: model.set_attn_implementation("eager"),
    "experts backend": lambda model: setattr(model.config, "_experts_implementation", "batched_mm"),
    "a strided buffer": lambda model: model.register_buffer("odd", torch.ones(4, 4)[:1, 2]),
    "an empty buffer": lambda model: model.register_buffer("odd", torch.ones(4, 4)[:0, 2]),
    "configuration": lambda model: setattr(model.config, "num_hidden_layers", 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_misses_once(change):
    model = tiny(**WIDE)
    with kvkeep.attach(model, disk="off") as kept:
        assert [cached(kept, model), cached(kept, model)] == [0, 48]
        CHANGES[change](model)
        out = generate(model, PROMPT)
        assert [kept.last.cached_tokens, cached(kept, model)] == [0, 48]
    assert_as_cold(out, generate(model, PROMPT))


@pytest.mark.parametrize("field", ["pad_token_id", "eos_token_id", "bos_token_id", "initializer_range"])
def test_a_field_that_cannot_change_kv_keeps_the_cache_also_across_restarts(field, disk):
    model, other = tiny(), text(50, 1)
    with kvkeep.attach(model, disk=disk):
        generate(model, PROMPT)
        setattr(model.config, field, 0.5 if field == "initializer_range" else 7)
        assert [generate(model, ids).prefilled for ids in (PROMPT, other)] == [2, 50]
    for value in (9, None):
        model = tiny()
        setattr(model.config, field, 0.25 if field == "initializer_range" else value)
        with kvkeep.attach(model, disk=disk):
            assert [generate(model, ids).prefilled for ids in (PROMPT, other)] == [2, 2]


def test_a_cold_start_names_the_field_that_differs_and_a_padding_token_is_none(disk, caplog):
    for settings in ({}, {"eos_token_id": 5}, {"eos_token_id": 6, "rms_norm_eps": 0.01}):
        model = tiny(**settings)
        with kvkeep.attach(model, disk=disk):
            generate(model, PROMPT)
    assert caplog.messages == ["LlamaForCausalLM starts cold: config.rms_norm_eps was 1e-06, is 0.01."]


def test_the_padding_token_counts_for_a_model_whose_code_reads_it():
    class Shifted(torch.nn.Identity):
        def forward(self, hidden):
            return hidden + config.pad_token_id

    model = tiny()
    config, model.model.layers[0].input_layernorm = model.config, Shifted()
    with kvkeep.attach(model, disk="off") as kept:
        cached(kept, model)
        config.pad_token_id = 2
        assert cached(kept, model) == 0


def test_the_first_releases_records_hit_when_the_padding_token_is_set_after_an_upgrade(disk, monkeypatch):
    model = tiny()
    with monkeypatch.context() as release:  # It kept its verdict under the whole namespace, and listed no aliases.
        release.setattr(probe, "VERSION", 3)
        release.setattr(Identity, "family", property(lambda identity: identity.namespace))
        with kvkeep.attach(model, disk=disk):
            generate(model, PROMPT)
    model.config.pad_token_id = model.config.eos_token_id = 5
    with kvkeep.attach(model, disk=disk) as kept:
        assert cached(kept, model) == 48


def test_autocast_has_its_own_namespace():
    model = tiny()
    with kvkeep.attach(model, disk="off") as kept:
        cached(kept, model)
        with torch.autocast("cpu", torch.bfloat16):
            assert [cached(kept, model), cached(kept, model)] == [0, 48]


def test_unchanged_weights_are_not_read_again(monkeypatch):
    model, reads, read_all = tiny(**WIDE), [], weights._read_all
    with kvkeep.attach(model, disk="off") as kept:
        monkeypatch.setattr(weights, "_read_all", lambda tensor: reads.append(tensor) or read_all(tensor))
        cached(kept, model)
        assert not reads
        CHANGES["through data"](model)
        cached(kept, model)
        assert [id(tensor) for tensor in reads] == [id(value_weights(model))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_strided", [False, True])
def test_a_write_to_any_row_or_column_changes_the_digest(dtype, is_strided):
    matrix = torch.zeros(70, 90, dtype=dtype)
    matrix, digests = matrix.T if is_strided else matrix, weights.WeightDigests()
    seen = digests.digests([matrix])
    for line in (*matrix.data, *matrix.data.T):
        line.add_(1)
        seen += digests.digests([matrix])
    assert len(set(seen)) == 1 + 70 + 90


def test_the_probe_runs_once_for_a_namespace_even_across_restarts(disk):
    model, probed = tiny(), []
    for _ in range(2):
        with counting(model) as passes, kvkeep.attach(model, disk=disk):
            probed.append(bool(passes))
            assert generate(model, text(20, len(probed))).prefilled == 20
    assert probed == [True, False]


def test_salts_separate_tenants(disk):
    model = tiny()
    with kvkeep.attach(model, disk=disk, salt="a") as kept:
        assert [cached(kept, model), cached(kept, model, salt="b"), cached(kept, model, salt="a")] == [0, 0, 48]
        with pytest.raises(kvkeep.SettingsError, match="salt: None"):
            cached(kept, model, salt=None)
    with kvkeep.attach(model, disk=disk) as kept:
        assert [cached(kept, model), cached(kept, model, salt="b")] == [0, 48]


def test_token_types_of_zero_are_not_the_same_as_none():
    model = tiny("gpt2")
    with kvkeep.attach(model, disk="off") as kept:
        cached(kept, model)
        assert [cached(kept, model, token_type_ids=PROMPT * 0) for _ in range(2)] == [0, 48]


def lora(**options):
    return LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)


def test_the_namespace_follows_the_active_adapter():
    model = get_peft_model(tiny(), lora(), "a").eval()
    with kvkeep.attach(model, disk="off") as kept:
        assert cached(kept, model) == 0
        model.add_adapter("b", lora())
        model.eval()
        assert cached(kept, model) == 48  # It is loaded, but not active.
        model.set_adapter("b")
        assert cached(kept, model) == 0
        with model.disable_adapter():
            assert [cached(kept, model), cached(kept, model)] == [0, 48]
        model.set_adapter("a")
        assert cached(kept, model) == 48
        for layer in model.get_base_model().model.layers:
            layer.self_attn.v_proj.set_scale("a", 3)
        assert cached(kept, model) == 0
        model.merge_adapter()
        assert cached(kept, model) == 0
        out = generate(model, PROMPT)
    assert out.prefilled == 2
    assert_as_cold(out, generate(model, PROMPT))


def test_an_adapter_that_is_reloaded_under_its_old_name_misses(tmp_path):
    def save_adapter(seed):
        get_peft_model(tiny(seed=seed), lora()).save_pretrained(tmp_path)

    model, hits = tiny(), []
    with kvkeep.attach(model, disk="off") as kept:
        for seed in (1, 2, 1):
            save_adapter(seed)
            model.load_adapter(str(tmp_path), "mine")
            hits.append(cached(kept, model))
            model.delete_adapter("mine")
    assert hits == [0, 0, 48]


def test_prompt_tuning_runs_uncached():
    model = get_peft_model(tiny(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    options = {"input_ids": PROMPT, "attention_mask": torch.ones_like(PROMPT), "max_new_tokens": 4}
    with kvkeep.attach(model, disk="off") as kept:
        outs = [model.generate(**options) for _ in range(2)]
    assert "prompt tuning" in kept.last.reason
    assert torch.equal(*outs)
