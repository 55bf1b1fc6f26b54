"""`adaptive` keeps what it has learnt in the disk tier, and ignores what it cannot trust."""

import pickle
import random
import struct

import numpy as np
import pytest

from benchmarks import eviction_store, traffic
from kvkeep import Store
from kvkeep.eviction import POLICIES
from kvkeep.eviction.adaptive import Adaptive
from kvkeep.eviction.policy import from_text, to_text
from kvkeep.tiers.disk.victims import LEARNT
from tests.support.faults import eventually

CAPACITY = 300 << 12
REQUESTS = [[*range(100 * (at % 7), 100 * (at % 7) + 8), 1000 + at] for at in range(40)]


@pytest.fixture(scope="module")
def taught():
    policy, clock = Adaptive(CAPACITY), 0
    for chain in traffic.chat(500):
        clock += policy.forecast(chain, 4096, clock).ticks
    return policy, policy.export()


def worths(policy):
    return policy.worths(np.zeros(3, np.int64), np.array([0, CAPACITY // 4, CAPACITY]))


def restored(learnt, capacity=CAPACITY):
    policy = Adaptive(capacity)
    policy.restore(learnt)
    return policy


def test_a_new_policy_ranks_as_the_one_that_taught_it(taught):
    policy, learnt = taught
    assert worths(policy).all()
    assert worths(restored(from_text(to_text(learnt)))) == pytest.approx(worths(policy), rel=1e-3)
    assert len(to_text(learnt)) < 150_000
    assert policy.export() is Adaptive(CAPACITY).export() is POLICIES["lru"](CAPACITY).export() is None


def test_damaged_or_foreign_state_is_ignored(taught):
    learnt, rng = taught[1], random.Random(0)
    nan, text = struct.pack("<f", float("nan")), to_text(learnt)
    cut = [text[:at] + rest for at in rng.sample(range(len(text) - 8), 20) for rest in ("", "é", text[at + 4 :])]
    others = [b"", learnt[:-1], b"other" + learnt[5:], learnt[:-4] + nan, pickle.dumps({}), *map(from_text, cut)]
    for policy in *map(restored, others), restored(learnt, CAPACITY * 4):
        assert not worths(policy).any()


def open_store(disk):
    return Store(ram=CAPACITY, disk=disk, disk_size="16MiB", chunk_tokens=2, timeout=60)


def policies(store):
    return store._manager.ram.ranking.policy, store._worker.resources.tiers[0].tier._manager.victims._ranking.policy


def has_learnt(disk):
    with open_store(disk) as store:
        eviction_store.serve(store, [[5000]])
        return [bool(worths(policy).any()) for policy in policies(store)]


def test_both_tiers_start_from_what_a_process_had_learnt_though_it_never_closed(disk):
    assert has_learnt(disk) == [False, False]
    with open_store(disk) as store:
        eviction_store.serve(store, REQUESTS)
        eventually(store.metadata.recall_learnt)
        assert has_learnt(disk) == [True, True]


def test_what_was_learnt_last_is_kept_at_the_end(disk, monkeypatch):
    monkeypatch.setattr("kvkeep.eviction.ranking.Ranking.export_if_due", lambda *_: None)
    with open_store(disk) as store:
        eviction_store.serve(store, REQUESTS)
    assert has_learnt(disk) == [True, True]
    with open_store(disk) as store:
        store._worker.resources.tiers[0].tier.remember(LEARNT, "nonsense")
    assert has_learnt(disk) == [True, False]
