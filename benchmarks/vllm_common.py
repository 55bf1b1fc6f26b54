"""Real vLLM engines for the benchmarks: SmolLM2-135M in fp32 on the CPU shim, each in a process of its own."""

import contextlib
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

from common import MODEL

from tests.vllm_front.environment import ENGINE

_llm = None


def _start(settings):
    from vllm import LLM
    from vllm.config import KVTransferConfig

    from kvkeep.integrations.vllm import worker
    from kvkeep.integrations.vllm.config import transfer_config

    def timed(*args, digest=worker.weights_digest):
        start = time.perf_counter()
        found = digest(*args)
        seconds["fingerprint"] = time.perf_counter() - start
        return found

    global _llm
    seconds, start, worker.weights_digest = {}, time.perf_counter(), timed
    transfer = None if settings is None else KVTransferConfig(**transfer_config(**settings))
    _llm = LLM(MODEL, kv_transfer_config=transfer, max_model_len=4096, kv_cache_memory_bytes=1 << 29, **ENGINE)
    return {"start": time.perf_counter() - start, **seconds}


def _generate(prompts, new):
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=new, temperature=0, ignore_eos=True)
    start = time.perf_counter()
    outputs = _llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
    return time.perf_counter() - start, sum(output.num_cached_tokens for output in outputs)


def _stop():
    _llm.llm_engine.engine_core.shutdown()


@contextlib.contextmanager
def engine(settings):
    """Yields `generate(prompts, new)`, which gives the seconds and the cached tokens, and the timings of the start."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        timings = process.submit(_start, settings).result()
        yield (lambda prompts, new=1: process.submit(_generate, prompts, new).result()), timings
        process.submit(_stop).result()
