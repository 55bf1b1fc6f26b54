"""`vllm serve` with a real model and the printed configuration, across a restart."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from kvkeep.integrations.vllm.config import transfer_config
from tests.support.commands import openai_line
from tests.support.faults import eventually
from tests.support.models import REAL_MODEL
from tests.support.servers import free_port, is_listening
from tests.vllm_front.engines import ask, engine, prompt
from tests.vllm_front.environment import ENGINE

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
VLLM_CONFIG = sys.executable, "-m", "kvkeep", "vllm-config"


@contextlib.contextmanager
def server(model, transfer, log, *options, hash_seed="0", worker_process=True):
    """Without `worker_process` the worker runs in the scheduler's process, as it does on one GPU."""
    port = free_port()
    command = [BIN / "vllm", "serve", model, *options, "--host", "127.0.0.1", "--port", str(port), "--enforce-eager"]
    command += ["--dtype", "float32", "--max-model-len", "1024", "--kv-cache-memory-bytes", str(128 << 20)]
    command += [
        "--gpu-memory-utilization",
        "0.1",
        "--worker-cls",
        ENGINE["worker_cls"],
        "--kv-transfer-config",
        transfer,
    ]
    variables = {"PYTHONHASHSEED": hash_seed, "VLLM_LOG_STATS_INTERVAL": "1", "VLLM_LOGGING_LEVEL": "INFO"}
    environment = {**os.environ, **variables, "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(worker_process))}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        eventually(lambda: is_listening(port) or process.poll() is not None, 400)
        assert process.poll() is None, log.read_text()[-4000:]
        with requests.Session() as session:
            session.trust_env = False
            yield session, f"http://127.0.0.1:{port}"
        process.terminate()
        process.wait(60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def complete(session, url, tokens):
    body = {"prompt": tokens, "max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    response = session.post(f"{url}/v1/completions", json=body, timeout=300)
    response.raise_for_status()
    return response.json()["choices"][0]["logprobs"]["token_logprobs"]


def metric(session, url, name, **labels):
    families = text_string_to_metric_families(session.get(f"{url}/metrics", timeout=60).text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@pytest.mark.vllm(until=33)
def test_hits_survive_a_restart_with_another_hash_seed_and_show_in_the_log_and_the_metrics(disk, tmp_path):
    first, second = prompt(400), prompt(400)[:390] + prompt(8, 1)
    with engine(REAL_MODEL, block_size=128, kv_cache_memory_bytes=128 << 20) as llm:
        cold = ask(llm, second)
    transfer = subprocess.check_output([*VLLM_CONFIG, "--ram", "1GiB", "--disk", disk], text=True)
    assert json.loads(transfer)["kv_load_failure_policy"] == "recompute"
    log = tmp_path / "log"

    with server(REAL_MODEL, transfer, log, hash_seed="1", worker_process=False) as client:
        warm = sys.executable, "-m", "kvkeep", "warm", REAL_MODEL, "-", "--server", client[1], "--json"
        warmed = subprocess.check_output(warm, input=json.dumps(openai_line("first", prompt=first)), text=True)
        assert json.loads(warmed)["prompt_tokens"] == 400
        eventually(lambda: metric(*client, "kvkeep_saved_bytes_total", tier="disk") == 384 * 46080)

    with server(REAL_MODEL, transfer, log, hash_seed="2") as client:
        assert complete(*client, second) == pytest.approx(cold.logprobs, abs=1e-3)
        eventually(lambda: metric(*client, "kvkeep_hit_tokens_total", tier="disk") == 384)
        assert metric(*client, "request_prefill_kv_computed_tokens_sum") == 398 - 384
        assert metric(*client, "kvkeep_job_seconds_count", job="load") == 1
        assert metric(*client, "kvkeep_faults_total") == 0
        eventually(lambda: "kvkeep_hit_tokens_disk=384" in log.read_text())
    assert "Identified the weights" in log.read_text()


def test_data_parallel_replicas_divide_the_ram_and_share_the_disk(model, disk, tmp_path):
    transfer = json.dumps(transfer_config(ram="64MiB", disk=disk))
    options = ["--data-parallel-size", "2", "--api-server-count", "1", "--data-parallel-address", "127.0.0.1"]
    with server(model, transfer, tmp_path / "log", *options, "--skip-tokenizer-init") as (session, url):
        for rank, counter in enumerate(("kvkeep_saved_bytes_total", "kvkeep_hit_tokens_total")):
            body = {"prompt": prompt(200), "max_tokens": 1, "temperature": 0}
            headers = {"X-data-parallel-rank": str(rank)}
            session.post(f"{url}/v1/completions", json=body, headers=headers, timeout=300).raise_for_status()
            eventually(partial(metric, session, url, counter, tier="disk", engine=str(rank)))
    assert (tmp_path / "log").read_text().count("Each rank keeps up to 32 MiB in RAM") == 2
