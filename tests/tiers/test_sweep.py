"""Erasure and `max_age` on every kind of pool."""

import contextlib
import os
import time
from types import SimpleNamespace

import pytest

from kvkeep.host.pool_url import parse_pool_url
from kvkeep.tiers.remote import tier
from kvkeep.tiers.remote.opening import open_backend
from kvkeep.tiers.remote.sweep import Swept, sweep_pool
from kvkeep.tiers.sealed.key import write_key
from tests.support.engine import FULL, Engine, sequence
from tests.support.object_pools import open_store
from tests.support.s3_proxy import Proxy
from tests.support.servers import ValkeyCluster, free_port

TOKENS = sequence(49)
RECORD = 8192
slow = pytest.mark.slow


class Keyspace:
    """A new prefix in Valkey or Mooncake, with the methods of the pools of objects."""

    def __init__(self, server):
        self.prefix = os.urandom(4).hex()
        listing = f"&metrics_port={server.metrics_port}" if hasattr(server, "metrics_port") else ""
        self.url = f"{server.url}?prefix={self.prefix}{listing}"
        self._backend = open_backend(parse_pool_url(self.url), 30)
        self._backend.check()

    def paths(self):
        """The records come first."""
        return sorted(self._backend.names(f"{self.prefix}:"), reverse=True)

    def get(self, path):
        return self._backend.get_start(path, 1 << 20)

    def set(self, path, data):
        self._backend.put_pointers([path], [data])

    def close(self):
        self._backend.close()


@pytest.fixture(
    params=["folder", "valkey", *(pytest.param(each, marks=slow) for each in ("s3", "cluster", "mooncake"))]
)
def pool(request):
    place = request.getfixturevalue(request.param)
    with contextlib.nullcontext(place) if hasattr(place, "paths") else contextlib.closing(Keyspace(place)) as pool:
        yield pool


@pytest.fixture
def engine():
    return Engine(FULL, 512)


@pytest.fixture
def wait(monkeypatch):
    """Lets time pass for `max_age`."""
    return lambda seconds: monkeypatch.setattr(tier, "time", SimpleNamespace(time=lambda: time.time() + seconds))


def sweep(url, is_chosen=lambda *_: True, **options):
    return sweep_pool(parse_pool_url(url), 30, is_chosen, **options)


def test_the_chosen_records_go_with_all_that_leads_to_them_beside_an_engine(pool, engine):
    start, mark, times = time.time(), engine.keys([], salt="erased").stamp.tenant, []

    def is_chosen(header, saved):
        times.append(saved)
        return header.tenant == mark

    with open_store(pool.url) as store:
        engine.save(store, TOKENS, salt="kept")
        others = pool.paths()
        engine.save(store, TOKENS, salt="erased")
        assert sweep(pool.url, is_chosen, dry_run=True) == Swept(3, 3 * RECORD)
        assert len(times) == 6
        assert all(start - 0.001 <= saved <= time.time() for saved in times)
        assert engine.fetch(store, TOKENS, salt="erased") == 48
        assert sweep(pool.url, is_chosen) == Swept(3, 3 * RECORD)
        assert [engine.fetch(store, TOKENS, salt=salt) for salt in ("kept", "erased")] == [48, 0]
        assert pool.paths() == others
        engine.save(store, TOKENS, salt="erased")
        assert engine.fetch(store, TOKENS, salt="erased") == 48

        damaged, newer = pool.paths()[:2]
        pool.set(damaged, b"rubbish")
        pool.set(newer, pool.get(newer).replace(b'"format":"1"', b'"format":"2"'))
        assert sweep(pool.url, lambda *_: False) == Swept(unreadable=1, newer_format=1)
        assert (damaged in pool.paths(), newer in pool.paths()) == (False, True)


@pytest.mark.parametrize("pool", ["folder", "valkey"], indirect=True)
def test_a_long_header_of_a_sealed_record_is_read_without_the_key(pool, engine, tmp_path):
    write_key(tmp_path / "key")
    with open_store(pool.url, chunk_tokens=1024, key_file=tmp_path / "key") as store:
        engine.save(store, sequence(1025))
    size, steps = len(pool.get(pool.paths()[0])), []
    assert sweep(pool.url, progress=lambda *step: steps.append(step)) == Swept(1, size)
    assert (pool.paths(), steps) == ([], [(1, 1)])


