"""A state machine over the whole store: two ranks, simulated devices, a small RAM tier and a real disk tier."""

import shutil
import tempfile
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.cluster import Cluster
from tests.support.engine import FULL, HYBRID, Engine, sequence
from tests.support.faults import flip, records

PAGES = 400

# Sequences that share prefixes of every alignment, so that saves, loads and evictions meet.
sequences = st.builds(
    lambda fork, branch, length: (sequence(fork) + sequence(64, branch))[:length],
    st.sampled_from([0, 10, 24]),
    st.integers(1, 2),
    st.sampled_from([8, 17, 24, 33, 40, 48]),
)


class StoreMachine(RuleBasedStateMachine):
    cluster = None

    @initialize(
        layout=st.sampled_from([FULL, HYBRID]),
        tiers=st.sampled_from([(0, True), (6, True), (40, True), (6, False), (40, False)]),
        seed=st.integers(0, 99),
    )
    def start(self, layout, tiers, seed):
        self.folder = Path(tempfile.mkdtemp())
        self.engine = Engine(layout, PAGES, ranks=2, seed=seed)
        disks, shards = [self.folder] * 2 * tiers[1], [{0: "a"}, {0: "b"}]
        self.cluster = Cluster(self.engine, ram=tiers[0] * 4096, disks=disks, shards=shards, seed=seed)
        self.saves, self.lookups, self.loads, self.saved = [], [], [], []

    def has_room(self):
        return min(map(len, self.engine.free)) > 150

    @precondition(has_room)
    @rule(tokens=sequences, steps=st.sampled_from([0, 3, 200]))
    def save(self, tokens, steps):
        self.saves.append(self.cluster.start_save(tokens))
        self.saved.append(tokens)
        self.run(steps)

    @precondition(lambda self: self.saved and self.has_room())
    @rule(which=st.integers(0, 99), held=st.sampled_from([0, 8]), steps=st.sampled_from([0, 3, 200]))
    def load(self, which, held, steps):
        """Loads do not ask first: one that finds nothing must be as safe as one that hits."""
        tokens = self.saved[which % len(self.saved)]
        self.loads.append(self.cluster.start_load(tokens, len(tokens) // 8 * 8, held))
        self.run(steps)

    @rule(tokens=sequences)
    def look_up(self, tokens):
        self.lookups.append((tokens, self.cluster.start_lookup(tokens)))

    @rule(steps=st.integers(1, 30))
    def run(self, steps):
        for _ in range(steps):
            self.cluster.step()

    @precondition(lambda self: self.saves or self.loads)
    @rule(which=st.integers(0, 99), ranks=st.sampled_from([[0], [1], [0, 1]]))
    def abort(self, which, ranks):
        requests = self.saves + self.loads
        for rank in ranks:
            self.cluster.workers[rank].cancel(requests[which % len(requests)].ticket.id)

    @rule(which=st.integers(0, 99), delete=st.booleans())
    def damage(self, which, delete):
        if paths := records(self.folder):
            path = paths[which % len(paths)]
            path.unlink() if delete else flip(path, 4096 + which % 16)

    @invariant()
    def loaded_bytes_are_right(self):
        for request in [request for request in self.loads if request.ticket.done]:
            assert not self.engine.wrong_pages(request), "wrong bytes"
            self.loads.remove(request)
            self.engine.release(request)

    @invariant()
    def hits_are_of_saved_prefixes(self):
        for tokens, ticket in self.lookups:
            assert ticket.tokens < len(tokens)
            assert not ticket.tokens or any(saved[: ticket.tokens] == tokens[: ticket.tokens] for saved in self.saved)

    @invariant()
    def pages_are_conserved(self):
        self.saves = [request for request in self.saves if not request.releases]
        for group, free in enumerate(self.engine.free):
            held = [
                page for r in self.saves + self.loads for span in r.spans if span.group == group for page in span.pages
            ]
            assert sorted(free + held) == list(range(PAGES))

    def teardown(self):
        if self.cluster is None:
            return
        try:
            with self.cluster:
                self.cluster.settle()
                self.loaded_bytes_are_right()
                self.pages_are_conserved()
                stats = self.cluster.manager.stats()
                assert (self.saves, self.loads, stats.jobs, stats.leases, stats.faults["error"]) == ([], [], 0, 0, 0)
                assert all(ticket.done for _, ticket in self.lookups)
        finally:
            shutil.rmtree(self.folder)


def run_machine(examples=60, shrink=True, machine=StoreMachine, steps=30):
    phases = [Phase.generate, Phase.shrink] if shrink else [Phase.generate]
    options = settings(max_examples=examples, stateful_step_count=steps, phases=phases, report_multiple_bugs=False)
    run_state_machine_as_test(machine, settings=options)
