"""Hits of the requests in vLLM's queue are brought into RAM before their turn."""

from unittest import mock

import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.request import RequestStatus

from kvkeep.store.planning import prefetch
from kvkeep.tiers.remote.tier import PoolTier
from tests.support.faults import Stall
from tests.vllm_front.engines import prompt
from tests.vllm_front.rig import GROUPS, RUNNERS, Rig
from tests.vllm_front.test_pool import decode, promise_of

PROMPTS = [prompt(200, seed) for seed in range(3)]


def fill_pool(config, valkey, groups="full", **options):
    with Rig(config, groups, pool=valkey.url, **options) as rig:
        for tokens in PROMPTS:
            rig.ask(tokens)


def full_batch(rig):
    """Within this, vLLM has no slot for a request, however many steps the test takes."""
    return mock.patch.object(rig.scheduler, "max_num_active_reqs", 0)


def manager(rig):
    return rig.scheduler.connector._scheduler._manager


def wait_for_prefetches(rig, count):
    rig.run_until(lambda: "prefetch" in (jobs := manager(rig).stats().job_seconds) and jobs["prefetch"].count >= count)


def serve(rig, requests):
    """The tokens of each prompt that were computed."""
    rig.run_until(lambda: all(request.is_finished() for request in requests))
    rig.settle()
    assert manager(rig).stats().leases == 0
    return [rig.prefilled[request.request_id] for request in requests]


@pytest.fixture
def reads(monkeypatch):
    """The names of the records that are read from the pool."""
    names, read = [], PoolTier.read
    monkeypatch.setattr(
        PoolTier, "read", lambda self, ref, *rest, **more: names.append(ref.name) or read(self, ref, *rest, **more)
    )
    return names


@pytest.mark.parametrize(
    ("groups", "runner", "ranks"), [*zip(GROUPS, RUNNERS * 2, [{}, {"tp": 2}, {"pp": 2}], strict=False)]
)
def test_hits_reach_ram_while_the_batch_is_full_and_hold_no_blocks(config, valkey, reads, groups, runner, ranks):
    fill_pool(config, valkey, groups, **ranks)
    with Rig(config, groups, runner, pool=valkey.url, **ranks) as rig:
        with full_batch(rig):
            requests = [rig.add(tokens, 3) for tokens in PROMPTS]
            wait_for_prefetches(rig, 3)
            assert rig.pool.get_num_free_blocks() == rig.pool.num_gpu_blocks - 1
            reads.clear()
        assert (serve(rig, requests), reads) == ([8] * 3, [])
        assert (rig.counts["lookups"], rig.counts["hit_tokens/pool"], rig.counts["hit_tokens/ram"]) == (3, 576, 0)
        assert rig.counts["loaded_bytes/pool"] == rig.counts["prefetched_bytes/pool"] > 0


