"""Random requests with random hints, against tight tiers that two models share."""

import random

import pytest

from kvkeep import Store
from kvkeep.eviction import POLICIES
from tests.support.engine import FULL, HYBRID, Engine, sequence

CHUNK = 16
HINTS = [{}] * 14 + [
    {"save": False},
    {"last_turn": True},
    {"priority": 20},
    {"priority": 80},
    {"keep_for": 0.02},
    {"keep_for": 0.1, "keep_tokens": 20},
]


def next_prompt(rng, earlier):
    """A new conversation, a next turn, or a branch at any token."""
    start = rng.choice(earlier[-12:]) if earlier and rng.random() < 0.7 else []
    if len(start) > 120 or rng.random() < 0.3:
        start = start[: rng.randint(0, len(start))]
    return start + sequence(rng.randint(1, 40), rng.getrandbits(32))


def has_page(store, engine, tokens, page):
    flags = [at != page for at in range(page + 1)]
    return store.lookup(engine.keys([*tokens[: 4 * page + 4], 0]), on_device=[flags]) == 4 * page + 4


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_nothing_fails_or_leaks_and_no_chunk_outlasts_its_prefix(tier, policy, disk):
    rng, models = random.Random(0), [(Engine(FULL), []), (Engine(HYBRID), [])]
    tiers = {"ram": "256KiB", "disk": "off"} if tier == "ram" else {"ram": 0, "disk": disk, "disk_size": "1MiB"}
    with Store(policy=policy, chunk_tokens=CHUNK, timeout=60, **tiers) as store:
        for step in range(1, 601 if tier == "ram" else 201):
            (engine, earlier), hints = rng.choice(models), rng.choice(HINTS)
            earlier.append(tokens := next_prompt(rng, earlier))
            engine.fetch(store, tokens, hints=hints)
            engine.save(store, tokens, hints=hints)
            engine, earlier = models[0]
            for tokens in earlier[-30:] if step % 20 == 0 else ():
                held = [has_page(store, engine, tokens, page) for page in range(0, len(tokens) // 4, CHUNK // 4)]
                assert held == sorted(held, reverse=True), step
        stats = store.stats()
        assert stats.evictions[tier] > 100
        assert (stats.leases, stats.jobs, stats.faults.total()) == (0, 0, 0)
