"""Hints in `kv_transfer_params`, and the trace."""

import pytest

from kvkeep.planner import Trace, replay
from tests.vllm_front.engines import prompt
from tests.vllm_front.rig import GROUPS, Rig


def ask(rig, tokens, hints=None, new=1):
    rig.forget()
    return rig.ask(tokens, new, extra_args=None if hints is None else {"kv_transfer_params": {"kvkeep": hints}})


@pytest.mark.parametrize("hints", [{"save": False}, {"last_turn": True}, {"save": "no"}, []])
def test_a_request_that_says_so_or_cannot_be_understood_is_not_saved(config, disk, hints):
    with Rig(config, disk=disk) as rig:
        assert [ask(rig, prompt(130), each, new=20) for each in (hints, None, hints)] == [130, 130, 2]


@pytest.mark.parametrize(("hints", "computed"), [(None, 130), ({"keep_for": 60}, 2)])
def test_a_kept_prefix_outlasts_other_requests(config, hints, computed):
    with Rig(config, ram="16KiB") as rig:
        for seed in range(3):
            ask(rig, prompt(130, seed), None if seed else hints, new=20)
        assert ask(rig, prompt(130)) == computed


def test_a_conversation_that_is_over_makes_room(config):
    with Rig(config, ram="16KiB") as rig:
        for seed, hints in ((0, None), (1, None), (1, {"last_turn": True}), (2, None)):
            ask(rig, prompt(130, seed), hints)
        assert ask(rig, prompt(130)) == 2


@pytest.mark.parametrize(("groups", "tp"), [("full", 2), *((groups, 1) for groups in GROUPS)])
def test_a_plan_from_the_trace_agrees_with_the_live_hits(config, tmp_path, groups, tp):
    computed, tokens, histories = 0, 0, [prompt(70) + prompt(20, seed) for seed in range(1, 4)]
    with Rig(config, groups, tp=tp, trace=tmp_path / "t") as rig:
        for turn in range(12):
            if turn % 3:
                rig.forget()
            asked = histories.pop(0) + prompt(11, 9 + turn)
            computed, tokens = computed + rig.ask(asked, new=40), tokens + len(asked)
            histories.append(rig._texts[str(turn)][0][: len(asked) + 40])
    with Trace(tmp_path / "t") as trace:
        (outcome,) = replay(trace, [10_000], ["lru"])
        assert trace.requests == 12
    assert outcome.hit_rate == pytest.approx(1 - computed / tokens, abs=0.02)
    assert outcome.hit_rate > 0.4
