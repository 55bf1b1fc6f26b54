"""Instances that share a pool, and hand prefills over through it."""

import json
import subprocess
import sys
import time

import pytest

from kvkeep import SettingsError
from kvkeep.tiers.remote.tier import PoolTier
from tests.support.faults import ROOT, Stall, eventually
from tests.support.servers import Valkey, free_port, is_listening
from tests.vllm_front.engines import ask, engine, prompt
from tests.vllm_front.rig import BLOCK, GROUPS, Rig
from tests.vllm_front.test_serve import VLLM_CONFIG, metric, server


def promise_of(rig, tokens, params=None):
    """The `kv_transfer_params` of the reply, as soon as there is one."""
    connector, replies = rig.scheduler.connector, []
    finish = connector.request_finished_all_groups
    connector.request_finished_all_groups = lambda *args: replies.append(finish(*args)) or replies[-1]
    rig.add(tokens).kv_transfer_params = params
    rig.run_until(lambda: replies)
    del connector.request_finished_all_groups
    return json.loads(json.dumps(replies[0][1]))


def decode(rig, tokens, params):
    request = rig.add(tokens, 3)
    request.kv_transfer_params = params
    return request


def finish(rig, request):
    rig.run_until(request.is_finished)
    rig.settle()
    return rig.prefilled[request.request_id]


@pytest.mark.parametrize("groups", GROUPS)
def test_a_second_instance_hits_promotes_and_uploads_nothing(config, valkey, disk, groups):
    with Rig(config, groups, pool=valkey.url) as first, Rig(config, groups, pool=valkey.url, disk=disk) as second:
        first.ask(prompt(200))
        assert second.ask(prompt(200)) == 8
        second.forget()
        assert second.ask(prompt(200)) == 8
        assert (second.counts["hit_tokens/pool"], second.counts["hit_tokens/ram"]) == (192, 192)
        assert second.counts["saved_bytes/disk"] > 0 == second.counts["saved_bytes/pool"]


def test_ranks_with_the_same_bytes_upload_each_chunk_once(config, valkey, monkeypatch):
    monkeypatch.setattr(PoolTier, "refresh", lambda self, chunks, use=None: [0.0] * len(chunks))  # None sees another's.
    with Rig(config, tp=2, replicas=2, pool=valkey.url, chunk_tokens=BLOCK, ram=0) as rig:
        rig.ask(prompt(120))
        assert rig.counts["saved_bytes/pool"] == 7 * rig.devices[0].layout.groups[0].page_bytes
        rig.forget()
        assert rig.ask(prompt(120)) == 8


@pytest.mark.parametrize("length", [200, 192])
@pytest.mark.parametrize("groups", GROUPS)
def test_the_producer_replies_at_once_and_the_consumer_waits_for_its_saves(config, valkey, monkeypatch, groups, length):
    producer, consumer = (Rig(config, groups, role=role, pool=valkey.url) for role in ("kv_producer", "kv_consumer"))
    with producer, consumer:
        with Stall(monkeypatch, PoolTier, "write"):
            params = promise_of(producer, prompt(length))
            assert 0 < params["kvkeep_tokens"] < length
            waiting, other = decode(consumer, prompt(length), params), consumer.add(prompt(10, 1))
            consumer.run_until(other.is_finished)
            for _ in range(50):
                consumer.step()
            assert not consumer.prefilled[waiting.request_id]
        assert finish(consumer, waiting) == length - params["kvkeep_tokens"] <= BLOCK
        assert consumer.counts["lookups"] == 2


@pytest.mark.usefixtures("short_pauses")
def test_a_promise_that_is_not_kept_costs_the_timeout_and_then_what_there_is_is_used(config, valkey):
    with Rig(config, pool=valkey.url) as producer, Rig(config, pool=valkey.url, timeout=4) as consumer:
        assert promise_of(producer, prompt(100)) is None
        producer.settle()
        start = time.monotonic()
        assert finish(consumer, decode(consumer, prompt(100) + prompt(100, 1), {"kvkeep_tokens": 192})) == 200 - 96
        assert 4 <= time.monotonic() - start < 20
        assert consumer.counts["missed_tokens/not_handed_over"] == 192 - 96


