"""One manager, and a worker for each of two ranks."""

import pytest

from tests.support.cluster import Cluster
from tests.support.engine import FULL, HYBRID, Engine, sequence
from tests.support.faults import flip, records

TOKENS = sequence(33)


def test_nothing_is_visible_or_released_until_the_slow_rank_is_done():
    with Cluster(Engine(FULL, ranks=2), ram=1 << 20) as cluster:
        request = cluster.start_save(TOKENS)
        cluster.settle(ranks=[0])
        assert (cluster.start_lookup(TOKENS).tokens, request.lease.released) == (0, False)
        cluster.settle()
        assert (cluster.lookup(TOKENS), request.lease.released) == (32, True)


def test_a_save_that_one_rank_fails_is_visible_on_none():
    with Cluster(Engine(FULL, ranks=2), ram=1 << 20) as cluster:
        cluster.workers[1].cancel(cluster.start_save(TOKENS).ticket.id)
        cluster.settle()
        assert (cluster.lookup(TOKENS), cluster.manager.stats().ram_bytes) == (0, 0)


def test_ranks_agree_on_what_one_of_them_has_lost(tmp_path):
    engine, disks = Engine(FULL, ranks=2), [tmp_path / "a", tmp_path / "b"]
    with Cluster(engine, ram=0, disks=disks) as cluster:
        cluster.save(TOKENS[:16])
        first = records(disks[1])
        cluster.save(TOKENS)
        flip(*set(records(disks[1])) - set(first), -1)
        load = cluster.load(TOKENS, 32)
        assert (load.ticket.complete, load.ticket.present[0].sum(), engine.wrong_pages(load)) == (False, 4, [])
        assert cluster.lookup(TOKENS) == 16


@pytest.mark.parametrize(("shards", "files"), [([{}, {}], 7), ([{0: "0 of 2"}, {0: "1 of 2"}], 9)])
def test_bytes_that_ranks_share_are_stored_once(disk, shards, files):
    with Cluster(Engine(HYBRID, ranks=2), ram=0, disks=[disk, disk], shards=shards) as cluster:
        cluster.save(TOKENS)
        assert (len(records(disk)), cluster.lookup(TOKENS)) == (files, 32)
