"""A sequence holds exactly what its retention needs."""

import pytest

from kvkeep import Group, Layout, OutOfPagesError, Window
from kvkeep.paged.sequence import Sequence
from tests.support.engine import sequence
from tests.support.paged import WINDOWED, CheckingEngine
from tests.support.paged_machine import run_paged_machine

TOKENS = sequence(41)


def switch_off(monkeypatch):
    """A commit takes on its length, and keeps the pages."""
    reconcile = Sequence._reconcile

    def forgetful(self, committed, history, capacity):
        if committed == self._committed:
            return reconcile(self, committed, history, capacity)
        self._committed = committed

    monkeypatch.setattr(Sequence, "_reconcile", forgetful)


def held(ours):
    return (ours.table() >= 0).nonzero()[0].tolist()


def test_the_window_lets_go_of_all_but_its_sinks():
    with CheckingEngine(WINDOWED, 5) as engine, engine.cache.open() as ours:
        for stop in range(1, 41):
            engine.run(ours, TOKENS, stop)
        assert held(ours) == [0, 7, 8, 9]


def test_a_block_that_is_committed_when_stale_is_let_go_and_stays_shareable():
    with CheckingEngine(WINDOWED) as engine, engine.cache.open() as ours:
        engine.run(ours, TOKENS, 40, commit=False)
        assert held(ours) == list(range(10))
        ours.commit(TOKENS[:20])
        assert held(ours) == [0, 5, 6, 7, 8, 9]
        assert engine.serve(TOKENS[:21]) == 20
        ours.stop_committing()
        assert held(ours) == [0, 7, 8, 9]


def test_twin_a_commit_that_does_not_reconcile_leaks_pages(monkeypatch):
    switch_off(monkeypatch)
    engine = CheckingEngine(WINDOWED, 10)
    with engine.cache, engine.cache.open() as ours:
        engine.run(ours, TOKENS, 40, commit=False)
        ours.commit(TOKENS[:40])
        with pytest.raises(OutOfPagesError):
            ours.resize(41)
        with pytest.raises(AssertionError, match="exactly what its retention needs"):
            engine.cache.check()


def test_twin_the_state_machine_notices(monkeypatch):
    switch_off(monkeypatch)
    with pytest.raises(AssertionError, match="exactly what its retention needs"):
        run_paged_machine(1000, shrink=False)


@pytest.mark.parametrize("commits", [400, pytest.param(160_001, marks=pytest.mark.slow)])
def test_a_long_run_of_commits_into_the_stale_range_with_suspensions_between_them(commits):
    """History runs 17 tokens ahead, so each page is behind the window when it is named. At times all is evicted."""
    layout = Layout((Group(Window(3, sinks=1), 1, (16,)),))
    done = 0
    with CheckingEngine(layout, 24, ram="4MiB", save="on_eviction") as engine:
        while done < commits:
            tokens = sequence(211, done)
            with engine.cache.open() as ours:
                engine.run(ours, tokens, 3)
                for at in range(3, 195):
                    if at + 3 > ours.history:
                        engine.run(ours, tokens, at + 17, commit=False)
                    ours.commit(tokens[at : at + 1])
                    assert ours.table()[at] == -1
                    engine.cache.check()
                    ours.suspend()
                    if at == 100:
                        with engine.cache.open() as rival:
                            rival.resize(24)
                    ours.resume()
                    done += 1
            engine.settle()
        assert engine.cache.store.stats().loaded_bytes["ram"] > 0
