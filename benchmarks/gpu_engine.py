"""vLLM's CUDA engine, for the GPU benchmarks: Triton attention and decode graphs, without torch.compile."""

import itertools
import os
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_USE_DEEP_GEMM="0",
    PYTHONPATH=os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")

import numpy as np  # noqa: E402

from kvkeep.devices import cuda  # noqa: E402
from kvkeep.host import memory  # noqa: E402

GIB = 1 << 30


class Controls:
    """Methods that vLLM adds to its worker."""

    may_pin = threading.Event()

    def zero_kv(self):
        import torch

        for cache in self.model_runner.kv_caches:
            for tensor in cache if isinstance(cache, list | tuple) else [cache]:
                tensor.zero_()
        torch.accelerator.synchronize()

    def start_pinning(self):
        Controls.may_pin.set()

    def pinned_bytes(self):
        return sum(pinned.stop - pinned.start for pinned in cuda._registrations)


if os.environ.get("HOLD_PINNING"):  # The worst case: requests arrive before any of the RAM tier is pinned.
    memory._move_near = lambda pinner, move=memory._move_near: (Controls.may_pin.wait(), move(pinner))


class Run(NamedTuple):
    seconds: float
    decoding: float
    """The seconds after the last request's first token."""
    cached: list
    logprobs: list


class Engine:
    def __init__(self, model, transfer, graph_sizes, **options):
        from vllm import LLM
        from vllm.config import KVTransferConfig

        self._names = map(str, itertools.count())
        usual = {
            "dtype": "bfloat16",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": True,
            "gpu_memory_utilization": 0.05,  # Only checked at the start, since the size of the cache is given.
            "attention_backend": "TRITON_ATTN",
            "worker_extension_cls": "gpu_engine.Controls",
            "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
            "compilation_config": {
                "mode": 0,
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "cudagraph_capture_sizes": graph_sizes,
            },
        }
        self._llm = LLM(model, kv_transfer_config=transfer and KVTransferConfig(**transfer), **(usual | options))

    def run(self, prompts, new=1, logprobs=None):
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, detokenize=False, logprobs=logprobs)
        engine, names, latest = self._llm.llm_engine, [next(self._names) for _ in prompts], {}
        start = all_started = time.perf_counter()
        for name, tokens in zip(names, prompts, strict=True):
            engine.add_request(name, {"type": "token", "prompt_token_ids": tokens}, sampling)
        while engine.has_unfinished_requests():
            for output in engine.step():
                if output.request_id not in latest:
                    all_started = time.perf_counter()
                latest[output.request_id] = output
        end, outputs = time.perf_counter(), [latest[name] for name in names]
        cached, sums = (
            [out.num_cached_tokens for out in outputs],
            [out.outputs[0].cumulative_logprob for out in outputs],
        )
        return Run(end - start, end - all_started, cached, sums)

    def forget(self, pause=0.03):
        """Empty vLLM's own prefix cache. Its own offloaders let go of their blocks only in a later step."""
        for _ in range(100):
            time.sleep(pause)
            if self._llm.reset_prefix_cache():
                return
            self.run([[5]])
        raise RuntimeError("the prefix cache cannot be reset")

    def control(self, method):
        return self._llm.collective_rpc(method)[0]

    def close(self):
        self._llm.llm_engine.engine_core.shutdown()


def prompt(length, seed, vocabulary):
    return np.random.default_rng(seed).integers(3, vocabulary, length).tolist()
