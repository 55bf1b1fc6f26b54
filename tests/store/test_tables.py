"""The bookkeeping gives the garbage collector nothing to walk, and the RAM index agrees with a plain model."""

import random

import pytest

from benchmarks import pauses
from kvkeep import Full, Group, Keys, Layout, Span, Window
from kvkeep.core.keys import split_keys
from kvkeep.eviction import POLICIES, history, order
from kvkeep.planner import replay
from kvkeep.store.jobs import Ended, Filled, Released
from kvkeep.store.metrics.stats import Tally
from kvkeep.store.planning.manager import Manager
from kvkeep.store.planning.ram_index import RamIndex


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("tier", [pauses.in_ram, pauses.on_disk])
@pytest.mark.parametrize("shape", pauses.SHAPES.values(), ids=pauses.SHAPES)
def test_what_the_collector_walks_does_not_grow_with_the_chunks(monkeypatch, policy, tier, shape):
    monkeypatch.setattr("kvkeep.eviction.ranking._OPEN_REQUESTS", 8)
    monkeypatch.setattr(order, "_FRONT", 4)
    serve, counts = tier(policy, 2400), []
    for at, keys in enumerate(pauses.prompts(3200, *shape), 1):
        list(serve(keys))
        if at * shape[0] in (800, 3200):
            counts.append(pauses.walked())
    assert counts[1] - counts[0] < 600  # One for each chunk would be 1,600 or more.


@pytest.mark.parametrize("policy", POLICIES)
def test_hits_do_not_depend_on_how_the_tables_are_cut(monkeypatch, policy):
    requests = [keys.chain[3::4] for keys in pauses.prompts(3000, 2, 0)]
    (whole,) = replay(requests, [400], [policy])
    monkeypatch.setattr(order, "_FRONT", 4)
    assert replay(requests, [400], [policy]) == [whole]
    monkeypatch.setattr(order, "_SLICE", 50)  # Reviews and fits now take a few requests.
    monkeypatch.setattr(history, "_PAGE", 32)
    assert replay(requests, [400], [policy])[0].hits == pytest.approx(whole.hits, rel=0.05)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("retention", [Full(), Window(6)])
@pytest.mark.slow
def test_the_index_finds_exactly_the_pages_of_its_complete_chunks(policy, retention):
    layout, rng, saves = Layout([Group(retention, 1, [2048])]), random.Random(0), []
    manager = Manager(ram=30 * 4096, policy=POLICIES[policy], tiers=(), timeout=1, chunk_tokens=4)
    ram = manager.ram
    for _ in range(1000):
        keys = Keys(layout, "model", rng.choices([0, 1], [3, 1], k=rng.randint(1, 18)))
        held = {key for entry in ram.entries() if ram.is_complete(entry) for key in split_keys(ram.keys(entry))}
        found = ram.cover(keys, 0, range(len(keys)), 4)
        assert [bool(part.entries) for part in found for _ in part.run] == [key in held for key in keys.chain]
        for run, entries, first, _ in filter(lambda part: part.entries, found):
            assert split_keys(b"".join(map(ram.keys, entries)))[: run.stop - first] == keys.chain[first : run.stop]
        firsts = rng.choices([0, rng.randrange(len(keys))], k=rng.choice([1, 1, 2]))
        saves.append(manager.save(keys, [Span(0, first, range(len(keys) - first)) for first in firsts])[0].id)
        if rng.random() < 0.01:
            manager.clear_ram()
        while saves and rng.random() < 0.6:
            job = saves.pop(rng.randrange(len(saves)))
            for result in Filled(job, rng.random() < 0.9), Released(job), Ended(job, Tally()):
                manager.receive(result)
        if not saves:
            sizes = [-(-len(split_keys(ram.keys(entry))) // 2) * 4096 for entry in ram.entries()]
            assert (ram.used, ram.leases, ram.ranking.count) == (sum(sizes), 0, len(sizes))
    assert ram.evictions > 100


def test_a_load_reuses_what_its_lookup_found(monkeypatch):
    manager = Manager(ram=1 << 20, policy=POLICIES["lru"], tiers=(), timeout=1, chunk_tokens=4)
    keys, spans = Keys(pauses.LAYOUT, "model", range(17)), [Span(0, 0, range(16))]
    manager.receive(Filled(manager.save(keys, spans)[0].id, True))
    assert manager.lookup(keys)[0].tokens == 16
    monkeypatch.delattr(RamIndex, "_search")
    assert [len(read.offsets) for read in manager.load(keys, spans)[1].from_ram] == [4]