@pytest.mark.parametrize("replicas", [1, 2])
def test_they_reach_shared_ram_too_where_ranks_with_the_same_bytes_read_them_once(
    config, valkey, ram_folder, reads, replicas
):
    fill_pool(config, valkey, tp=2, replicas=replicas)
    with Rig(config, pool=valkey.url, ram_folder=ram_folder, ram="8MiB", tp=2, replicas=replicas) as rig:
        with full_batch(rig):
            requests = [rig.add(tokens, 3) for tokens in PROMPTS]
            wait_for_prefetches(rig, 3)
            assert len(reads) == 18 // replicas
        assert (serve(rig, requests), len(reads)) == ([8] * 3, 18 // replicas)
        assert (rig.counts["hit_tokens/pool"], rig.counts["hit_tokens/ram"]) == (576, 0)


def test_a_request_that_waits_for_blocks_is_prefetched_too(config, valkey, reads):
    fill_pool(config, valkey)
    with Rig(config, pool=valkey.url, blocks=20) as rig:
        taken = rig.pool.get_new_blocks(12)
        request = rig.add(PROMPTS[0])
        wait_for_prefetches(rig, 1)
        rig.pool.free_blocks(taken)
        assert (serve(rig, [request]), len(reads)) == ([8], 3)


def test_nothing_is_prefetched_at_an_idle_engine_or_for_what_is_in_memory_or_nowhere(config, valkey):
    fill_pool(config, valkey)
    with Rig(config, pool=valkey.url) as rig:
        assert [rig.ask(tokens) for tokens in PROMPTS[:2]] == [8, 8]
        manager(rig).clear_ram()
        rig.ask(PROMPTS[2])
        with full_batch(rig):
            requests = [rig.add(tokens) for tokens in (*PROMPTS, prompt(200, 7))]
            rig.step()
            rig.run_until(lambda: not rig.scheduler.connector.has_pending_push_work())
        assert serve(rig, requests) == [8, 8, 8, 200]
        assert "prefetch" not in manager(rig).stats().job_seconds


def test_a_turn_in_mid_prefetch_reads_nothing_twice_and_holds_up_nobody(config, valkey, monkeypatch, reads):
    fill_pool(config, valkey)
    with Rig(config, pool=valkey.url) as rig:
        with Stall(monkeypatch, PoolTier, "read") as stall:
            with full_batch(rig):
                request = rig.add(PROMPTS[0])
                rig.run_until(stall.reached.is_set)
            twin, other = rig.add(PROMPTS[0]), rig.add(prompt(30, 7), 3)
            rig.run_until(other.is_finished)
            assert request.status == twin.status == RequestStatus.WAITING
        assert (serve(rig, [request, twin]), len(reads)) == ([8, 8], 3)


def test_a_turn_waits_for_a_frozen_prefetch_only_as_long_as_for_a_load(config, valkey, monkeypatch):
    fill_pool(config, valkey)
    monkeypatch.setattr(prefetch, "_PATIENCE", 1000)
    with Rig(config, pool=valkey.url) as rig, Stall(monkeypatch, PoolTier, "read") as stall:
        with full_batch(rig):
            request = rig.add(PROMPTS[0])
            rig.run_until(stall.reached.is_set)
        manager(rig).timeout = rig.scheduler.connector._scheduler._timeout = 0.1
        assert serve(rig, [request]) == [200]
        assert rig.counts["faults/timeout"] >= 1


@pytest.mark.parametrize("event", ["abort", "reset", "close"])
def test_an_abort_a_reset_or_the_end_in_mid_prefetch_leaves_nothing(config, valkey, monkeypatch, event):
    fill_pool(config, valkey, tp=2)
    with Rig(config, pool=valkey.url, tp=2) as rig, Stall(monkeypatch, PoolTier, "read") as stall:
        with full_batch(rig):
            request = rig.add(PROMPTS[0])
            rig.run_until(stall.reached.is_set)
            if event == "close":
                return rig.let_jobs_end()
            if event == "abort":
                rig.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
            else:
                assert rig.scheduler.reset_prefix_cache(reset_connector=True)
            wait_for_prefetches(rig, 1)
            assert manager(rig).stats().ram_bytes == 0
        assert serve(rig, [request]) == [200 * (event == "reset")]
        assert rig.counts["faults/cancelled"] == 2


def test_a_consumer_with_a_full_batch_prefetches_a_promise_when_it_comes_true(config, valkey, monkeypatch):
    producer, consumer = (Rig(config, role=role, pool=valkey.url) for role in ("kv_producer", "kv_consumer"))
    with producer, consumer:
        with full_batch(consumer):
            with Stall(monkeypatch, PoolTier, "write"):
                request = decode(consumer, PROMPTS[0], promise_of(producer, PROMPTS[0]))
                consumer.step()
                consumer.run_until(lambda: not manager(consumer).open_lookups)
            wait_for_prefetches(consumer, 1)
        assert serve(consumer, [request]) == [8]


def test_routers_hear_of_prefetched_blocks_and_vllm_of_their_tier(config, valkey):
    def publish(config):
        config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")

    def hashes(kind):
        return [h for e in rig.events if isinstance(e, kind) and e.medium == MEDIUM_CPU for h in e.block_hashes]

    fill_pool(config, valkey)
    with Rig(config, pool=valkey.url, change=publish) as rig:
        with full_batch(rig):
            request = rig.add(PROMPTS[0])
            wait_for_prefetches(rig, 1)
            assert len(set(hashes(BlockStored))) == 12
        rig.run_until(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        assert rig.scheduler.connector._scheduler.sources(request, 192) == (0, 0, 192)
        serve(rig, [request])
        manager(rig).clear_ram()
        rig.step()
        assert sorted(hashes(BlockRemoved)) == sorted(hashes(BlockStored))
