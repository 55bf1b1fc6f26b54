"""vLLM's throughput when nothing is reused, with the connector saving to RAM and disk, and without it."""

import time

from common import scratch_folder, spread, tokens
from vllm_common import engine

REQUESTS, TOKENS, NEW, ROUNDS = 4, 500, 24, 8


def main():
    seconds = {"plain": [], "kept": []}
    with (
        scratch_folder() as folder,
        engine(None) as (plain, _),
        engine({"disk": folder, "ram": "256MiB"}) as (kept, _),
    ):
        for round_ in range(ROUNDS + 1):
            prompts = [tokens(TOKENS, round_ * REQUESTS + index)[0].tolist() for index in range(REQUESTS)]
            for name, generate in [("plain", plain), ("kept", kept)][:: 1 if round_ % 2 else -1]:
                took, cached = generate(prompts, NEW)
                assert not cached
                seconds[name] += [took] * bool(round_)  # The first round warms up.
                time.sleep(0.2)
    print(f"vLLM, {REQUESTS} new prompts of {TOKENS} + {NEW} tokens: median (least-most) of {ROUNDS} rounds")
    for name, label in (("plain", "no connector"), ("kept", "with kvkeep ")):
        print(f"  {label} {spread([REQUESTS * (TOKENS + NEW) / took for took in seconds[name]], 0)} tokens/s")
    print(f"  ratio        {spread([a / b for a, b in zip(seconds['plain'], seconds['kept'], strict=True)])}")


if __name__ == "__main__":
    main()
