"""No set of loads, failed or sound, leaves too few of vLLM's blocks for one request to go on."""

import random
from unittest import mock

import pytest
from vllm.config import SpeculativeConfig

from kvkeep.integrations.vllm.admission import Admission
from kvkeep.integrations.vllm.request_state import RequestState
from kvkeep.integrations.vllm.worker import WorkerSide
from tests.support.faults import Stall, flip, records
from tests.vllm_front.engines import prompt
from tests.vllm_front.rig import BLOCK, FULL, LOCAL, MAMBA, PART, SLIDING, Rig

LONGEST, STEPS = 400, 600
LAYERS = {"full": [FULL], "sliding": [FULL, SLIDING], "local": [FULL, LOCAL], "mamba": [FULL, MAMBA]}


class StuckError(AssertionError):
    pass


def run_to_the_end(rig, requests):
    """Every job ends within its step, so the number of steps does not depend on the host's speed."""
    for _ in range(STEPS):
        if all(request.is_finished() for request in requests):
            rig.settle()
            assert [request.num_output_tokens for request in requests] == [request.max_tokens for request in requests]
            return
        rig.step()
        rig.let_jobs_end()
    raise StuckError([(request.status.name, request.num_computed_tokens) for request in requests])


def least_blocks(groups, runner, drafts):
    """About the smallest pool in which vLLM would start, for requests of `LONGEST` tokens and a reply."""
    in_flight = 128 * (2 if runner == "async" else 1)
    other = {"full": 0, "mamba": 2}.get(groups, -(-(PART + in_flight) // BLOCK) + 1)
    return 1 + -(-(LONGEST + 20 + drafts) // BLOCK) + other


def crowd(config, disk, seed):
    """Requests arrive in bursts, with whole and partial hits, in RAM or on a disk where some records are damaged."""
    draw = random.Random(seed)
    groups, runner = draw.choices(list(LAYERS), [1, 4, 2, 1])[0], draw.choice(["v2", "async"])
    drafts = draw.choice([0, 3]) if runner == "v2" and groups != "mamba" else 0
    policy, damage = draw.choice(["fcfs", "priority"]), draw.choice([0, 0.2, 1])
    ram = 0 if damage else draw.choice([0, "16MiB"])
    prompts = [prompt(draw.randint(LONGEST * 3 // 4, LONGEST), 10 * seed + at) for at in range(draw.randint(2, 3))]
    stored = [len(tokens) - (draw.choice([0, 0, 50]) if damage else draw.randint(100, 170)) for tokens in prompts]
    # The pools that hang are those in which the loads just fit.
    loaded = sum(len(tokens) // BLOCK + 2 * (groups != "full") for tokens in prompts[: draw.randint(2, len(prompts))])
    blocks = max(least_blocks(groups, runner, drafts), loaded + draw.randint(0, 9))

    def change(config):
        config.scheduler_config.policy = policy
        config.scheduler_config.scheduler_reserve_full_isl = draw.random() < 0.8
        if drafts:
            config.speculative_config = SpeculativeConfig(
                method="ngram", num_speculative_tokens=drafts, prompt_lookup_max=2
            )

    with Rig(config, LAYERS[groups], runner, blocks=blocks, disk=disk, ram=ram, change=change) as rig:
        for tokens, length in zip(prompts, stored, strict=True):
            rig.ask(tokens[:length])
        rig.forget()
        for path in sorted(records(disk)):
            if draw.random() < damage:
                flip(path, -1)
        requests = []
        for tokens in [*prompts, *draw.sample(prompts, 1), prompt(draw.randint(20, LONGEST), 10 * seed + 9)]:
            hints = {"kv_transfer_params": {"kvkeep": {"save": draw.random() < 0.7}}}
            requests.append(rig.add(tokens, draw.randint(1, 20), priority=draw.randrange(3), extra_args=hints))
            for _ in range(draw.choice([0, 0, 0, 0, 0, 1, 3])):
                rig.step()
                rig.let_jobs_end()
        run_to_the_end(rig, requests)


@pytest.mark.parametrize("seed", range(40))
def test_every_request_of_a_crowd_finishes(config, disk, seed):
    crowd(config, disk, seed)


def all_at_once(worker, arrivals=WorkerSide._arrivals):
    """A request whose lookup was reported a step before the other's would get ahead, and the two would never meet."""
    worker.flush()
    return arrivals(worker)


def two_loads(config, disk, blocks, stored, is_damaged):
    prompts = [prompt(LONGEST, seed) for seed in (1, 2)]
    with Rig(config, "sliding", "v2", blocks=blocks, disk=disk, ram=0) as rig:
        for tokens in prompts:
            rig.ask(tokens[:stored])
        rig.forget()
        for path in records(disk) if is_damaged else ():
            flip(path, -1)
        requests = [rig.add(tokens, new=2) for tokens in prompts]
        with mock.patch.object(WorkerSide, "_arrivals", all_at_once):
            run_to_the_end(rig, requests)
        return [rig.prefilled[request.request_id] for request in requests]


def test_two_failed_loads_both_recompute(config, disk):
    assert two_loads(config, disk, 60, LONGEST, is_damaged=True) == [LONGEST, LONGEST]


def test_two_sound_loads_take_turns_and_both_hit(config, disk):
    assert two_loads(config, disk, 52, 257, is_damaged=False) == [LONGEST - 256] * 2


@pytest.mark.parametrize(("blocks", "stored", "is_damaged"), [(60, LONGEST, True), (52, 257, False)])
def test_twin_without_the_guards_they_hang(config, disk, monkeypatch, blocks, stored, is_damaged):
    monkeypatch.setattr(Admission, "_fits", lambda *_: True)
    monkeypatch.setattr(RequestState, "has_stepped_back", property(lambda _: True, lambda *_: None))
    with pytest.raises(StuckError):
        two_loads(config, disk, blocks, stored, is_damaged)


def test_a_load_of_higher_priority_does_not_wait_for_blocks_that_are_reserved_for_failed_ones(config, disk):
    def by_priority(config):
        config.scheduler_config.policy = "priority"

    *damaged, sound = (prompt(300, seed) for seed in range(3))
    with Rig(config, runner="v2", blocks=45, disk=disk, ram=0, change=by_priority) as rig:
        for tokens in damaged:
            rig.ask(tokens)
        for path in records(disk):
            flip(path, -1)
        rig.ask(sound)
        rig.forget()
        requests = [rig.add(tokens, priority=1) for tokens in damaged]
        rig.run_until(lambda: rig.let_jobs_end() or all(request.num_computed_tokens for request in requests))
        urgent = rig.add(sound, priority=0)
        run_to_the_end(rig, [*requests, urgent])
        assert rig.prefilled[urgent.request_id] == 12


def preemptions_beside_a_slow_save(config, monkeypatch, timeout):
    """A reply needs one more block while a finished request's blocks are still being copied."""
    with Rig(config, runner="v2", blocks=9, timeout=timeout) as rig:
        reply = rig.add(prompt(30), new=30, extra_args={"kv_transfer_params": {"kvkeep": {"save": False}}})
        with Stall(monkeypatch, rig.devices[0], "to_host") as stall:
            rig.run_until(rig.add(prompt(95, 1)).is_finished)
            rig.run_until(stall.reached.is_set)
            for _ in range(30):
                rig.step()
        rig.settle()
        return reply.num_preemptions


def test_a_request_waits_for_blocks_that_a_save_is_about_to_free(config, monkeypatch):
    monkeypatch.setattr("kvkeep.integrations.vllm.saves._FREEING_SECONDS", 30)
    assert preemptions_beside_a_slow_save(config, monkeypatch, timeout=30) == 0


def test_it_does_not_wait_for_a_save_that_is_overdue(config, monkeypatch):
    monkeypatch.setattr("kvkeep.integrations.vllm.saves._FREEING_SECONDS", 0)
    assert preemptions_beside_a_slow_save(config, monkeypatch, timeout=30) == 1


@pytest.mark.parametrize(("replicas", "waits"), [(1, True), (2, False)])
def test_a_replica_that_steps_together_with_others_never_waits_in_an_empty_step(config, monkeypatch, replicas, waits):
    def change(config):
        config.parallel_config.data_parallel_size = replicas

    with Rig(config, runner="v2", change=change) as rig:
        with Stall(monkeypatch, rig.devices[0], "to_host"):
            rig.run_until(rig.add(prompt(100)).is_finished)
            rig.step()
            assert rig.scheduler.has_requests()
            assert not rig.scheduler.has_unfinished_requests()
            assert rig.workers[0]._worker._orders.is_idle == waits
        rig.settle()
