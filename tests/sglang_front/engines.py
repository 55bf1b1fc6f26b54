"""Real SGLang engines on tiny models."""

import asyncio
import contextlib
import multiprocessing
import os
import pickle
import tempfile
from typing import NamedTuple
from unittest import mock

from tests.sglang_front import cpu_kernels, environment  # noqa: F401

# isort: split
import numpy as np
import requests
import zmq
from sglang.srt.entrypoints import engine as entry
from sglang.srt.managers.io_struct import GenerateReqInput, UpdateWeightFromDiskReqInput
from sglang.srt.managers.tokenizer_manager import SignalHandler

from kvkeep.integrations.sglang.config import server_arguments
from tests.sglang_front import cpu_shim, ranks
from tests.support.faults import eventually
from tests.support.models import prompt, tiny  # noqa: F401
from tests.support.servers import free_port

_WIDE = {"hidden_size": 64, "head_dim": 16, "num_hidden_layers": 4, "eos_token_id": 2, "initializer_range": 0.12}
MODELS = {
    "llama": _WIDE,
    "gemma2": {**_WIDE, "sliding_window": 40, "query_pre_attn_scalar": 16, "hidden_act": "gelu_pytorch_tanh"},
    "deepseek_v3": {
        "eos_token_id": 2,
        "first_k_dense_replace": 3,
        "moe_layer_freq": 1,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
    },
    "lfm2": {"eos_token_id": 2},
}
ARGUMENTS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "disable_overlap_schedule": True,
    "page_size": 16,
    "max_total_tokens": 4096,
    "max_running_requests": 16,
    "skip_tokenizer_init": True,
}

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "sglang.srt.models.registry"])
# When a scheduler crashes, the request fails. SGLang would kill this process.
SignalHandler.running_phase_sigquit_handler = lambda self, *_: self.tokenizer_manager.event_loop.stop()
del zmq.Context.__del__  # After a failed start, it waits for ever for sockets that are collected after it.


def save_model(folder, family="llama", seed=0):
    tiny(family, seed=seed, **MODELS[family]).save_pretrained(folder)
    return str(folder)


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    prefilled: int
    """Counted at the model: the tokens that it computed, less the reply's."""
    cached: dict


class Engine(entry.Engine):
    run_scheduler_process_func = staticmethod(cpu_shim.run_scheduler_process)

    def __init__(self, control, **arguments):
        self.control, self.processes, self.ranks = control, [], arguments.get("tp_size", 1)
        with mock.patch.object(entry.mp, "Process", self._fork), self._ending_only_its_own():
            super().__init__(**arguments)

    def ask(self, *prompts, new=4, sampling=(), **options):
        """The answers to prompts that are sent together. Each counts what was prefilled for all."""
        before = self.prefilled()
        sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True, **dict(sampling)}
        outputs = self.send(input_ids=list(prompts), sampling_params=sampling, return_logprob=True, **options)
        answers = [
            Answer(
                output["output_ids"],
                [logprob for logprob, *_ in output["meta_info"]["output_token_logprobs"]],
                self.prefilled() - before,
                output["meta_info"].get("cached_tokens_details") or {},
            )
            for output in outputs
        ]
        return answers if len(answers) > 1 else answers[0]

    def send(self, **fields):
        """`generate`, with all the fields that the HTTP server takes."""
        return self.loop.run_until_complete(self._answer(fields))

    @contextlib.contextmanager
    def waiting_request(self, ids):
        """Yields a function that aborts it."""
        task = self.loop.create_task(self._answer({"input_ids": ids, "rid": "waiting", "sampling_params": {}}))
        eventually(lambda: self.loop.run_until_complete(asyncio.sleep(0)) or all(self.call(ranks.waiting)))
        yield lambda: self.tokenizer_manager.abort_request("waiting")
        assert self.loop.run_until_complete(task)["meta_info"]["finish_reason"]["type"] == "abort"

    def update_weights(self, model, **options):
        request = UpdateWeightFromDiskReqInput(model_path=model, **options)
        return self.loop.run_until_complete(self.tokenizer_manager.update_weights_from_disk(request, None))[0]

    def prefilled(self):
        return sum(map(int, (self.control / "prefilled").read_text().split()))

    def call(self, function, *arguments):
        """What a function of `ranks.py` returns on each rank."""
        answers = [self.control / f"answer-{rank}" for rank in range(self.ranks)]
        for rank, answer in enumerate(answers):
            answer.unlink(missing_ok=True)
            cpu_shim.publish(self.control / f"call-{rank}", (function, arguments))
        eventually(lambda: all(answer.exists() for answer in answers))
        return [pickle.loads(answer.read_bytes()) for answer in answers]

    def settle(self):
        eventually(lambda: all(self.call(ranks.is_settled)))

    def forget(self):
        """Wait for the saves, and empty the device's cache."""
        self.settle()
        assert not any(self.call(ranks.evict))

    def shutdown(self):
        with self._ending_only_its_own():
            super().shutdown()

    async def _answer(self, fields):
        return await anext(self.tokenizer_manager.generate_request(GenerateReqInput(**fields), None))

    def _fork(self, target, args=(), **options):
        """Most of an engine's start is new processes that import SGLang. These are forked from one that has."""
        arguments = dict(os.environ), target, *args
        self.processes.append(_PROCESSES.Process(target=cpu_shim.run_child, args=arguments, **options))
        return self.processes[-1]

    def _ending_only_its_own(self):
        """SGLang would kill all children of this process, such as other engines and servers."""

        def kill(*_, **__):
            for process in self.processes:
                process.kill()
                process.join()

        return mock.patch.object(entry, "kill_process_tree", kill)


@contextlib.contextmanager
def engine(model, settings=None, **arguments):
    """With `settings`, it has kvkeep. If a scheduler fails to start, the error has its traceback."""
    ours = {} if settings is None else server_arguments(**{"ram": "64MiB", "timeout": 30, **settings})
    with tempfile.TemporaryDirectory() as folder:
        with cpu_shim.steered_by(folder) as control:
            try:
                started = Engine(control, model_path=model, **{**ARGUMENTS, **ours, **arguments})
            except Exception as error:
                raise RuntimeError(*(path.read_text() for path in control.glob("failure"))) from error
        try:
            yield started
        finally:
            started.shutdown()


@contextlib.contextmanager
def server(model, *flags):
    """Yields the address of SGLang's HTTP server, which parses these flags and those of `ARGUMENTS`."""
    port = free_port()
    arguments = {**ARGUMENTS, "model_path": model, "host": "127.0.0.1", "port": port, "skip_server_warmup": True}
    flags += tuple(f"--{name.replace('_', '-')}" + f"={to}" * (to is not True) for name, to in arguments.items())
    with tempfile.TemporaryDirectory() as folder, cpu_shim.steered_by(folder):
        process = _PROCESSES.Process(target=cpu_shim.run_child, args=(dict(os.environ), cpu_shim.serve, flags))
        process.start()
        try:
            eventually(lambda: not process.is_alive() or _is_up(f"http://127.0.0.1:{port}"), 180)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()  # Its own processes end with it.
            process.join()


def _is_up(url):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{url}/model_info", timeout=60).ok


def assert_as_cold(answer, cold):
    assert answer.tokens == cold.tokens
    np.testing.assert_allclose(answer.logprobs, cold.logprobs, atol=2e-4, rtol=0)
