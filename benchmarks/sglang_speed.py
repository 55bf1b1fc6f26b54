"""SGLang with SmolLM2-135M in fp32 on the CPU shim: a hit from disk beside one in its radix cache, and no reuse."""

import contextlib
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))

from tests.sglang_front import engines

# isort: split
from common import MODEL, scratch_folder, spread, tokens
from first_token import drop_page_cache
from huggingface_hub import hf_hub_download

TOKENS, ROUNDS = 2000, 7
REQUESTS, SHORT, NEW, PAIRS = 4, 500, 24, 16


@contextlib.contextmanager
def engine(settings):
    """Yields `generate(prompts, new)`, which gives the seconds and the cached tokens."""

    def generate(prompts, new=1):
        sampling, start = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}, time.perf_counter()
        outputs = started.generate(input_ids=prompts, sampling_params=sampling)
        seconds = time.perf_counter() - start
        time.sleep(0.3)
        return seconds, sum(output["meta_info"]["cached_tokens"] for output in outputs)

    model = str(Path(hf_hub_download(MODEL, "model.safetensors")).parent)
    hf_hub_download(MODEL, "config.json")
    with engines.engine(model, settings, max_total_tokens=8192, sleep_on_idle=True, log_level="error") as started:
        generate([tokens(100, 999)[0].tolist()])  # The first forward pass of a process is slow either way.
        yield generate


def first_token():
    prompts = [tokens(TOKENS, seed)[0].tolist() for seed in range(ROUNDS)]
    with scratch_folder() as folder:
        settings = {"disk": folder, "ram": "2GiB"}
        with engine(settings) as generate:
            cold = [generate([prompt])[0] for prompt in prompts]
        drop_page_cache(folder)
        with engine(settings) as generate:
            pairs = []
            for prompt in prompts:
                (from_disk, loaded), (own, cached) = generate([prompt]), generate([prompt])
                assert loaded == cached == TOKENS - 16
                pairs.append((from_disk, own))
    print(f"SGLang, time to first token, {TOKENS} tokens: median (least-most) of {ROUNDS} prompts")
    print(f"  cold          {spread(cold)} s")
    print(f"  radix cache   {spread([own for _, own in pairs])} s")
    print(f"  kvkeep's disk {spread([ours for ours, _ in pairs])} s, {spread([a / b for a, b in pairs], 2)} times that")


def no_reuse():
    seconds = {"plain": [], "kept": []}
    with scratch_folder() as folder, engine(None) as plain, engine({"disk": folder, "ram": "256MiB"}) as kept:
        for round_ in range(PAIRS + 1):
            prompts = [tokens(SHORT, round_ * REQUESTS + index)[0].tolist() for index in range(REQUESTS)]
            for name, generate in [("plain", plain), ("kept", kept)][:: 1 if round_ % 2 else -1]:
                took, cached = generate(prompts, NEW)
                assert not cached
                seconds[name] += [took] * bool(round_)  # The first round warms up.
    print(f"SGLang, {REQUESTS} new prompts of {SHORT} + {NEW} tokens: median (least-most) of {PAIRS} rounds")
    for name, label in (("plain", "no linker  "), ("kept", "with kvkeep")):
        print(f"  {label} {spread([REQUESTS * (SHORT + NEW) / took for took in seconds[name]], 0)} tokens/s")
    print(f"  ratio       {spread([a / b for a, b in zip(seconds['plain'], seconds['kept'], strict=True)])}")


if __name__ == "__main__":
    for benchmark in sys.argv[1:] or ("first_token", "no_reuse"):
        globals()[benchmark]()
