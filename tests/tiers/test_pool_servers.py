"""Pools as they are deployed: behind Sentinels, as a TLS cluster, and with the servers' limits and timeouts."""

import subprocess

import pytest

from kvkeep import Full, Group, Layout, SettingsError, Store
from kvkeep.operations import doctor
from kvkeep.settings import load_settings
from kvkeep.tiers.remote.opening import open_backend
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import eventually
from tests.support.servers import Sentinel, Valkey, ValkeyCluster, free_port

pytestmark = pytest.mark.slow

TOKENS = sequence(257)


def open_store(pool, **settings):
    return Store(**{"ram": 0, "disk": "off", "pool": pool, "chunk_tokens": 16, "timeout": 30, **settings})


def round_trip(url):
    engine = Engine(FULL)
    with open_store(url) as store:
        engine.save(store, TOKENS)
        return engine.fetch(store, TOKENS)


def refusal(url):
    with pytest.raises(SettingsError) as caught:
        open_store(url)
    return str(caught.value)


def findings(url):
    return [(found.level, found.detail) for found in doctor(ram=0, disk="off", pool=url) if found.name == "pool"]


def hit_after_save(engine, store, tokens):
    engine.save(store, tokens)
    return engine.fetch(store, tokens) == len(tokens) - 1


def test_a_sentinels_address_leads_to_its_master(valkey, caplog):
    with Sentinel({"main": valkey}) as sentinel:
        assert round_trip(f"valkey://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/3") == 256
        assert b"db3:keys=80" in valkey.ask("INFO", "keyspace")
        assert round_trip(sentinel.url) == 256
        assert not caplog.messages
        assert [level for level, _ in findings(sentinel.url)] == ["ok"]
        valkey.kill()
        assert [(level, str(valkey.port) in text) for level, text in findings(sentinel.url)] == [("problem", True)]


def test_of_several_masters_one_must_be_named(valkey):
    with Valkey() as other, Sentinel({"main": valkey, "other": other}) as sentinel, Sentinel({}) as idle:
        assert "watches 'main', 'other'. Name one" in refusal(sentinel.url)
        assert "watches 'main', 'other'. Name one" in refusal(f"{sentinel.url}?master=mian")
        assert "watches no master" in refusal(idle.url)
        assert "is not a Sentinel" in refusal(f"{valkey.url}?master=main")
        assert round_trip(f"{sentinel.url}?master=other") == 256
        assert (valkey.ask("DBSIZE"), other.ask("DBSIZE")) == (0, 80)


@pytest.mark.parametrize("own", [None, "s3cret", "0ther"])
def test_a_sentinel_has_no_password_or_its_masters_or_its_own(tmp_path, own):
    settings = {"requirepass": own} if own else {}
    with Valkey(requirepass="s3cret") as master, Sentinel({"main": master}, **settings) as sentinel:
        url = sentinel.url.replace("//", "//:s3cret@")
        if own == "0ther":
            assert "goes in sentinel_password_file" in refusal(f"{url}?master=main")
            (tmp_path / "password").write_text(own + "\r\n")
            url += f"?sentinel_password_file={tmp_path / 'password'}"
        assert round_trip(url) == 256
        assert "refuses the user or the password" in refusal(url.replace("s3cret", "wrong"))


