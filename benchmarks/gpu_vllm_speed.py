"""Under vLLM on a GPU, with Llama 3.1 8B's shape: hits beside vLLM's two offloaders, and decoding beside no connector.

Each engine has a process of its own. As many as fit on the card are up together, and they take turns in every round.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from common import LLAMA_8B, spread
from gpu_engine import GIB, Engine, prompt

from kvkeep.integrations.vllm.config import transfer_config

RAM, KV_CACHE, ENGINE_BYTES = 16 * GIB, 5 * GIB, 23 * GIB
HITS = {"512": (1, 512), "4096": (1, 4096), "32000": (1, 32_000), "64x512": (64, 512)}
"""Requests at once, and the tokens that each finds. Each has `NEW` more."""
NEW, HIT_ROUNDS = 8, 11
BATCH, PROMPT, REPLY, DECODE_ROUNDS = 32, 512, 128, 5

_seeds = itertools.count()
_engine = None


def _start(model, system):
    def offloader(name):
        return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": {"cpu_bytes_to_use": RAM}}

    global _engine
    transfer = {"none": None, "kvkeep": transfer_config(ram=RAM, copier="kernel")}.get(system, offloader(system))
    sizes = {"max_model_len": 33_000, "max_num_seqs": 64, "max_num_batched_tokens": 8192}
    _engine = Engine(model, transfer, [1, BATCH, 64], load_format="dummy", kv_cache_memory_bytes=KV_CACHE, **sizes)
    for count, length in (4, 200), (1, 1100), (BATCH, 20):  # These compile vLLM's own kernels.
        _engine.run([prompt(length, [0, length, at], LLAMA_8B["vocab_size"]) for at in range(count)], 4)


def _call(method, *arguments):
    return getattr(_engine, method)(*arguments)


@contextlib.contextmanager
def engines(model, systems):
    """Start them side by side. Yields, for each, a function that calls a method of its `Engine`."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in systems}
        for name, started in [(name, pool.submit(_start, model, name)) for name, pool in pools.items()]:
            stack.callback(pools[name].submit, _call, "close")
            started.result()
        yield {name: lambda *call, pool=pool: pool.submit(_call, *call).result() for name, pool in pools.items()}


def fresh(length):
    return prompt(length, next(_seeds) + 1, LLAMA_8B["vocab_size"])


def in_turns(up, rounds):
    """Each round starts with another engine."""
    names = list(up)
    return [names[(number + at) % len(names)] for number in range(rounds) for at in range(len(names))]


def hits(up):
    """Milliseconds until every request has its first token."""
    results = {}
    for case, (count, length) in HITS.items():
        prefixes, times = [fresh(length) for _ in range(count)], {name: [] for name in up}
        for call in up.values():
            call("run", [prefix + fresh(NEW) for prefix in prefixes])
        for name in in_turns(up, HIT_ROUNDS + 1):
            up[name]("forget")
            run = up[name]("run", [prefix + fresh(NEW) for prefix in prefixes])
            if run.cached != [length] * count:
                print(f"{name} found {run.cached} of {length} tokens, so that round is left out", file=sys.stderr)
            else:
                times[name].append(run.seconds * 1000)
        for name, (_, *timed) in times.items():
            ratio = statistics.median(times["kvkeep"][1:]) / statistics.median(timed)
            results.setdefault(name, {})[case] = {"ms": spread(timed, 1), "kvkeep_over_this": round(ratio, 3)}
    return results


def decode(call):
    return call("run", [fresh(PROMPT) for _ in range(BATCH)], REPLY)


def slowdown(ours, plain):
    """Times as long as with no connector: the whole batch, and its part after the last first token."""
    return {
        part: spread([getattr(run, part) / statistics.median(getattr(p, part) for p in plain) for run in ours])
        for part in ("seconds", "decoding")
    }


def while_pinning(call):
    """Batches from the moment when pinning starts until it has ended, and the GiB that were pinned after each."""
    runs, pinned = [], []
    call("control", "start_pinning")
    while len(runs) < 2 and (not pinned or pinned[-1] < RAM):
        runs.append(decode(call))
        pinned.append(call("control", "pinned_bytes"))
    start = time.monotonic()
    while call("control", "pinned_bytes") < RAM and time.monotonic() < start + 60:
        time.sleep(0.2)
    return runs, {"pinned_gib": [round(size / GIB, 1) for size in pinned], "rest_s": round(time.monotonic() - start, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", default=["OffloadingConnector", "SimpleCPUOffloadConnector", "none"])
    peers = parser.parse_args().peers
    os.environ["HOLD_PINNING"] = "1"
    room = max(torch.cuda.get_device_properties(0).total_memory // ENGINE_BYTES - 1, 1)
    results = {"hits": {}}
    with tempfile.TemporaryDirectory() as model, contextlib.ExitStack() as stack:
        config = transformers.LlamaConfig(
            **LLAMA_8B, max_position_embeddings=131_072, architectures=["LlamaForCausalLM"]
        )
        config.save_pretrained(model)
        up = stack.enter_context(engines(model, ["kvkeep", *peers[:room]]))
        ours = {"kvkeep": up["kvkeep"]}
        pinning, progress = while_pinning(up["kvkeep"])
        for first in range(0, len(peers), room):
            if first:
                for name in up.keys() - ours.keys():
                    up[name]("close")
                up = ours | stack.enter_context(engines(model, peers[first : first + room]))
            if len(caches := {name: call for name, call in up.items() if name != "none"}) > 1:
                results["hits"] |= hits(caches)
                print(results, file=sys.stderr)
            if "none" in up:
                runs = {"kvkeep": [], "none": []}
                for name in in_turns(runs, DECODE_ROUNDS):
                    runs[name].append(decode(up[name]))
                results["decode"] = {
                    "ms_a_step": spread([run.decoding / REPLY * 1000 for run in runs["none"]], 2),
                    "pinned": slowdown(runs["kvkeep"], runs["none"]),
                    "while_pinning": slowdown(pinning, runs["none"]) | progress,
                }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
