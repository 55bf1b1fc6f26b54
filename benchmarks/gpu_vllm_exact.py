"""Under vLLM on a GPU: log-probabilities after a load must be the very bits that a hit in its own prefix cache gives.

The prompts are saved while the engine is busy. Before each load, all of vLLM's KV is zeroed. The exit status is 1 if
any bit differs, or if the control, which reads zeroed KV, does not.
"""

import argparse
import json
import sys
import tempfile

import torch
from gpu_engine import GIB, Engine, prompt

from kvkeep.integrations.vllm.config import transfer_config
from tests.support.models import VOCABULARY, tiny

_WIDE = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "num_hidden_layers": 4}
_WIDE |= {"eos_token_id": 2, "initializer_range": 0.06}
_MLA = {"kv_lora_rank": 512, "q_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
SHAPES = {
    "llama": {},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 128},
    "deepseek_v3": {**_MLA, "head_dim": 64, "first_k_dense_replace": 4},
    "falcon_h1": {
        "mamba_d_ssm": 512,
        "mamba_n_heads": 8,
        "mamba_d_head": 64,
        "mamba_d_state": 64,
        "mamba_chunk_size": 64,
    },
}
PROMPTS = [prompt(600 + 37 * number, number, VOCABULARY) for number in range(48)]


def answers(engine):
    """One request at a time, so that every pass has the same shapes on both sides."""
    runs = [engine.run([tokens], 3, logprobs=0) for tokens in PROMPTS]
    return [(run.cached[0], run.logprobs[0]) for run in runs]


def compare(engine):
    engine.run(PROMPTS, 40)
    own = answers(engine)

    def same():
        return sum(ours == theirs for ours, theirs in zip(answers(engine), own, strict=True))

    engine.control("zero_kv")
    results = {"prompts": len(own), "cached_tokens": sum(cached for cached, _ in own), "same_from_zeroed_kv": same()}
    others = [prompt(900, 1000 + number, VOCABULARY) for number in range(len(PROMPTS))]
    for name, traffic in (("same_loaded_alone", []), ("same_loaded_in_traffic", zip(others, PROMPTS, strict=True))):
        engine.forget(0.5)
        engine.control("zero_kv")
        engine.run([tokens for pair in traffic for tokens in pair], 20)
        results[name] = same()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=SHAPES)
    parser.add_argument("tier", choices=["ram", "disk"])
    parser.add_argument("disk", help="a folder to work in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=options.disk) as folder:
        tiny(options.family, torch.bfloat16, **(_WIDE | SHAPES[options.family])).save_pretrained(f"{folder}/model")
        tiers = {"ram": "2GiB"} if options.tier == "ram" else {"ram": 0, "disk": f"{folder}/kv", "disk_size": "4GiB"}
        engine = Engine(
            f"{folder}/model",
            transfer_config(copier="kernel", timeout=30, **tiers),
            [1, 32],
            max_model_len=4096,
            max_num_seqs=32,
            kv_cache_memory_bytes=2 * GIB,
            attention_backend="TRITON_MLA" if options.family == "deepseek_v3" else "TRITON_ATTN",
        )
        try:
            results = compare(engine)
        finally:
            engine.close()
    print(json.dumps(results))
    is_exact = results["same_loaded_alone"] == results["same_loaded_in_traffic"] == results["prompts"]
    sys.exit(not is_exact or results["same_from_zeroed_kv"] > 0)


if __name__ == "__main__":
    main()