def test_hits_and_saves_follow_a_sentinels_failover_and_outlive_the_sentinel():
    engine = Engine(FULL)
    with Valkey(repl_diskless_sync_delay=0) as master, Valkey() as replica:
        replica.ask("REPLICAOF", "127.0.0.1", master.port)
        eventually(lambda: b"master_link_status:up" in replica.ask("INFO", "replication"))
        with Sentinel({"main": master}) as sentinel, open_store(sentinel.url) as store:
            eventually(lambda: hit_after_save(engine, store, TOKENS))
            eventually(lambda: replica.ask("DBSIZE") == master.ask("DBSIZE"))
            eventually(lambda: any(b"ok" in fields for fields in sentinel.ask("SENTINEL", "REPLICAS", "main")))
            master.kill()
            # The replica cannot be asked meanwhile: its promotion cuts off all its clients.
            eventually(lambda: int(sentinel.ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")[1]) == replica.port, 60)
            eventually(lambda: engine.fetch(store, TOKENS) == 256)
            eventually(lambda: hit_after_save(engine, store, sequence(65, 1)))
            sentinel.kill()
            checks = replica.ask("INFO", "commandstats").partition(b"cmdstat_ping:")[2].partition(b",")[0]
            eventually(lambda: b"cmdstat_ping:%b," % checks not in replica.ask("INFO", "commandstats"))
            assert hit_after_save(engine, store, sequence(65, 2))


def test_a_sentinel_that_names_a_replica_is_passed_over(valkey):
    with Valkey() as old, Sentinel({"main": old}) as stale, Sentinel({"main": valkey}) as current:
        old.ask("REPLICAOF", "127.0.0.1", valkey.port)
        backend = open_backend(load_settings(pool=f"{stale.url},127.0.0.1:{current.port}").pool, 30)
        with pytest.raises(OSError, match="but it is a replica"):
            backend.check()
        backend.check()
        backend.put_pointers(["name"], [b"value"])
        backend.close()
    assert valkey.ask("GET", "name") == b"value"


@pytest.fixture
def certify(tmp_path):
    """Makes a server's TLS settings, with a certificate for some names. `ca.pem` trusts all that it has made."""

    def certify(names):
        key, certificate = (tmp_path / f"{names}.{kind}" for kind in ("key", "pem"))
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -addext"
        files = "-subj", f"/O={names}", "-keyout", key, "-out", certificate
        subprocess.run([*request.split(), f"subjectAltName={names}", *files], check=True, capture_output=True)
        with open(tmp_path / "ca.pem", "a") as authorities:
            authorities.write(certificate.read_text())
        return {"tls_cert_file": certificate, "tls_key_file": key, "tls_auth_clients": "no"}

    return certify


def test_a_tls_cluster_that_announces_ip_addresses_is_verified_by_name(certify, tmp_path):
    def recertify(node, names):
        files = certify(names)
        node.ask(
            "CONFIG", "SET", "tls-cert-file", str(files["tls_cert_file"]), "tls-key-file", str(files["tls_key_file"])
        )

    with ValkeyCluster(tls=True, **certify("DNS:localhost")) as cluster:
        first, second, third = cluster.nodes
        url = f"valkeys://localhost:{first.settings['tls_port']}?ssl_ca_certs={tmp_path / 'ca.pem'}"
        assert round_trip(url) == 256
        assert all(node.ask("DBSIZE") for node in cluster.nodes)
        assert "IP address mismatch" in refusal(url.replace("localhost", "127.0.0.1"))
        recertify(second, "IP:127.0.0.1")
        recertify(third, "DNS:third.test")
        assert f"127.0.0.1:{third.settings['tls_port']} is not trusted" in refusal(url)
        third.ask("CONFIG", "SET", "cluster-announce-hostname", "third.test")
        eventually(lambda: b"third.test" in first.ask("CLUSTER", "NODES"))
        assert round_trip(url) == 256


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("page", [300_000, 3_000_000], ids=["sent whole", "cut off"])
def test_a_record_over_the_servers_limit_names_it_and_smaller_ones_go_on(certify, tmp_path, caplog, tls, page):
    engine, port = Engine(FULL), free_port()
    with Valkey(tls_port=port, **certify("IP:127.0.0.1")) as server:
        url = f"valkeys://127.0.0.1:{port}?ssl_ca_certs={tmp_path / 'ca.pem'}" if tls else server.url
        with open_store(url) as store:
            server.ask("CONFIG", "SET", "proto-max-bulk-len", "1mb")
            Engine(Layout([Group(Full(), 4, [page])]), pages=4).save(store, TOKENS[:17])
            assert ["is over its proto-max-bulk-len" in message for message in caplog.messages] == [True]
            assert hit_after_save(engine, store, TOKENS)


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
def test_a_low_limit_is_found_before_any_record_meets_it(valkey, limit):
    valkey.ask("CONFIG", "SET", limit, "2mb")
    assert [level for level, text in findings(valkey.url) if f"a {limit} of 2" in text] == ["warning"]


def test_mooncakes_timeout_on_a_write_is_a_fault(mooncake):
    backend = open_backend(load_settings(pool=mooncake.url).pool, 2)
    try:
        eventually(lambda: _works(backend))
        mooncake.freeze()
        assert backend._upsert([{"name": b"value"}]) == [-901]  # The batcher's own deadline would race with it.
    finally:
        mooncake.thaw()
        backend.close()


@pytest.mark.parametrize("call", ["upsert_batch", "batch_put_from", "batch_remove"])
def test_no_write_to_mooncake_takes_an_error_for_success(mooncake, monkeypatch, caplog, call):
    engine = Engine(FULL)
    with open_store(mooncake.url) as store:
        eventually(lambda: hit_after_save(engine, store, TOKENS[:5]))
        saved = store.stats().saved_bytes["pool"]
        kind = type(store._worker.resources.tiers[0].tier.backend.client)
        monkeypatch.setattr(kind, call, lambda _, names, *__: -901 if call == "upsert_batch" else [-901] * len(names))
        engine.save(store, TOKENS[:9])
        assert (store.stats().saved_bytes["pool"], "RPC_TIMEOUT" in caplog.text) == (saved, True)


def _works(backend):
    try:
        backend.check()
    except OSError:
        return False
    return True
