"""What `kv_shards` adds to a hit and to a save: vLLM's real scheduler and the connector, with no model.

The blocks are Llama 3.1 8B's on one rank, which is the worst case: it cuts each into 8 shares of one head.
"""

import argparse
import contextlib
import time

import torch
import vllm_common  # noqa: F401
from common import scratch_folder, spread

from tests.support.servers import Valkey
from tests.vllm_front.engines import configure, prompt, save_model
from tests.vllm_front.sharded import Heads, ShardedRig

LAYERS = [Heads(8, size=128, dtype=torch.bfloat16)] * 32
LAYOUTS = {"head-major": "LBHNC", "token-major": "LBNHC"}


class IdleRig(ShardedRig):
    def _forward(self, *_):
        pass

    def timed(self, tokens):
        """The seconds until the first token, and until the save has ended too, and the tokens computed."""
        assert self.scheduler.reset_prefix_cache()
        start, request = time.perf_counter(), self.add(tokens)
        self.run_until(request.is_finished)
        first = time.perf_counter()
        self.settle()
        return first - start, time.perf_counter() - start, self.prefilled[request.request_id]


def compare(config, layout, settings, length, rounds):
    """For each of the two, the times of a few saves and of the hits. They take turns."""
    options = {"blocks": length // 16 * 4 + 16, "chunk_tokens": None, **settings}
    prompts = [prompt(length + 1, seed) for seed in range(3)]
    with (
        IdleRig(config, LAYERS, layout, **options) as whole,
        IdleRig(config, LAYERS, layout, kv_shards=8, **options) as cut,
    ):
        saves, hits = {whole: [], cut: []}, {whole: [], cut: []}
        for turn in range(-len(prompts), rounds):
            for rig in (whole, cut)[:: 1 if turn % 2 else -1]:
                first, ended, computed = rig.timed(prompts[turn % len(prompts)])
                assert computed == (length + 1 if turn < 0 else 1)
                saves[rig].append(ended) if turn < 0 else hits[rig].append(first)
    return saves.values(), hits.values()


def describe(whole, cut):
    ratios = [ours / theirs for theirs, ours in zip(whole, cut, strict=True)]
    return f"{spread([seconds * 1e3 for seconds in whole], 1)} ms whole, {spread(ratios, 2)} times that in shares"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tiers", nargs="+", default=["ram", "disk", "pool"])
    arguments = parser.parse_args()
    print(f"{arguments.tokens} tokens: median (least-most) of {arguments.rounds} hits and 3 saves")
    with scratch_folder() as folder:
        config = configure(save_model(f"{folder}/model"), max_model_len=4096, max_num_batched_tokens=4096)
        for tier in arguments.tiers:
            for name, layout in LAYOUTS.items():
                with contextlib.ExitStack() as stack:
                    settings = {"ram": "1GiB" if tier == "ram" else 0}
                    if tier == "disk":
                        settings |= {"disk": stack.enter_context(scratch_folder()), "disk_size": "8GiB"}
                    elif tier == "pool":
                        settings["pool"] = stack.enter_context(Valkey(maxmemory="4gb")).url
                    saves, hits = compare(config, layout, settings, arguments.tokens, arguments.rounds)
                print(f"  {tier}, {name}: hit {describe(*hits)}; save {describe(*saves)}", flush=True)


if __name__ == "__main__":
    main()
