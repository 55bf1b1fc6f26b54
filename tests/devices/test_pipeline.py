"""The order of a pipeline's work, on streams that run late."""

from functools import partial

import pytest

from kvkeep.devices.pipeline import Batch, Pipeline
from kvkeep.devices.simulated import SimulatedStream, Timeline

SEEDS = range(20)


class Rig:
    """Batch n writes n to its buffer, and reports what it finds there when its turn to empty it comes."""

    def __init__(self, seed):
        self.timeline = Timeline(seed)
        self.filling, self.emptying = SimulatedStream(self.timeline), SimulatedStream(self.timeline)
        self.pipeline = Pipeline(self.filling, self.emptying, self.allocate)
        self.log, self.arrived = [], []

    def allocate(self, size):
        self.log.append(("allocate", size))
        return bytearray(size)

    def batch(self, number, size=1):
        return Batch(size, partial(self.fill, number, size), partial(self.empty, number, size))

    def fill(self, number, size, buffer):
        self.log.append(("fill", number))
        buffer[size - 1] = number

    def empty(self, number, size, buffer):
        self.log.append(("empty", number))
        self.arrived.append(buffer[size - 1])

    def run(self, count=8):
        self.pipeline.run(map(self.batch, range(1, count + 1)))
        return self.arrived


@pytest.mark.parametrize("seed", SEEDS)
def test_every_batch_has_arrived_when_the_call_returns(seed):
    assert Rig(seed).run() == [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("stream", ["filling", "emptying"])
def test_twin_without_either_streams_wait_a_batch_gets_anothers_bytes(stream):
    rigs = [Rig(seed) for seed in SEEDS]
    for rig in rigs:
        getattr(rig, stream).wait_for = lambda mark: None
    assert any(rig.run() != [1, 2, 3, 4, 5, 6, 7, 8] for rig in rigs)


def test_a_fill_may_run_one_batch_ahead_and_no_further():
    leads = set()
    for seed in SEEDS:
        (rig := Rig(seed)).run()
        emptied = 0
        for step, number in rig.log:
            emptied += step == "empty"
            leads.add(number - 1 - emptied if step == "fill" else 0)
    assert leads == {0, 1}


def test_the_host_issues_every_batch_before_it_waits_and_buffers_are_kept():
    (rig := Rig(0)).run(1)
    rig.log.clear()

    def batches():
        yield from map(rig.batch, range(8))
        assert rig.log == []

    rig.pipeline.run(batches())
    assert {step for step, _ in rig.log} == {"fill", "empty"}


@pytest.mark.parametrize("seed", SEEDS)
def test_buffers_are_replaced_only_when_they_are_idle(seed):
    rig = Rig(seed)
    rig.pipeline.run([rig.batch(1), rig.batch(2), rig.batch(3, size=9), rig.batch(4)])
    assert rig.arrived == [1, 2, 3, 4]
    assert rig.log.index(("empty", 2)) < rig.log.index(("allocate", 9))


@pytest.mark.parametrize("seed", SEEDS)
def test_after_a_failure_nothing_is_in_flight_and_the_next_call_works(seed):
    def issue(work):
        if isinstance(work, partial) and work.args[0] == 3:
            raise RuntimeError("out of memory")
        SimulatedStream.issue(rig.emptying, work)

    rig = Rig(seed)
    rig.emptying.issue = issue
    with pytest.raises(RuntimeError, match="out of memory"):
        rig.run()
    assert (rig.arrived, ("fill", 3) in rig.log) == ([1, 2], True)
    assert rig.run(2) == [1, 2, 1, 2]
