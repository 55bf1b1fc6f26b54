"""Leases, aborts, resets, ranks and damage. `Rig.settle` also checks that every block was freed exactly once."""

import pytest
from vllm.v1.request import RequestStatus

from kvkeep.integrations.vllm.blocks import BlockLeases
from kvkeep.tiers.disk import tier
from tests.support.faults import Stall, flip, records
from tests.vllm_front.engines import prompt
from tests.vllm_front.rig import GROUPS, Rig

A, B = prompt(100), prompt(100, 1)


def abort(rig, request):
    rig.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)


def gauges(rig):
    stats = rig.scheduler.connector._scheduler._manager.stats()
    return stats.jobs, stats.leases


def test_repeated_questions_make_one_lookup_and_an_abort_before_scheduling_leaves_nothing(config):
    with Rig(config) as rig:
        rig.ask(A)
        rig.forget()
        request = rig.add(A)
        answers = {rig.scheduler.connector.get_num_new_matched_tokens(request, 0) for _ in range(47)}
        assert (answers, gauges(rig)) == ({(96, True)}, (0, 0))
        abort(rig, request)
        rig.settle()
        assert rig.counts["lookups"] == 2
        assert not rig.scheduler.connector._scheduler._requests


def test_an_abort_in_mid_load_frees_the_blocks_when_the_copy_has_ended(config, monkeypatch):
    with Rig(config) as rig:
        rig.ask(A)
        rig.forget()
        with Stall(monkeypatch, rig.devices[0], "to_device") as stall:
            request = rig.add(A)
            rig.run_until(stall.reached.is_set)
            abort(rig, request)
            other = rig.add(B, new=20)
            rig.run_until(other.is_finished)
            assert request.request_id in rig.scheduler.requests
        rig.settle()
        assert gauges(rig) == (0, 0)


def blocks_change_hands_in_mid_save(config, monkeypatch, runner, leave):
    with Rig(config, runner=runner, blocks=32) as rig:
        with Stall(monkeypatch, rig.devices[0], "to_host") as stall:
            request = rig.add(A, new=5)
            rig.run_until(stall.reached.is_set)
            leave(rig, request)
            for seed in range(1, 7):  # Together they cycle through every free block.
                rig.run_until(rig.add(prompt(100, seed)).is_finished)
            rig.devices[0].fence().wait(0)
        rig.settle()
        rig.forget()
        assert rig.ask(A) == 4


def preempt(rig, _):
    assert rig.scheduler.reset_prefix_cache(reset_running_requests=True)


@pytest.mark.parametrize("runner", ["v1", "async"])
@pytest.mark.parametrize("leave", [abort, lambda *_: None], ids=["abort", "finish"])
def test_blocks_that_a_save_reads_go_to_no_other_request(config, monkeypatch, runner, leave):
    blocks_change_hands_in_mid_save(config, monkeypatch, runner, leave)


def test_twin_without_pins_the_save_keeps_another_requests_bytes(config, monkeypatch):
    monkeypatch.setattr(BlockLeases, "take", lambda *_: None)
    with pytest.raises(AssertionError, match="wrong bytes"):
        blocks_change_hands_in_mid_save(config, monkeypatch, "v1", abort)


def test_preempt_and_readmit_in_mid_save(config, monkeypatch):
    with Rig(config, blocks=32, timeout=1) as rig:
        with Stall(monkeypatch, rig.devices[0], "to_host") as stall:
            request = rig.add(A, new=250)
            rig.run_until(stall.reached.is_set)
            preempt(rig, request)
            rig.run_until(lambda: request.num_computed_tokens > 100)
        rig.settle()
        rig.forget()
        assert (request.num_preemptions, rig.ask(A)) == (1, 4)


def test_pins_are_capped_so_a_stuck_copy_stops_no_request(config, monkeypatch):
    with Rig(config, blocks=32) as rig:
        with Stall(monkeypatch, rig.devices[0], "to_host"):
            for seed in range(10):
                rig.run_until(rig.add(prompt(100, seed)).is_finished)
            assert rig.pool.get_num_free_blocks() == 31 - 12
        rig.settle()
        assert rig.counts["dropped_saves/backpressure"] == 8


