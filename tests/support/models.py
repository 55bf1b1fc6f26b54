"""Tiny models with random weights, and ways to compare runs of them."""

import contextlib
import inspect

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 256
WINDOW = 40
WORDS = " ".join(f"w{3 + index % 200}" for index in range(70))

_BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,  # At the default, attention hardly matters, and wrong KV would go unnoticed.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_SLIDING = {"sliding_window": WINDOW, "head_dim": 8}
_MIXED = {**_SLIDING, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_MAMBA = {"mamba_d_state": 8, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 1, "mamba_chunk_size": 32}

FAMILIES = {
    "llama": {},
    "gemma3_text": _MIXED,
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 12,
        "first_k_dense_replace": 2,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    },
    "qwen3_5_text": {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gpt2": {},
    "mistral": _SLIDING,
    "gpt_oss": {**_MIXED, "num_local_experts": 2, "num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64, "head_dim": 8},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 32},
}
KINDS = ["llama", "gemma3_text", "deepseek_v3", "qwen3_5_text"]
"""One family for each kind of cache: full, sliding, MLA and recurrent."""
RECURRENT = {"qwen3_5_text", "lfm2", "falcon_h1", "mamba2"}


def tiny(family="llama", dtype=torch.float32, seed=0, **overrides):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **{**_BASE, **FAMILIES.get(family, {}), **overrides})
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # A random recurrent layer forgets at once, so it would pass with no state restored.
        for name, parameter in model.named_parameters():
            if name.endswith((".A_log", ".dt_bias", ".D")):
                parameter.fill_(-5 if name.endswith("A_log") else 0)
    return model.to(dtype)


def text(length, seed=0):
    return torch.randint(3, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(seed))


def joined(*parts):
    return torch.cat(parts, dim=1)


def left_padded(*rows):
    width = max(row.shape[1] for row in rows)
    ids = torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])
    mask = torch.cat([torch.nn.functional.pad(torch.ones_like(row), (width - row.shape[1], 0)) for row in rows])
    return ids, mask


@contextlib.contextmanager
def counting(model):
    """Yields a list that gets the number of tokens in each forward pass, seen at the model's embedding."""
    passes = []
    hook = model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    try:
        yield passes
    finally:
        hook.remove()


def generate(model, ids, new=4, **options):
    """Generate, and add `prefilled`: the tokens that the model computed before its first new one."""
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, **options}
    prefilled = []

    def note(_, scores):
        prefilled.append(sum(passes))
        return scores

    torch.manual_seed(7)
    with counting(model) as passes:
        out = model.generate(
            ids,
            max_new_tokens=new,
            return_dict_in_generate=True,
            output_logits=True,
            logits_processor=[note],
            **options,
        )
    out.prefilled = prefilled[0]
    return out


def log_probabilities(out):
    return torch.stack(out.logits).float().log_softmax(-1)


def assert_as_cold(out, cold, tolerance=2e-4):
    assert out.sequences.tolist() == cold.sequences.tolist()
    torch.testing.assert_close(log_probabilities(out), log_probabilities(cold), atol=tolerance, rtol=0)


def cache_of(out):
    """The cache in an output, under the name that this version of transformers gives it."""
    return next(out[name] for name in ("cache", "past_key_values") if name in out)


def cache_name(model):
    """The keyword under which a model takes its cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, length).tolist()
