"""Hits, their boundaries, and what is saved."""

import random

import pytest
from vllm.config import SpeculativeConfig
from vllm.v1.request import RequestStatus

from kvkeep import operations
from kvkeep.devices.simulated import SimulatedFence
from tests.support.faults import records
from tests.vllm_front.engines import prompt
from tests.vllm_front.rig import GROUPS, RUNNERS, Rig


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("groups", GROUPS)
def test_a_prompt_and_its_reply_hit_from_ram_and_after_a_restart(config, disk, groups, runner):
    with Rig(config, groups, runner, disk=disk) as rig:
        first = rig.add(prompt(300), new=55)
        rig.settle()
        turn = [*first.all_token_ids, *prompt(9, 1)]
        for tokens, computed in ((prompt(300), 12), (turn, 12)):
            rig.forget()
            assert rig.ask(tokens) == computed
        assert (rig.counts["hit_tokens/ram"], rig.counts["hit_tokens/disk"]) == (288 + 352, 0)
    with Rig(config, groups, runner, disk=disk) as rig:
        for _ in range(2):
            rig.forget()
            assert rig.ask(turn) == 12
        assert (rig.counts["hit_tokens/disk"], rig.counts["hit_tokens/ram"]) == (352, 352)  # It was promoted.


@pytest.mark.parametrize("groups", GROUPS)
def test_lengths_around_a_block_a_window_and_a_chunk(config, disk, groups):
    with Rig(config, groups, disk=disk, ram=0) as rig:
        for length in (1, 15, 16, 17, 39, 40, 41, 63, 64, 65, 128):
            assert rig.ask(prompt(length, length), new=2) == length
            rig.forget()
            assert rig.ask(prompt(length, length), new=2) == (length - 1) % 16 + 1


@pytest.mark.parametrize("tiers", [{}, {"ram": 0}], ids=["ram", "disk"])
def test_a_load_starts_where_vllms_own_hit_ends_inside_a_chunk(config, disk, tiers):
    with Rig(config, disk=disk, **tiers) as rig:
        rig.ask(prompt(200))
        rig.forget()
        assert rig.ask([*prompt(200)[:80], 1]) == 1
        rig.counts.clear()
        assert rig.ask([*prompt(200)[:170], 1]) == 11
        assert rig.counts["loaded_bytes/ram"] + rig.counts["loaded_bytes/disk"] == 5 * 128


def test_a_branch_after_the_window_has_moved_on(config):
    with Rig(config, "sliding") as rig:
        rig.ask(prompt(400))
        rig.forget()
        assert rig.ask(prompt(400)[:150] + prompt(20, 1)) == 26


@pytest.mark.parametrize("groups", ["full", "sliding"])
def test_rejected_drafts_are_never_saved(config, groups):
    def draft(config):
        config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=3, prompt_lookup_max=2)

    with Rig(config, groups, change=draft) as rig:
        for length in (30, 31):  # The drafts meet the blocks' ends in every alignment.
            first = rig.add(prompt(length, length), new=70)
            rig.settle()
            rig.forget()
            assert rig.ask([*first.all_token_ids, 5]) <= 17


def test_twin_saves_that_do_not_wait_for_the_step_are_caught(config, monkeypatch):
    with Rig(config) as rig:
        with monkeypatch.context() as patch:
            patch.setattr(SimulatedFence, "wait", lambda *_: True)
            rig.add(prompt(100))
            rig.run_until(lambda: not rig.scheduler.has_requests())
        rig.forget()
        with pytest.raises(AssertionError, match="wrong bytes"):
            rig.ask(prompt(100))


def test_a_request_that_needs_every_logit_loads_nothing_and_still_saves(config):
    with Rig(config) as rig:
        assert [rig.ask(prompt(100), prompt_logprobs=1) for _ in range(2)] == [100, 100]
        rig.forget()
        assert rig.ask(prompt(100)) == 4


def test_a_prefix_outlasts_the_reply_that_was_saved_after_it(config):
    with Rig(config, ram="32KiB") as rig:  # Eight chunks.
        rig.ask(prompt(130), new=130)
        rig.ask(prompt(6 * 64, 1))
        rig.forget()
        assert rig.ask(prompt(130)) == 2


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("groups", GROUPS)
def test_many_conversations_under_pressure_see_only_their_own_bytes(config, disk, groups, runner):
    chance = random.Random(0)
    with Rig(config, groups, runner, blocks=48, tp=2, disk=disk, ram="128KiB") as rig:
        histories, preemptions = [prompt(20) + prompt(30, secret) for secret in range(1, 13)], 0
        for _ in range(3):
            requests = [rig.add(history, new=chance.randrange(50, 80)) for history in histories]
            for _ in range(chance.randrange(4, 20)):
                rig.step()
                rig.let_jobs_end()  # At first, so that many requests get to run at once.
            rig.scheduler.finish_requests(chance.choice(requests).request_id, RequestStatus.FINISHED_ABORTED)
            rig.settle()
            histories = [[*request.all_token_ids, *prompt(5)] for request in requests]
            preemptions += sum(request.num_preemptions for request in requests)
        assert preemptions
        assert rig.counts["hit_tokens/disk"] > 0
        assert not rig.counts["faults/error"]
    assert records(disk)


def test_a_long_queue_is_looked_up_in_batches(config, disk):
    with Rig(config, disk=disk) as rig:
        requests = [rig.add(prompt(20, seed)) for seed in range(100)]
        rig.step()
        assert rig.scheduler.connector._scheduler._manager.open_lookups + rig.counts["lookups"] == 64
        rig.settle()
        assert (rig.counts["lookups"], all(request.is_finished() for request in requests)) == (100, True)


def test_a_hit_from_ram_is_not_offered_back_before_its_first_token_but_lower_tiers_still_get_it(config, disk):
    tokens = prompt(200)
    with Rig(config, disk=disk) as rig:
        rig.ask(tokens)
        rig.forget()
        for path in records(disk):
            path.unlink()
        operations.verify(disk=disk, repair=True)
        request, stats = rig.add(tokens, new=4), rig.scheduler.connector._scheduler._manager.stats
        rig.run_until(lambda: request.num_output_tokens)
        assert (stats().job_seconds["save"].count, stats().jobs) == (2, 0)
        rig.settle()
    with Rig(config, disk=disk) as rig:
        assert rig.ask(tokens) == 8


def test_an_idle_step_does_not_wait_while_the_scheduler_has_results_to_read(config, monkeypatch):
    monkeypatch.setattr("kvkeep.integrations.vllm.worker._IDLE_SECONDS", 3600)
    with Rig(config, runner="async") as rig:
        for computed in (200, 8):
            assert rig.ask(prompt(200)) == computed
            rig.forget()