@pytest.mark.parametrize("runner", ["v1", "async"])
@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("harm", [lambda path: flip(path, -1), lambda path: path.unlink()], ids=["flipped", "deleted"])
def test_damage_on_one_rank_is_one_recompute_and_heals(config, disk, groups, runner, harm):
    with Rig(config, groups, runner, tp=2, disk=disk, ram=0) as rig:
        rig.ask(A)
        for path in records(disk):
            if b"shard 1" in path.read_bytes():
                harm(path)
        for computed in (100, 4):
            rig.forget()
            assert rig.ask(A) == computed
        assert rig.counts["misses/damaged"] + rig.counts["misses/missing"] == 1


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize(("owner", "name"), [(tier, "read_into"), (tier.DiskTier, "locate")], ids=["read", "lookup"])
def test_a_stuck_disk_is_a_recompute(config, disk, monkeypatch, groups, owner, name):
    with Rig(config, groups, disk=disk, ram=0, timeout=0.4) as rig:
        rig.ask(A)
        rig.forget()
        with Stall(monkeypatch, owner, name):
            assert rig.ask(A) == 100
        assert rig.counts["faults/timeout"] == 1


def test_a_write_that_never_returns_lets_the_engine_go_idle(config, disk, monkeypatch):
    with Rig(config, disk=disk, timeout=0.2) as rig, Stall(monkeypatch, tier, "write_all"):
        rig.ask(A)
        rig.forget()
        assert rig.ask(A) == 4


def test_nothing_counts_until_the_slow_rank_has_it(config, monkeypatch):
    with Rig(config, tp=2, timeout=1) as rig:
        with Stall(monkeypatch, rig.devices[1], "to_host"):
            rig.run_until(rig.add(A).is_finished)
            rig.forget()
            second = rig.add(A)
            rig.run_until(second.is_finished)
            assert rig.prefilled[second.request_id] == 100
        rig.settle()
        rig.forget()
        assert rig.ask(A) == 4


@pytest.mark.parametrize(("replicas", "files"), [(1, 4), (2, 2)])
def test_bytes_that_ranks_share_go_to_disk_once(config, disk, replicas, files):
    for computed in (100, 4):
        with Rig(config, tp=2, replicas=replicas, disk=disk) as rig:
            assert rig.ask(A) == computed
    assert len(records(disk)) == files


@pytest.mark.parametrize("groups", GROUPS)
def test_pipeline_stages_keep_their_own_layers(config, disk, groups):
    for first in (100, 4):
        with Rig(config, groups, pp=2, disk=disk) as rig:
            assert rig.ask(A) == first
            rig.forget()
            assert rig.ask(A) == 4


def test_a_reset_deletes_nothing_shared_and_later_hits_are_private(config, disk, log):
    with Rig(config, disk=disk) as rig:
        rig.ask(A)
        shared = {path: path.read_bytes() for path in records(disk)}
        rig.weights = 1
        assert rig.scheduler.reset_prefix_cache(reset_connector=True)
        assert [rig.ask(A), rig.ask(B)] == [100, 100]
        rig.forget()
        assert rig.ask(A) == 4
    assert "private namespace" in log.text
    assert {path: path.read_bytes() for path in shared} == shared
    with Rig(config, disk=disk) as rig:
        assert [rig.ask(A), rig.ask(B)] == [4, 100]


def test_a_save_that_completes_after_a_reset_is_not_seen(config, disk, monkeypatch):
    with Rig(config, disk=disk) as rig:
        with Stall(monkeypatch, rig.devices[0], "to_host"):
            rig.run_until(rig.add(A).is_finished)
            assert rig.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
            rig.weights = 1
        rig.settle()
        assert rig.ask(A) == 100


@pytest.mark.parametrize("preempting", [False, True])
def test_a_request_that_runs_through_a_reset_saves_no_mixed_kv(config, disk, preempting):
    with Rig(config, disk=disk) as rig:
        request = rig.add(A, new=60)
        rig.run_until(lambda: request.num_tokens > 105)
        rig.scheduler.reset_prefix_cache(reset_running_requests=preempting, reset_connector=True)
        rig.weights = int(preempting)
        rig.settle()
        rig.forget()
        assert rig.ask(request.all_token_ids) == (16 if preempting else 160)
    with Rig(config, disk=disk) as rig:
        assert rig.ask(request.all_token_ids) == 160 - 96
