"""One vLLM engine. These functions run in its process."""

import itertools
import sys
import time
from typing import NamedTuple
from unittest import mock

from common import MODEL

from tests.vllm_front.environment import ENGINE

BLOCK_TOKENS = 128
BLOCK_BYTES = BLOCK_TOKENS * 46_080
BLOCKS = 19

_SERVER_PAUSE = 0.001
"""What `vllm serve` sleeps after a step that ran no model. Without it, the loop would starve a connector's threads."""

_llm = _scheduler = None
_names = map(str, itertools.count())


class Reply(NamedTuple):
    seconds_to_kv: float
    """From the request's arrival in the scheduler to the step that computes its first new token."""
    cached_tokens: int
    token_ids: list
    logprob: float


def start(transfer):
    from vllm import LLM
    from vllm.config import KVTransferConfig

    global _llm, _scheduler
    if transfer["kv_connector"].startswith("LMCache"):
        _hide_numba()
    _llm = LLM(
        MODEL,
        kv_transfer_config=KVTransferConfig(**transfer),
        block_size=BLOCK_TOKENS,
        max_model_len=(BLOCKS - 1) * BLOCK_TOKENS,
        kv_cache_memory_bytes=BLOCKS * BLOCK_BYTES,
        skip_tokenizer_init=True,
        **ENGINE,
    )
    _scheduler = _llm.llm_engine.engine_core.engine_core.scheduler


def ask(prompt, new=1):
    from vllm import SamplingParams

    arrived, computing, last = None, [], None

    def add_request(request, original=_scheduler.add_request):
        nonlocal arrived
        arrived = time.perf_counter()
        original(request)

    def schedule(*args, original=_scheduler.schedule, **options):
        nonlocal last
        last = original(*args, **options)
        if last.total_num_scheduled_tokens:
            computing.append(time.perf_counter())
        return last

    sampling = SamplingParams(max_tokens=new, temperature=0, logprobs=0, ignore_eos=True, detokenize=False)
    with mock.patch.multiple(_scheduler, add_request=add_request, schedule=schedule):
        _llm.llm_engine.add_request(next(_names), {"prompt_token_ids": prompt}, sampling)
        outputs = []
        while not (outputs and outputs[-1].finished):
            outputs += _llm.llm_engine.step()
            if not last.total_num_scheduled_tokens:
                time.sleep(_SERVER_PAUSE)
    (reply,) = outputs[-1].outputs
    return Reply(computing[0] - arrived, outputs[-1].num_cached_tokens, list(reply.token_ids), reply.cumulative_logprob)


def converse(prompts, new):
    """The seconds that these requests take, one after another, and their replies."""
    start = time.perf_counter()
    replies = [ask(prompt, new) for prompt in prompts]
    return time.perf_counter() - start, replies


def settle():
    """Step, as an idle server does, until the connector has nothing in flight."""
    while _scheduler.has_requests():
        _llm.llm_engine.engine_core.get_output()
        time.sleep(_SERVER_PAUSE)


def forget(*, ram):
    """Empty vLLM's own cache, so that only a load can give the right answer. With `ram`, the connector's too."""
    settle()
    assert _llm.reset_prefix_cache()
    _llm.collective_rpc(_zero_blocks)
    if ram and hasattr(_scheduler.connector, "_scheduler"):
        _scheduler.connector._scheduler._manager.clear_ram()  # kvkeep's reset would give up the lower tiers as well.
    elif ram:
        assert _scheduler.connector.reset_cache()
    ask([1], 1)  # A reset takes effect in the next step.
    settle()


def stop():
    _llm.llm_engine.engine_core.shutdown()


def _hide_numba():
    """vLLM's scan of all modules trips over numba's, which LMCache has imported by then."""
    from vllm.triton_utils import dispatcher

    def rebind(overrides, original=dispatcher._rebind_kernels):
        hidden = {name: None for name in sys.modules if name.startswith(("numba", "llvmlite"))}
        with mock.patch.dict(sys.modules, hidden):
            original(overrides)

    dispatcher._rebind_kernels = rebind


def _zero_blocks(worker):
    for layer in worker.model_runner.kv_caches:
        layer.zero_()
