"""`--model` against real caches."""

import inspect
import json

import pytest
import torch
from transformers import DynamicCache

from kvkeep import UnsupportedError
from kvkeep.integrations.transformers.cache_spec import read_cache_spec
from kvkeep.integrations.transformers.model_inputs import CACHE_NAMES
from kvkeep.planner import token_bytes
from kvkeep.planner.kv_size import kv_size
from tests.support.models import FAMILIES, text, tiny

UNUSUAL = {
    "falcon": {"multi_query": True},
    "gpt_bigcode": {},
    "gpt_neox": {},
    "bloom": {},
    "mixtral": {"num_local_experts": 2},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 4,
    },
}
"""Families whose number or width of heads is not what the usual fields say."""


@pytest.mark.parametrize("family", dict.fromkeys([*FAMILIES, *UNUSUAL]))
@pytest.mark.slow
def test_the_size_is_what_the_store_keeps_of_the_real_cache(tmp_path, family):
    model = tiny(family, **({} if family in FAMILIES else UNUSUAL[family]))
    cache = DynamicCache(config=model.config)
    name = next(name for name in CACHE_NAMES if name in inspect.signature(model.forward).parameters)
    with torch.no_grad():
        model(text(20), use_cache=True, **{name: cache})
    spec = read_cache_spec(cache, 20)
    model.config.save_pretrained(tmp_path)
    growth = sum(layer.keys.size + layer.values.size for layer in spec.attention)
    assert kv_size(str(tmp_path), "float32") == (growth, sum(state.tensor.size for state in spec.states))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "dtype", "size"),
    [
        ({"model_type": "llama", "num_key_value_heads": 8, "num_hidden_layers": 2}, "fp8", 2 * 2 * 8 * 128),
        ({"model_type": "gpt2", "torch_dtype": "float32"}, None, 12 * 2 * 768 * 4),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 4}, None, 4 * (512 + 64) * 2),
        ({"model_type": "qwen3_next", "num_hidden_layers": 4}, None, 2 * 2 * 256 * 2),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 1}}, None, 2 * 4096 * 2),
    ],
)
def test_a_large_model_takes_no_memory(tmp_path, config, dtype, size):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert token_bytes(str(tmp_path / "config.json"), dtype) == size


@pytest.mark.parametrize(
    ("family", "cause"), [("t5", "encoder-decoder"), ("vit", "cannot measure"), ("x", "cannot read")]
)
def test_a_model_with_no_such_cache_is_refused(tmp_path, family, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(UnsupportedError, match=cause):
        token_bytes(str(tmp_path))
