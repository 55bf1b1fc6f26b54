"""Instances that share S3 or a folder, where records are found by name."""

import pytest

from kvkeep.tiers.objects.tier import ObjectTier
from kvkeep.tiers.sealed.key import write_key
from tests.support.faults import Stall
from tests.support.seaweed import Seaweed, s3_url, use_dummy_account
from tests.vllm_front.engines import prompt
from tests.vllm_front.rig import BLOCK, GROUPS, Rig
from tests.vllm_front.sharded import Heads, ShardedRig
from tests.vllm_front.test_pool import decode, finish, promise_of


@pytest.fixture
def pool(tmp_path):
    return (tmp_path / "pool").as_uri()


@pytest.mark.parametrize("groups", GROUPS)
def test_each_turn_of_a_chat_on_another_instance_hits_as_it_would_in_valkey(config, pool, valkey, groups):
    def chat(url):
        computed, tokens = [], prompt(90)
        with Rig(config, groups, pool=url, ram=0) as first, Rig(config, groups, pool=url, ram=0) as second:
            for turn, rig in enumerate([first, second] * 2):
                request = rig.add(tokens, 40)
                rig.run_until(lambda rig=rig, request=request: rig.let_jobs_end() or request.is_finished())
                computed.append(finish(rig, request))
                rig.forget()
                tokens = [*request.all_token_ids, *prompt(21, turn + 1)]
        return computed

    computed = chat(pool)
    assert computed == chat(valkey.url)
    assert max(computed[1:]) < 90


@pytest.mark.parametrize("length", [200, 192])
@pytest.mark.parametrize("groups", GROUPS)
def test_a_consumer_waits_for_the_producers_saves(config, pool, monkeypatch, groups, length):
    producer, consumer = (Rig(config, groups, role=role, pool=pool) for role in ("kv_producer", "kv_consumer"))
    with producer, consumer:
        with Stall(monkeypatch, ObjectTier, "write"):
            params = promise_of(producer, prompt(length))
            waiting = decode(consumer, prompt(length), params)
            for _ in range(50):
                consumer.step()
        assert finish(consumer, waiting) == length - params["kvkeep_tokens"] <= BLOCK


@pytest.mark.parametrize("kind", ["folder", pytest.param("s3", marks=[pytest.mark.slow, pytest.mark.vllm(until=33)])])
def test_other_sizes_share_sealed_shares_of_heads(config, pool, tmp_path, monkeypatch, request, kind):
    if kind == "s3":
        use_dummy_account(monkeypatch)
        request.addfinalizer((server := Seaweed().__enter__()).__exit__)
        pool = s3_url(server.port, "vllm")
    write_key(tmp_path / "key")
    layers, settings = (
        [Heads(2), Heads(2, window=40)],
        {"pool": pool, "kv_shards": 4, "key_file": str(tmp_path / "key")},
    )
    with ShardedRig(config, layers, tp=4, **settings) as wide, ShardedRig(config, layers, tp=1, **settings) as narrow:
        for seed, (first, second) in enumerate([(wide, narrow), (narrow, wide)]):
            assert (first.ask(prompt(170, seed)), second.ask(prompt(170, seed))) == (170, 10)
            assert second.counts["hit_tokens/pool"] == 160
