"""Real vLLM engines on tiny models."""

import contextlib
import gc
import importlib
from typing import NamedTuple
from unittest import mock

import numpy as np
from vllm import LLM, EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms.cpu import CpuPlatform

from kvkeep.integrations.vllm.config import transfer_config
from tests.support.faults import freeze_heap
from tests.support.models import prompt, tiny  # noqa: F401
from tests.vllm_front.environment import ENGINE
from tests.vllm_front.ranks import RankContext

_WIDE = {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 4, "eos_token_id": 2, "initializer_range": 0.08}
MODELS = {
    "llama": _WIDE,
    "gemma3_text": {**_WIDE, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "deepseek_v3": {
        **_WIDE,
        "head_dim": 64,
        "first_k_dense_replace": 4,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
    "llama4_text": {
        **_WIDE,
        "attention_chunk_size": 96,
        "floor_scale": 64,
        "intermediate_size_mlp": 48,
        "interleave_moe_layer_step": 8,  # So it has no experts.
    },
    "falcon_h1": {**_WIDE, "mamba_n_groups": 2},
}


def save_model(folder, family="llama", seed=0, **changes):
    tiny(family, seed=seed, **MODELS[family] | changes).save_pretrained(folder)
    return str(folder)


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    prefilled: int
    """Counted in the worker: the tokens that the model computed, less the reply's."""


@contextlib.contextmanager
def _shortcuts():
    """Most of an engine's start and end is full garbage collections, and new processes that import vLLM."""
    importlib.import_module("tests.vllm_front.cpu_shim")  # Before any model's module.
    with (
        mock.patch.object(gc, "collect", return_value=0),
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()),
        mock.patch("vllm.v1.executor.multiproc_executor.get_mp_context", RankContext),
    ):
        yield


def _keep_async_scheduling(config, update=CpuPlatform.check_and_update_config):
    """vLLM switches it off on a CPU, where it gains nothing."""
    update(config)
    config.scheduler_config.async_scheduling = True


def configure(model, **options):
    """A configuration for the rig."""
    sizes = {"max_model_len": 1024, "block_size": 16, "max_num_batched_tokens": 128, "max_num_seqs": 16}
    with _shortcuts():
        return EngineArgs(model, skip_tokenizer_init=True, **ENGINE, **sizes | options).create_engine_config()


@contextlib.contextmanager
def engine(model, settings=None, **options):
    """With `settings` it has the connector."""
    transfer = None if settings is None else KVTransferConfig(**transfer_config(timeout=30, **settings))
    defaults = {"max_model_len": 1024, "kv_cache_memory_bytes": 64 << 20, "block_size": 32, "skip_tokenizer_init": True}
    update = _keep_async_scheduling if options.get("async_scheduling") else CpuPlatform.check_and_update_config
    with _shortcuts(), mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(update)):
        llm = LLM(model, kv_transfer_config=transfer, **{**ENGINE, **defaults, **options})
    try:
        yield llm
    finally:
        with _shortcuts():
            llm.llm_engine.engine_core.shutdown()
            del llm
            cleanup_dist_env_and_memory()
        freeze_heap()


def ask(llm, tokens, new=4, salt=None, **options):
    before = llm.collective_rpc("computed_tokens")[0]
    sampling = SamplingParams(max_tokens=new, temperature=0, logprobs=0, ignore_eos=True, detokenize=False)
    request = {"prompt_token_ids": tokens, **({"cache_salt": salt} if salt else {})}
    (reply,) = llm.generate(request, sampling, use_tqdm=False, **options)[0].outputs
    return answer_of(reply, llm.collective_rpc("computed_tokens")[0] - before - new + 1)


def answer_of(reply, prefilled):
    logprobs = [step[token].logprob for token, step in zip(reply.token_ids, reply.logprobs, strict=True)]
    return Answer(list(reply.token_ids), logprobs, prefilled)


def assert_as_cold(answer, cold):
    assert answer.tokens == cold.tokens
    np.testing.assert_allclose(answer.logprobs, cold.logprobs, atol=5e-4)
