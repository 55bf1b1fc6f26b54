"""A model of Llama 3.1 8B's shape, with random weights: what saves cost its decoding, and its time to first token."""

import argparse
import copy
import inspect
import json
import statistics
import tempfile
import time

import torch
import transformers
from common import LLAMA_8B, NEW, generate, spread, tokens
from first_token import twin

import kvkeep
from kvkeep.bench.geometries import DEFAULT_GEOMETRY, GEOMETRIES
from kvkeep.bench.workload import Workload, finish_saves

TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 40_000}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}

ROUNDS, BATCH, STEPS = 7, 8, 32
SAVE_EVERY = (4, 1)
"""Steps between saves. With 2,048 tokens a save, the first is near the rate at which a prefill can make KV."""


def build_model(shape, device):
    # With larger random weights, each layer magnifies rounding errors until the probe may take them for a fault.
    config = transformers.LlamaConfig(**shape, max_position_embeddings=131_072, pad_token_id=0, initializer_range=0.005)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def with_cache(model, cache):
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def prefilled(model, ids):
    cache = transformers.DynamicCache(config=model.config)
    model(ids, logits_to_keep=1, **with_cache(model, cache))
    return cache


def decode_beside_saves(model, work):
    """How many times as long the steps take while other requests' pages go to RAM.

    The first run fills the RAM tier, and so pins it. It is reported apart.
    """
    prompts = tokens(BATCH * 256, 0).view(BATCH, -1).to(model.device)
    filled = prefilled(model, prompts)

    def decode(store, every):
        cache, ids = copy.deepcopy(filled), prompts[:, -1:]
        keys = {step: work.new_keys() for step in range(0, STEPS, every)} if every else {}
        work.settle()
        start = time.perf_counter()
        for step in range(STEPS):
            ids = model(ids, **with_cache(model, cache)).logits.argmax(-1)
            if step in keys:
                work.start_save(store, keys[step])
            ids.tolist()  # An engine reads each step's tokens.
        seconds = time.perf_counter() - start
        finish_saves(store)
        return seconds

    cases = [None, *SAVE_EVERY]
    times = {every: [] for every in cases}
    with work.open_store(sequences=STEPS) as store:
        decode(store, None)
        filling = decode(store, 1)
        store.wait_for_pinning()
        for round_ in range(ROUNDS):
            for every in cases[round_ % 3 :] + cases[: round_ % 3]:
                times[every].append(decode(store, every))
    results = {"ms_a_step": spread([seconds / STEPS * 1000 for seconds in times[None]], 2), "target": 1.02}
    results["while_pinning"] = {"times_as_long": round(filling / statistics.median(times[None]), 3)}
    for every in SAVE_EVERY:
        results[f"saving_every_{every}"] = {
            "times_as_long": spread([ours / plain for ours, plain in zip(times[every], times[None], strict=True)]),
            "saved_gb_s": spread([STEPS // every * work.size / seconds / 1e9 for seconds in times[every]], 1),
        }
    return results


def first_token(model, length, folder):
    """The floor is the same call with the KV already in a `DynamicCache`."""
    prefix = tokens(length, 0).to(model.device)
    questions = (torch.cat([prefix, tokens(NEW, seed).to(model.device)], 1) for seed in range(1, ROUNDS + 3))
    filled, twins, ids = prefilled(model, prefix), {"ram": twin(model), "disk": twin(model)}, next(questions)
    size = 2 * sum(layer.keys.nbytes + layer.values.nbytes for layer in filled.layers) + (16 << 20)
    times = {"cold": [generate(model, ids) for _ in range(3)], "floor": [], "ram": [], "disk": []}
    with (
        kvkeep.attach(twins["ram"], ram=size, disk="off") as in_ram,
        kvkeep.attach(twins["disk"], ram=0, disk=folder, disk_size=size) as on_disk,
    ):
        kept = {"ram": in_ram, "disk": on_disk}
        for tier in kept:
            generate(twins[tier], ids)
            kept[tier].flush()
        for ids in questions:
            times["floor"].append(generate(model, ids, **with_cache(model, copy.deepcopy(filled))))
            for tier in kept:
                times[tier].append(generate(twins[tier], ids))
                kept[tier].flush()
                assert (kept[tier].last.cached_tokens, kept[tier].last.tier) == (length, tier), kept[tier].last
    return {"tokens": length, **{f"{name}_s": spread(seconds[1:]) for name, seconds in times.items()}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("disk", help="a folder on the disk to measure")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    shape, saved, length = (TINY, 2 << 20, 512) if options.tiny else (LLAMA_8B, 256 << 20, 32_000)
    model = build_model(shape, device)
    with torch.no_grad(), tempfile.TemporaryDirectory(prefix=".scratch-", dir=options.disk) as folder:
        decoding = decode_beside_saves(model, Workload(GEOMETRIES[DEFAULT_GEOMETRY], saved, device, "auto"))
        print(json.dumps({"decode": decoding, "first_token": first_token(model, length, folder)}))


if __name__ == "__main__":
    main()