def test_nothing_is_awaited_that_cannot_come(config, valkey, log):
    """With this timeout, any wait would outlast the rig's patience."""
    with Rig(config, pool=valkey.url) as producer, Rig(config, pool=valkey.url, timeout=600) as consumer:
        unsaved = promise_of(producer, prompt(100), {"do_remote_decode": True, "kvkeep": {"save": False}})
        assert (unsaved["kvkeep_tokens"], unsaved["kvkeep"]) == (0, {"save": False})
        params = promise_of(producer, prompt(100, 1), {"do_remote_decode": True})
        for seed, given in enumerate([params, params, unsaved, {"kvkeep_tokens": "96"}, {"kvkeep_tokens": -1}], 2):
            assert finish(consumer, decode(consumer, prompt(100, seed), given)) == 100
        assert len({record for record in log.records if "its producer's keys are not" in record.getMessage()}) == 1
        valkey.kill()
        assert finish(consumer, decode(consumer, prompt(100, 1), params)) == 100


def test_a_producer_whose_pool_takes_nothing_promises_nothing_until_it_does_again(config, valkey):
    with Rig(config, role="kv_producer", pool=valkey.url, tp=2) as rig:
        seeds = iter(range(10_000))

        def promised():
            tokens = promise_of(rig, prompt(100, next(seeds)))["kvkeep_tokens"]
            rig.settle()
            return tokens

        valkey.ask("CONFIG", "SET", "maxmemory-policy", "noeviction", "maxmemory", 1)
        assert [promised() for _ in range(3)][1:] == [0, 0]
        assert sum(count for name, count in rig.counts.items() if name.startswith("dropped_saves")) == 3
        valkey.ask("CONFIG", "SET", "maxmemory", "1gb")
        eventually(promised)


def test_a_client_can_ask_why_its_request_missed(config, valkey):
    with Rig(config, pool=valkey.url, ram=0) as rig:
        for harm, reason in [("PING", "new"), ("PING", None), ("FLUSHALL", "evicted")]:
            valkey.ask(harm)
            assert promise_of(rig, prompt(100), {"kvkeep_explain": True}) == {"kvkeep_miss": reason}
            rig.settle()
            rig.forget()
        rig.ask(prompt(100), prompt_logprobs=1)
        assert rig.counts["missed_tokens/uncacheable"] == 100


def test_a_role_needs_somewhere_to_hand_over(config):
    def by_hand(config):
        vars(config.kv_transfer_config).update(kv_role="kv_producer", kv_connector_extra_config={})

    with pytest.raises(SettingsError, match="pool: a kv_producer needs one"):
        Rig(config, change=by_hand)


@pytest.mark.slow
@pytest.mark.vllm(until=33)
def test_two_servers_prefill_and_decode_through_the_examples_proxy_and_outlive_their_pool(model, tmp_path):
    tokens = prompt(300)
    with engine(model) as llm:
        cold, other = ask(llm, tokens), ask(llm, prompt(300, 1))

    def start(role):
        url = valkey.url.replace("//", "//:s3cret@")
        transfer = subprocess.check_output([*VLLM_CONFIG, "--role", role, "--pool", url], text=True)
        options = "--skip-tokenizer-init", "--block-size", "32"
        return server(model, transfer, tmp_path / role, *options, worker_process=False)

    def complete(tokens):
        body = {"prompt": tokens, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        response = consumer[0].post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=300)
        assert response.ok, response.text
        (choice,) = response.json()["choices"]
        return choice["token_ids"], pytest.approx(choice["logprobs"]["token_logprobs"], abs=1e-3)

    with Valkey(requirepass="s3cret") as valkey, start("kv_producer") as producer, start("kv_consumer") as consumer:
        port, example = free_port(), ROOT / "examples" / "prefill_decode_proxy.py"
        with subprocess.Popen([sys.executable, example, producer[1], consumer[1], "--port", str(port)]) as proxy:
            try:
                eventually(lambda: is_listening(port))
                assert complete(tokens) == (cold.tokens, cold.logprobs)
                eventually(lambda: metric(*consumer, "kvkeep_hit_tokens_total", tier="pool") == 288)
                assert metric(*consumer, "request_prefill_kv_computed_tokens_sum") == 300 - 288
                valkey.kill()
                assert complete(prompt(300, 1)) == (other.tokens, other.logprobs)
            finally:
                proxy.kill()
    assert "s3cret" not in (tmp_path / "kv_producer").read_text() + (tmp_path / "kv_consumer").read_text()
