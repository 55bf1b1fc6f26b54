"""vLLM's real scheduler and its real runners' connector hooks, around simulated devices and a checking model.

The model's KV for a token is a hash of all tokens up to it. Before each step it checks every byte that attention or
a recurrent layer would read, so a wrong load shows at once.
"""

import copy
import time
from collections import Counter, deque
from functools import partial
from unittest import mock

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvkeep.devices.simulated import SimulatedDevice
from kvkeep.integrations.vllm import pages
from kvkeep.integrations.vllm.config import transfer_config
from tests.vllm_front import dialect
from tests.vllm_front.dialect import V1Runner

BLOCK, WINDOW, PART = 16, 40, 48
ATTENTION = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
STATE = {"block_size": BLOCK, "shapes": ((2 * BLOCK,),), "dtypes": (torch.float32,)}
FULL = dialect.layer("FullAttention", **ATTENTION)
SLIDING = dialect.layer("SlidingWindow", params={"sliding_window": WINDOW}, **ATTENTION)
LOCAL = dialect.layer("ChunkedLocalAttention", params={"attention_chunk_size": PART}, **ATTENTION)
MAMBA = dialect.mamba(**STATE)
GROUPS = {"full": [FULL], "sliding": [FULL, SLIDING], "mamba": [FULL, MAMBA]}
RUNNERS = ["v1", "v2", "async"] if V1Runner else ["v2", "async"]


def chain(tokens, seed):
    values = [hash((seed, 0))]
    for token in tokens:
        values.append(hash((values[-1], token)))
    return np.array(values[1:], np.int64) & 0x3FFFFFFF3FFFFFFF  # Finite, if read as floats.


