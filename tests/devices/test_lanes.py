"""The order of the torch path's batches, on streams that run late."""

from itertools import accumulate

import pytest
import torch

from kvkeep.devices import accelerator
from kvkeep.devices.simulated import SimulatedStream, Timeline

SEEDS = range(20)
EIGHT = [1, 2, 3, 4, 5, 6, 7, 8]


class Rig:
    """Batch n writes n to the end of its staging, and in a second step reports what it finds there."""

    def __init__(self, monkeypatch, seed):
        timeline = Timeline(seed)
        monkeypatch.setattr(accelerator, "SideStream", lambda _: SimulatedStream(timeline))
        self.lanes = accelerator.Lanes(torch.device("cpu"))
        self.log, self.buffers, self.arrived = [], [], {}

    def fill(self, number, staging):
        self.log.append("fill")
        self.buffers.append(staging)
        staging[-1] = number

    def empty(self, number, staging):
        self.log.append("empty")
        self.arrived[number] = int(staging[-1])

    def run(self, batches=EIGHT, size=1):
        self.lanes.run(batches, [self.fill, self.empty], size)
        return self.found()

    def found(self):
        return [value for _, value in sorted(self.arrived.items())]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_batch_has_arrived_when_the_call_returns(monkeypatch, seed):
    assert Rig(monkeypatch, seed).run() == EIGHT


def test_twin_with_a_wait_for_one_lane_only_batches_are_still_in_flight(monkeypatch):
    results = []
    for seed in SEEDS:
        rig = Rig(monkeypatch, seed)
        next(rig.lanes._turns).block_until = lambda mark: None
        results.append(rig.run())
    assert any(result != EIGHT for result in results)


def test_two_batches_may_be_in_staging_at_once_and_no_more(monkeypatch):
    counts = set()
    for seed in SEEDS:
        (rig := Rig(monkeypatch, seed)).run()
        counts.update(accumulate(1 if step == "fill" else -1 for step in rig.log))
    assert counts == {0, 1, 2}


def test_the_host_issues_every_batch_before_it_waits_and_staging_is_kept(monkeypatch):
    (rig := Rig(monkeypatch, 0)).run(size=9)
    rig.log.clear()

    def batches():
        yield from EIGHT
        assert rig.log == []

    assert rig.run(batches()) == EIGHT
    assert len(set(map(id, rig.buffers))) == 2


@pytest.mark.parametrize("seed", SEEDS)
def test_staging_is_replaced_only_behind_the_batches_that_use_it(monkeypatch, seed):
    rig = Rig(monkeypatch, seed)
    with monkeypatch.context() as patch:
        patch.setattr(SimulatedStream, "block_until", lambda *_: None)  # As another thread's call, still in flight.
        rig.run([1, 2, 3])
    assert rig.run([4, 5], size=9) == [1, 2, 3, 4, 5]
    assert sorted(map(len, rig.buffers)) == [1, 1, 1, 9, 9]


@pytest.mark.parametrize("seed", SEEDS)
def test_after_a_failure_nothing_is_in_flight_and_the_next_call_works(monkeypatch, seed):
    rig, issue = Rig(monkeypatch, seed), SimulatedStream.issue

    def refuse_one(stream, work):
        if getattr(work, "args", ())[:2] == (rig.empty, 3):
            raise RuntimeError("out of memory")
        issue(stream, work)

    monkeypatch.setattr(SimulatedStream, "issue", refuse_one)
    with pytest.raises(RuntimeError, match="out of memory"):
        rig.run()
    assert (rig.found(), rig.log.count("fill")) == ([1, 2], 3)
    assert rig.run([4, 5]) == [1, 2, 4, 5]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_simulated_stream_can_wait_for_another(seed):
    timeline, log = Timeline(seed), []
    first, second = SimulatedStream(timeline), SimulatedStream(timeline)
    first.issue(lambda: log.append(1))
    second.wait_for(first.mark())
    second.issue(lambda: log.append(2))
    second.block_until(second.mark())
    assert log == [1, 2]