def test_only_this_prefix_is_swept(valkey, engine):
    outer = f"{valkey.url}?prefix={os.urandom(4).hex()}"
    for url in (outer, f"{outer}:1"):
        with open_store(url) as store:
            engine.save(store, TOKENS)
    assert sweep(outer).chunks == 3
    with open_store(f"{outer}:1") as store:
        assert engine.fetch(store, TOKENS) == 48


def test_what_a_killed_writer_has_left_goes_too(folder, engine):
    with open_store(folder.url) as store:
        engine.save(store, TOKENS)
    record = folder.paths()[0]
    folder.set(f"{record}.{'0' * 16}.tmp", folder.get(record)[:5000])
    folder.set("1/notes.safetensors", b"mine")
    assert (sweep(folder.url).chunks, folder.paths()) == (4, ["1/notes.safetensors"])


def test_a_folder_that_does_not_exist_is_an_error(folder):
    with pytest.raises(OSError, match="does not exist"):
        sweep(folder.url)


@slow
@pytest.mark.parametrize("request_line", [b"list-type", b"GET /kept/tests", b"DELETE"])
def test_any_request_that_s3_refuses_is_an_error(s3, engine, request_line):
    with open_store(s3.url) as store:
        engine.save(store, TOKENS)
    s3.fault = lambda method, head: "denied" if request_line in head and b"/check" not in head else None
    with pytest.raises(OSError, match="AccessDenied"):
        sweep(s3.url)


@pytest.mark.parametrize("command", ["scan", "getrange", "unlink"])
def test_any_command_that_valkey_refuses_is_an_error(valkey, engine, command):
    with contextlib.closing(Keyspace(valkey)) as pool, open_store(pool.url) as store:
        engine.save(store, TOKENS)
    valkey.ask("ACL", "SETUSER", pool.prefix, "on", ">word", "~*", "+@all", f"-{command}")
    with pytest.raises(OSError, match=command):
        sweep(pool.url.replace("//", f"//{pool.prefix}:word@"))


@slow
def test_a_node_that_is_down_is_an_error():
    with ValkeyCluster(cluster_require_full_coverage="no") as cluster:
        cluster.nodes[2].kill()
        with pytest.raises(OSError, match=str(cluster.nodes[2].port)):
            sweep(cluster.url)


@slow
def test_a_port_that_does_not_list_mooncakes_keys_is_an_error(mooncake):
    with Proxy(mooncake.metrics_port, "") as other:
        other.fault = lambda method, head: "denied"
        for port, cause in (other.port, "not this master's"), (free_port(), "refused"):
            with pytest.raises(OSError, match=f"{cause}.*metrics_port"):
                sweep(f"{mooncake.url}?metrics_port={port}")


def test_a_record_older_than_max_age_is_a_miss_that_deletes_it(pool, engine, wait):
    with open_store(pool.url, max_age="1h") as store:
        engine.save(store, TOKENS)
        wait(3500)
        assert engine.fetch(store, TOKENS) == 48
        wait(3700)
        assert engine.fetch(store, TOKENS) == 0
        assert sweep(pool.url, dry_run=True) == Swept()
        wait(0)
        engine.save(store, TOKENS)
        assert engine.fetch(store, TOKENS) == 48
        assert set(store.stats().faults) <= {"missing"}


def test_a_record_that_gets_too_old_after_its_lookup_is_not_loaded(folder, engine, wait):
    with open_store(folder.url, max_age="1h") as store:
        engine.save(store, TOKENS)
        assert store.lookup(engine.keys(TOKENS)) == 48
        wait(3700)
        assert not engine.load(store, TOKENS, 48).complete
    assert folder.paths() == []


@pytest.mark.parametrize(("option", "lifetime"), [("", 3600), ("&ttl=1d", 3600), ("&ttl=600", 600)])
def test_valkey_expires_every_key_by_itself_and_no_hit_renews_one(valkey, engine, option, lifetime):
    with contextlib.closing(Keyspace(valkey)) as pool, open_store(pool.url + option, max_age="1h") as store:
        engine.save(store, TOKENS)
        assert all(lifetime - 100 < valkey.ask("TTL", name) <= lifetime for name in pool.paths())
        assert [valkey.ask("EXPIRE", name, 400) for name in pool.paths()] == [1] * 15
        assert engine.fetch(store, TOKENS) == 48
        engine.save(store, TOKENS)
        assert all(0 < valkey.ask("TTL", name) <= 400 for name in pool.paths())