class Rig:
    """`runner` is "v1", "v2" or "async", which is V2 with the next step scheduled before this one's output is in.

    Where vLLM has no V1 runner, "v1" is V2.
    With `tensors`, the connector copies torch tensors as it would in an engine, and the model runs at once.
    """

    def __init__(
        self,
        config,
        groups="full",
        runner="v1",
        *,
        blocks=1024,
        tp=1,
        pp=1,
        replicas=1,
        change=None,
        tensors=False,
        **settings,
    ):
        self.config = config = copy.deepcopy(config)
        self.specs = GROUPS[groups] if isinstance(groups, str) else groups
        self.runner, self.replicas, self._has_tensors = runner, replicas, tensors
        config.kv_transfer_config = KVTransferConfig(
            **transfer_config(**{"chunk_tokens": 64, "timeout": 30, **settings})
        )
        config.instance_id = str(time.time_ns())
        config.scheduler_config.async_scheduling = runner == "async"
        config.cache_config.num_gpu_blocks = blocks
        dialect.prepare(config, has_mamba=MAMBA in self.specs)
        config.parallel_config.tensor_parallel_size, config.parallel_config.pipeline_parallel_size = tp, pp
        config.parallel_config.world_size = tp * pp
        if change is not None:
            change(config)
        init_none_hash(sha256)

        self.workers, self.devices, self.hooks, self.layers = [], [], [], []
        self.weights = 0
        """Stands for the weights in memory. The model's KV depends on it, and on `adapters[lora id]`."""
        self.adapters = {}
        self.on_stats = lambda _: None
        self.errors, self.prefilled, self.counts, self.events = [], Counter(), Counter(), []
        self._texts, self._in_flight, self._aggregator = {}, deque(), KVOutputAggregator(tp * pp)
        try:
            for rank in range(tp * pp):
                self._start_worker(rank, stage=rank // tp, blocks=blocks)
            self.scheduler = self._start_scheduler(self._cache_config(blocks, 0), BLOCK, BLOCK)
            shakes = {divmod(rank, tp): worker.get_handshake_metadata() for rank, worker in enumerate(self.workers)}
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(shakes)
        except BaseException:
            self._stop_workers()
            raise
        self.scheduler.kv_event_publisher = mock.Mock(publish=lambda batch: self.events.extend(batch.events))
        self.pool = self.scheduler.kv_cache_manager.block_pool

    def add(self, tokens, new=1, *, seed=0, prompt_logprobs=None, extra_args=None, **options):
        """`seed` stands for anything besides the tokens that the KV depends on, such as an image."""
        name = str(len(self._texts))
        sampling = SamplingParams(
            max_tokens=new, ignore_eos=True, prompt_logprobs=prompt_logprobs, extra_args=extra_args
        )
        hasher = get_request_block_hasher(self.pool.hash_block_size, sha256, self.pool.num_hash_lookahead_tokens)
        request = Request(name, list(tokens), sampling, None, block_hasher=hasher, **options)
        text = list(tokens)
        for _ in range(new + 8):
            text.append(hash(tuple(text[-3:])) % 200 + 3)
        self._texts[name] = text, seed, request
        self.scheduler.add_request(request)
        return request

    def ask(self, tokens, new=1, **options):
        """Run one request until the engine is idle, and return how many of its prompt's tokens were computed."""
        request = self.add(tokens, new, **options)
        self.run_until(lambda: self.let_jobs_end() or request.is_finished())
        self.settle()
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return self.prefilled[request.request_id]

    def let_jobs_end(self):
        """These steps take no time, so without this they outrun the copies by a margin that varies."""
        for worker in self.workers:
            worker.unregister_kv_caches()

    def forget(self):
        """Empty vLLM's own cache, so that only kvkeep can hit."""
        assert self.scheduler.reset_prefix_cache()

    def step(self):
        output = self.scheduler.schedule()
        work = [self._work(name, count, output) for name, count in output.num_scheduled_tokens.items()]
        sampled = [tokens for _, tokens in work]
        names = list(output.num_scheduled_tokens)
        by_rank = [
            dialect.step_output(names, sampled, self._execute(rank, output, [forward for forward, _ in work]))
            for rank in range(len(self.workers))
        ]
        self._in_flight.append((output, self._aggregator.aggregate(by_rank)))
        while len(self._in_flight) > (self.runner == "async" and self.scheduler.has_requests()):
            self._deliver(*self._in_flight.popleft())
        if not names:
            time.sleep(0.0005)

    def run_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            self.step()

    def settle(self):
        self.run_until(lambda: not (self.scheduler.has_requests() or self._in_flight))
        for device in self.devices:
            device.fence().wait(0)
        assert not self.errors, f"wrong bytes: {self.errors[:3]}"
        assert self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1
        assert all(block.ref_cnt == 0 for block in self.pool.blocks[1:])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop_workers()
        self.scheduler.connector.shutdown()

    def _stop_workers(self):
        for worker in reversed(self.workers):
            worker.shutdown()

    def _cache_config(self, blocks, stage):
        """The second pipeline stage has twice the layers of the first group, and none of the others."""
        counts = [2, *[0] * (len(self.specs) - 1)] if stage else [1] * len(self.specs)
        groups = [
            dialect.group([f"{stage}.{group}.{layer}" for layer in range(count)], spec)
            for group, (spec, count) in enumerate(zip(self.specs, counts, strict=True))
        ]
        return dialect.cache_config(blocks, groups, prefix_cache_retention_interval=0, kv_tp_replicas=self.replicas)

    def _start_scheduler(self, cache_config, *block_sizes):
        kind, grammars = AsyncScheduler if self.runner == "async" else Scheduler, StructuredOutputManager(self.config)
        return kind(self.config, cache_config, grammars, *block_sizes, **dialect.STATS)

    def _start_worker(self, rank, stage, blocks):
        config, cache_config = copy.copy(self.config), self._cache_config(blocks, stage)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        worker = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        self.workers.append(worker)
        self.layers.append([len(group.layer_names) for group in cache_config.kv_cache_groups])
        names = [name for group in cache_config.kv_cache_groups for name in group.layer_names]
        caches = {name: torch.zeros(blocks, 1, BLOCK, 2) for name in names}

        def simulate(*args, make=pages.make_device):
            real = make(*args)
            self.devices.append(device := SimulatedDevice(real.layout, blocks, seed=rank))
            if self._has_tensors:  # With one stage, each group is one layer.
                device.pages = [cache.view(blocks, -1).view(torch.uint8).numpy() for cache in caches.values()]
                device.launch = lambda work: work()
            return real if self._has_tensors else device

        with mock.patch.object(pages, "make_device", simulate), as_worker(worker):
            self.hooks.append(dialect.hooks(config, cache_config, caches))

    def _execute(self, rank, output, forwards):
        device, drafts = self.devices[rank], self.config.speculative_config is not None

        def zero():
            for group in device.pages:
                device.launch(partial(group.__setitem__, output.new_block_ids_to_zero or [], 0))

        def forward():
            for work in forwards:
                device.launch(partial(work, rank))

        with as_worker(self.workers[rank]):
            if self.runner == "v1" and V1Runner:
                self.workers[rank].handle_preemptions(output.kv_connector_metadata)
                zero()
                with (
                    set_forward_context(None, self.config),
                    V1Runner._get_kv_connector_output(output, drafts) as result,
                ):
                    None if drafts else forward()
                if drafts:  # The last writer is then the drafter, which runs after the hooks.
                    forward()
                    V1Runner.finalize_kv_connector()
                return result
            zero()
            self.hooks[rank].pre_forward(output)
            None if drafts else forward()
            result = self.hooks[rank].post_forward(output.finished_req_ids, defer_finalize=drafts)
            if drafts:
                forward()
                self.hooks[rank].finalize_step()
            return result

    def _work(self, name, count, output):
        """A request's forward pass, to run later on each device, and the tokens that it samples."""
        text, seed, request = self._texts[name]
        end = request.num_computed_tokens
        start, drafts = end - count, output.scheduled_spec_decode_tokens.get(name, [])
        self.prefilled[name] += max(min(end, request.num_prompt_tokens) - start, 0)
        adapter = request.lora_request and self.adapters[request.lora_request.lora_int_id]
        real = end - len(drafts)
        values = chain(text[:real] + drafts, hash((self.weights, adapter or 0, request.cache_salt or "")))
        for feature in request.mm_features:
            values[feature.mm_position.offset :] ^= seed
        accepted = next((at for at, token in enumerate(drafts) if token != text[real + at]), len(drafts))
        sampled = [] if request.is_prefill_chunk else text[real : real + accepted + 1]
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        return partial(self._forward, name, values, tables, start), sampled

    def _forward(self, name, values, tables, start, rank):
        for group, (spec, table) in enumerate(zip(self.specs, tables, strict=True)):
            if not self.layers[rank][group]:
                continue
            cache, table = self.devices[rank].pages[group].view(np.int64), np.array(table)
            cache, wanted = cache.reshape(len(cache), -1, BLOCK), values ^ (rank // self.replicas * 8 + group)
            if spec is MAMBA:
                right = not start or (cache[table[(start - 1) // BLOCK]] == wanted[start - 1]).all()
                cache[table[(len(wanted) - 1) // BLOCK]] = wanted[-1]
            else:
                first = max(start - WINDOW + 1, 0) if spec is SLIDING else start - start % PART if spec is LOCAL else 0
                past = np.arange(first, start)
                right = (cache[table[past // BLOCK], :, past % BLOCK] == wanted[past, None]).all()
                new = np.arange(start, len(wanted))
                cache[table[new // BLOCK], :, new % BLOCK] = wanted[new, None]
            if not right:
                self.errors.append((name, start, group, rank))

    def _deliver(self, output, result):
        for outputs in self.scheduler.update_from_output(output, result).values():
            if outputs.scheduler_stats is not None and outputs.scheduler_stats.kv_connector_stats:
                self.on_stats(outputs.scheduler_stats.kv_connector_stats)
                self.counts.update(outputs.scheduler_stats.kv_connector_stats["counts"])
        if self.config.speculative_config is not None:  # One right draft, then two wrong ones.
            running = [request for request in self.scheduler.running if not request.is_prefill_chunk]
            drafts = [[self._texts[request.request_id][0][request.num_tokens], 1, 1] for request in running]
            self.scheduler.update_draft_token_ids(DraftTokenIds([request.request_id for request in running], drafts))


def as_worker(connector):
    return mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", connector)
