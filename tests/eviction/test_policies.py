"""Hit rates on generated traffic, and what every policy guarantees."""

import itertools
import pickle
import random
from collections import OrderedDict

import pytest

from benchmarks import traffic
from kvkeep.eviction import POLICIES
from kvkeep.eviction.columns import Names
from kvkeep.eviction.policy import Use
from kvkeep.eviction.ranking import PRIORITY_CAPACITIES, Ranking
from kvkeep.planner import replay

SIZE = 4096


class Tier:
    def __init__(self, policy, blocks):
        self.ranking, self.blocks = Ranking(POLICIES[policy](blocks * SIZE), blocks * SIZE), blocks
        self.ids, self.names = itertools.count(), Names(reserved=1)

    def use(self, chain, **hints):
        ranking, names = self.ranking, self.names
        dropped = ranking.note(Use(next(self.ids), SIZE, chain, **hints), names.add(chain), range(len(chain)))
        ranking.sink(filter(None, names.find(dropped)), ranking.clock)
        while ranking.count > self.blocks:
            ranking.remove(victims := ranking.lowest(1))
            names.drop(victims)

    def has(self, chain):
        return sum(map(bool, self.names.find(chain)))

    def resident(self):
        return {self.names.name(row) for row in range(self.names.rows.size) if row in self.ranking}


def rates(requests, blocks, policies=("lru", "arc", "adaptive")):
    return [outcome.hit_rate for outcome in replay(requests, [blocks], policies)]


def test_lru_is_the_textbooks():
    requests, cache, hits = traffic.shifting(800), OrderedDict(), 0
    for chain in requests:
        hits += len(list(itertools.takewhile(cache.__contains__, chain)))
        for block in reversed(chain):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > 300:
            cache.popitem(last=False)
    assert replay(requests, [300], ["lru"])[0].hits == hits > 0


def test_arc_keeps_what_was_used_twice_through_a_scan():
    favourite = list(range(10))
    requests = [favourite, favourite, *([block] for block in range(100, 200)), favourite]
    assert [outcome.hits for outcome in replay(requests, [20], ["lru", "arc"])] == [10, 20]


@pytest.mark.parametrize(("shape", "blocks", "gain"), [("agents", 300, 1.2), ("loop", 1500, 2), ("recent", 1000, 0.95)])
@pytest.mark.slow
def test_adaptive_gains_where_there_is_a_pattern_and_holds_where_there_is_none(shape, blocks, gain):
    lru, arc, adaptive = rates(traffic.SHAPES[shape](2000, seed=1), blocks)
    assert adaptive > max(gain * max(lru, arc), 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("shape", traffic.SHAPES)
@pytest.mark.parametrize("blocks", [200, 2000])
def test_adaptive_is_never_far_behind(shape, blocks):
    lru, arc, adaptive, optimal = rates(traffic.SHAPES[shape](6000, seed=2), blocks, [*POLICIES, "optimal"])
    assert max(lru, arc) - 0.015 < adaptive <= optimal


@pytest.mark.slow
def test_adaptive_follows_a_change_in_the_traffic():
    """With its lasting memory alone, it is nearly two points behind here."""
    lru, arc, adaptive = rates(traffic.shifting(4000, seed=7), 1000)
    assert adaptive > max(lru, arc) - 0.005


@pytest.mark.parametrize("policy", POLICIES)
def test_no_block_outlasts_its_prefix_whatever_the_hints(policy):
    tier, rng, parents = Tier(policy, 150), random.Random(0), {}
    for now, chain in enumerate(traffic.shifting(800), 1):
        parents.update(zip(chain[1:], chain, strict=False))
        hints = rng.choice([{}] * 20 + [{"level": rng.randint(-5, 5)}, {"until": now + 9, "kept_blocks": 3}])
        tier.use(chain, now=now, **hints)
        resident = tier.resident()
        assert all(parents.get(block, block) in resident for block in resident)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_priority_protects_for_long_but_not_for_good(policy):
    tier, others = Tier(policy, 10), ([block] for block in itertools.count(100))
    tier.use(range(5), level=1)
    for chain in itertools.islice(others, 100):
        tier.use(chain)
    assert tier.has(range(5)) == 5
    for chain in itertools.islice(others, 20 * PRIORITY_CAPACITIES):
        tier.use(chain)
    assert tier.has(range(5)) == 0


def test_a_review_in_slices_leaves_no_block_above_its_prefix(monkeypatch):
    monkeypatch.setattr("kvkeep.eviction.order._SLICE", 8)
    tier, parents, steps = Tier("adaptive", 1500), {}, 0
    for chain in traffic.shifting(1000):
        parents.update(zip(chain[1:], chain, strict=False))
        was_reviewing = tier.ranking.unreviewed
        tier.use(chain)
        steps += bool(was_reviewing)
        if was_reviewing and not tier.ranking.unreviewed:
            ranks = {block: tier.ranking.run(*tier.names.find([block]))[:5] for block in tier.resident()}
            assert all(rank <= ranks.get(parents.get(block), rank) for block, rank in ranks.items())
    assert steps > 100


def test_busy_records_are_passed_over_and_return_to_their_place():
    tier = Tier("lru", 10)
    tier.use("abc")
    tier.use("xy")
    assert tier.ranking.lowest(1, tier.names.find("abc").__contains__) == tier.names.find("y")
    tier.ranking.revisit()
    assert tier.ranking.lowest(1) == tier.names.find("c")


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("requests", [traffic.chat, lambda count: [[1, 2, 3]] * count], ids=["chat", "one prompt"])
def test_memory_stops_growing(policy, requests):
    tier, sizes = Tier(policy, 100), []
    for at, chain in enumerate(requests(30_000), 1):
        tier.use(chain)
        if at % 1000 == 0:
            sizes.append(len(pickle.dumps(tier.ranking)))
    assert max(sizes[15:]) < 1.2 * max(sizes[:15])


def test_adaptive_is_lru_while_nothing_is_reused():
    tier = Tier("adaptive", 50)
    for request in range(500):
        tier.use(range(5 * request, 5 * request + 5))
    assert tier.has(range(2450, 2500)) == 50
