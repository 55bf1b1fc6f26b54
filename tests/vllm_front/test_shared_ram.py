"""Engines and ranks that name one `ram_folder`."""

import itertools
from unittest import mock

import pytest

from kvkeep.tiers.shared_ram import contents
from kvkeep.tiers.shared_ram.tier import SharedRamTier
from tests.vllm_front.engines import prompt
from tests.vllm_front.rig import GROUPS, Rig
from tests.vllm_front.sharded import Heads, ShardedRig
from tests.vllm_front.test_reporting import described, publish, routers_view


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("ranks", [{}, {"tp": 2, "pp": 2}], ids=["one rank", "four ranks"])
def test_a_new_engine_hits_from_ram_with_no_lookup_on_its_ranks(config, ram_folder, groups, ranks):
    with Rig(config, groups, ram_folder=ram_folder, ram="1MiB", **ranks) as rig:
        assert rig.ask(prompt(100)) == 100
    with Rig(config, groups, "async", ram_folder=ram_folder, **ranks) as rig:
        with mock.patch("kvkeep.store.transfer.worker.Worker.look_up", side_effect=AssertionError):
            assert (rig.ask(prompt(100), new=20), rig.ask(prompt(50, 1))) == (4, 50)
        assert rig.counts["hit_tokens/ram"] == 96


def test_ranks_with_the_same_bytes_keep_them_once_and_all_reach_the_pool(config, ram_folder, valkey):
    with Rig(config, tp=4, replicas=2, ram_folder=ram_folder, ram="1MiB", pool=valkey.url) as rig:
        rig.ask(prompt(130))
        assert (len(contents.survey(ram_folder).chunks), rig.counts["saved_bytes/ram"]) == (2 * 2, 2 * 128 * 8)
        rig.forget()
        assert (rig.ask(prompt(130)), rig.counts["hit_tokens/ram"]) == (2, 128)
        contents.clear(ram_folder)
        rig.forget()
        assert (rig.ask(prompt(130)), rig.counts["hit_tokens/pool"]) == (2, 128)


def test_ranks_that_the_scheduler_takes_to_be_on_another_host_are_asked(config, ram_folder, monkeypatch):
    hosts = itertools.chain(["here", "there"], itertools.repeat("here"))
    monkeypatch.setattr(SharedRamTier, "identity", property(lambda _: next(hosts)))
    with Rig(config, tp=2, ram_folder=ram_folder, ram="1MiB") as rig:
        assert not rig.scheduler.connector._scheduler._manager.shared.sees_all
        rig.ask(prompt(100))
        rig.forget()
        assert rig.ask(prompt(100)) == 4


def test_events_follow_what_another_engine_stores_and_evicts(config, ram_folder):
    shared = {"ram_folder": ram_folder, "ram": "16KiB", "policy": "lru"}
    with Rig(config, change=publish, **shared) as rig, Rig(config, **shared) as other:
        other.ask(prompt(100), cache_salt="tenant")
        assert rig.ask(prompt(100), new=50, cache_salt="tenant") == 4
        assert len(described(rig, "CPU")) == 9
        assert described(rig, "CPU") == described(rig, "GPU")
        other.ask(prompt(130, 1))
        rig.step()
        assert len(routers_view(rig)) == 8
        other.ask(prompt(260, 2))
        rig.step()
        assert not routers_view(rig)
        rig.ask(prompt(40, 3))
        assert len(routers_view(rig)) == 2
        rig.scheduler.reset_prefix_cache(reset_connector=True)
        rig.step()
        assert not routers_view(rig)


def test_engines_of_two_tensor_parallel_sizes_share_their_shares(config, ram_folder):
    shared = {"kv_shards": 4, "ram_folder": ram_folder, "ram": "4MiB"}
    with ShardedRig(config, [Heads(8)] * 2, tp=4, **shared) as rig:
        assert rig.ask(prompt(100)) == 100
    with ShardedRig(config, [Heads(8)] * 2, tp=2, change=publish, **shared) as rig:
        assert (rig.ask(prompt(100)), rig.counts["hit_tokens/ram"], rig.counts["saved_bytes/ram"]) == (4, 96, 0)
        assert described(rig, "CPU") == described(rig, "GPU")
