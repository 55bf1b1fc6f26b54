"""A state machine over every operation of a paged cache, in so little memory that pages are always on the move."""

import contextlib
import shutil
import tempfile
from dataclasses import dataclass

from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)

from kvkeep import OutOfPagesError, PagesLostError
from tests.support.engine import FULL, HYBRID, sequence
from tests.support.machine import run_machine
from tests.support.paged import COMPRESSED, ONE_TOKEN_WINDOW, RECURRENT, WINDOWED, CheckingEngine

SHAPES = [(FULL, 24), (WINDOWED, 12), (COMPRESSED, 14), (HYBRID, 12), (ONE_TOKEN_WINDOW, 10), (RECURRENT, 5)]

# Texts that share prefixes of every alignment. A prompt is the start of one, and its answer the rest.
texts = st.builds(
    lambda fork, branch: sequence(fork) + sequence(200, branch), st.sampled_from([0, 10, 24]), st.integers(1, 2)
)
lengths = st.sampled_from([0, 1, 8, 17, 24, 33, 41])
which = st.integers(0, 99)


@dataclass
class Live:
    sequence: object
    tokens: list
    committing: bool = True


class PagedMachine(RuleBasedStateMachine):
    engine = None

    @initialize(
        shape=st.sampled_from(SHAPES),
        tiers=st.sampled_from([("1MiB", False), (0, False), ("16KiB", False), (0, True), ("16KiB", True)]),
        save=st.sampled_from(["eager", "on_eviction"]),
        seed=st.integers(0, 99),
    )
    def start(self, shape, tiers, save, seed):
        self.folder = tempfile.mkdtemp()
        disk = self.folder if tiers[1] else "off"
        self.engine = CheckingEngine(*shape, seed, ram=tiers[0], disk=disk, save=save, chunk_tokens=16)
        self.cache, self.live, self.is_lossless = self.engine.cache, [], tiers[0] == "1MiB"

    def having(self, status):
        return [live for live in self.live if live.sequence.status == status]

    def pick(self, status, which):
        return self.having(status)[which % len(self.having(status))]

    @contextlib.contextmanager
    def may_fail(self):
        def facts():
            sequences = [
                (s.status, s.committed, s.history, s.capacity, [table.pages[:] for table in s.tables])
                for s in self.cache.allocator.sequences
            ]
            return sequences, [list(queue) for queue in self.cache.allocator.queues.values() if queue]

        before = facts()
        try:
            yield
        except OutOfPagesError:
            assert facts() == before, "a failed call changed something"

    @rule(text=texts, length=lengths, priority=st.sampled_from([0, 50, 100]), hint=st.booleans())
    def open(self, text, length, priority, hint):
        if hint:
            self.cache.prefetch(text[:length])
        with contextlib.suppress(OutOfPagesError):
            self.live.append(Live(self.cache.open(text[:length], priority=priority), text))
            assert self.live[-1].sequence.history < max(length, 1)
            self.compute(self.live[-1], min(length - self.live[-1].sequence.history, 16), 0, True, False)

    @rule(text=texts, length=lengths)
    def serve(self, text, length):
        with contextlib.suppress(OutOfPagesError):
            self.engine.serve(text[:length])

    @rule(text=texts, length=lengths, fetch=st.booleans())
    def probe_or_prefetch(self, text, length, fetch):
        if fetch:
            self.cache.prefetch(text[:length])
        else:
            assert self.cache.probe(text[:length]) < max(length, 1)

    @precondition(lambda self: self.having("active"))
    @rule(
        which=which,
        count=st.sampled_from([0, 1, 3, 8, 13]),
        drafts=st.sampled_from([0, 5]),
        commit=st.booleans(),
        mark=st.booleans(),
    )
    def step(self, which, count, drafts, commit, mark):
        self.compute(self.pick("active", which), count, drafts, commit, mark)

    def compute(self, live, count, drafts, commit, mark):
        ours = live.sequence
        stop = min(ours.history + count, len(live.tokens))
        with self.may_fail():
            ours.resize(stop + drafts)
            self.cache.check()
            self.engine.launch(ours, live.tokens, ours.history, stop, [7] * drafts)
            ours.advance(stop)
            ours.resize(stop + drafts * mark)
            if commit and live.committing:
                ours.commit(live.tokens[ours.committed : stop], mark=mark)

    @precondition(lambda self: self.having("active"))
    @rule(which=which)
    def stop_committing(self, which):
        live = self.pick("active", which)
        live.sequence.stop_committing()
        live.committing = False

    @precondition(lambda self: self.having("active"))
    @rule(which=which, branch=st.integers(1, 3))
    def fork(self, which, branch):
        live = self.pick("active", which)
        if live.committing:
            live.sequence.commit(live.tokens[live.sequence.committed : live.sequence.history])
        known = max(live.sequence.history, len(live.sequence.prompt) * live.committing)
        with self.may_fail():
            self.live.append(Live(live.sequence.fork(), live.tokens[:known] + sequence(100, branch), live.committing))

    @precondition(lambda self: self.having("active"))
    @rule(which=which)
    def suspend(self, which):
        self.pick("active", which).sequence.suspend()

    @precondition(lambda self: self.having("suspended"))
    @rule(which=which)
    def resume(self, which):
        live = self.pick("suspended", which)
        try:
            with self.may_fail():
                live.sequence.resume()
        except PagesLostError:
            assert not self.is_lossless, "a sequence was lost though the RAM tier had room"
            assert live.sequence.status == "suspended"
        if live.sequence.status == "active":
            self.compute(live, 0, 0, False, False)

    @precondition(lambda self: self.live)
    @rule(which=which)
    def close(self, which):
        self.live.pop(which % len(self.live)).sequence.close()

    @rule(flush=st.booleans())
    def let_the_device_catch_up(self, flush):
        assert not flush or self.cache.flush()
        self.engine.settle()

    @invariant()
    def everything_adds_up(self):
        self.cache.check()
        assert not self.engine.wrong, f"wrong bytes in {self.engine.wrong}"

    def teardown(self):
        if self.engine is None:
            return
        try:
            with self.engine:
                for live in self.having("active"):
                    self.compute(live, 0, 0, False, False)
                for live in self.live:
                    live.sequence.close()
                assert self.cache.flush()
                assert not any(self.cache.allocator.used)
                assert self.cache.store.stats().faults["error"] == 0
        finally:
            shutil.rmtree(self.folder)


def run_paged_machine(examples=100, shrink=True):
    run_machine(examples, shrink, PagedMachine, steps=50)
