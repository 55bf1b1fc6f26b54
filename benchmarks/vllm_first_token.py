"""Time to first token from disk in a fresh vLLM process, beside a hit in vLLM's own prefix cache."""

import time

from common import scratch_folder, spread, tokens
from first_token import drop_page_cache
from vllm_common import engine

TOKENS, ROUNDS = 2000, 11


def main():
    prompts = [tokens(TOKENS, seed)[0].tolist() for seed in range(ROUNDS)]
    with scratch_folder() as folder:
        settings = {"disk": folder, "ram": "2GiB"}
        with engine(settings) as (generate, started):
            cold = [generate([prompt])[0] for prompt in prompts]
        drop_page_cache(folder)
        with engine(settings) as (generate, restarted):
            generate([tokens(100, 99)[0].tolist()])  # The first forward pass of a process is slow either way.
            pairs = []
            for prompt in prompts:
                (from_disk, loaded), _ = generate([prompt]), time.sleep(0.5)
                (own, cached), _ = generate([prompt]), time.sleep(0.5)
                assert loaded == cached == TOKENS // 128 * 128
                pairs.append((from_disk, own))
    print(f"vLLM, time to first token, {TOKENS} tokens: median (least-most) of {ROUNDS} prompts")
    print(f"  cold             {spread(cold)} s")
    print(f"  vLLM's own cache {spread([own for _, own in pairs])} s")
    print(
        f"  kvkeep's disk    {spread([ours for ours, _ in pairs])} s, {spread([a / b for a, b in pairs], 2)} times that"
    )
    for name, seconds in (("first start", started), ("restart", restarted)):
        print(f"  {name}: {seconds['start']:.1f} s, of which the fingerprint ran for {seconds['fingerprint']:.3f} s")


if __name__ == "__main__":
    main()
