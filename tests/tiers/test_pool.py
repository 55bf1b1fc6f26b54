"""Stores that share a Valkey server."""

import logging
import subprocess
import traceback

import pytest

from kvkeep import SettingsError, Store
from kvkeep.settings import load_settings
from tests.support.engine import FULL, HYBRID, LARGE, Engine, sequence
from tests.support.faults import eventually, records, run_python
from tests.support.relay import Relay
from tests.support.servers import Valkey, free_port

TOKENS = sequence(65)
SECRET = "s3cr/et@#?:word"


def open_store(pool, **settings):
    return Store(**{"ram": 0, "disk": "off", "pool": pool, "chunk_tokens": 16, "timeout": 30, **settings})


def round_trip(url):
    engine = Engine(LARGE)
    with open_store(url) as store:
        engine.save(store, TOKENS)
        return engine.fetch(store, TOKENS)


def refusal(url):
    with pytest.raises(SettingsError) as caught:
        open_store(url)
    assert "s3cr" not in "".join(traceback.format_exception(caught.value, limit=0))
    return str(caught.value)


@pytest.mark.parametrize("layout", [FULL, HYBRID])
def test_one_stores_save_is_anothers_hit_which_reaches_its_own_tiers_and_is_not_uploaded_again(valkey, disk, layout):
    engine = Engine(layout)
    with open_store(valkey.url, ram="1MiB") as first:
        engine.save(first, TOKENS)
    with open_store(valkey.url, ram="1MiB", disk=disk, chunk_tokens=32) as second:
        assert engine.fetch(second, TOKENS) == 64
        assert set(second.stats().loaded_bytes) == {"pool"}
        engine.save(second, TOKENS)
        assert {tier for tier, size in second.stats().saved_bytes.items() if size} == {"ram", "disk"}
        assert engine.load(second, TOKENS, 64).tiers == ("ram",)
    with open_store(valkey.url, disk=disk) as third:
        assert engine.load(third, TOKENS, 64).tiers == ("disk",)


def test_a_hit_can_come_from_all_three_tiers_at_once(valkey, disk):
    engine = Engine(FULL)
    with open_store(valkey.url) as far, open_store("off", disk=disk) as near:
        engine.save(far, TOKENS[:59])
        engine.save(near, TOKENS[:40])
    with open_store(valkey.url, ram="1MiB", disk=disk) as store:
        engine.save(store, TOKENS[:12])
        assert engine.fetch(store, TOKENS) == 56
        assert store.stats().loaded_bytes == {"ram": 3 * 160, "disk": 7 * 160, "pool": 4 * 160}


def test_values_are_the_disks_records_under_the_prefix(valkey, disk):
    with open_store(f"{valkey.url}?prefix=team/a", disk=disk) as store:
        Engine(FULL).save(store, TOKENS)
    assert len(records(disk)) == 4
    assert all(valkey.ask("GET", f"team/a:1:r:{path.stem}") == path.read_bytes() for path in records(disk))
    assert len(valkey.ask("KEYS", "team/a:1:*")) == valkey.ask("DBSIZE") == 4 + 16
    with open_store(f"{valkey.url}?prefix=team/b") as other:
        assert Engine(FULL).fetch(other, TOKENS) == 0


def commands(relay, verb):
    return [trip for trip in relay.sent if b"\r\n%b\r\n" % verb in trip]


def test_a_lookup_takes_two_round_trips_and_a_hit_touches_the_tail_first(valkey, disk):
    engine = Engine(HYBRID)
    with open_store(valkey.url) as store:
        engine.save(store, TOKENS)
    with Relay(valkey.port) as relay, open_store(relay.url) as store:
        assert store.lookup(engine.keys(TOKENS)) == 64
        assert len([trip for trip in relay.sent if b"kvkeep" in trip]) == 2
    engine = Engine(FULL)
    with Relay(valkey.port) as relay, open_store(relay.url, ram="1MiB") as store:
        names = []
        for length in (16, 32, 48, 64):
            before = set(valkey.ask("KEYS", "*:r:*"))
            engine.save(store, TOKENS[:length])
            names += set(valkey.ask("KEYS", "*:r:*")) - before
        relay.sent.clear()
        assert engine.load(store, TOKENS, 64).tiers == ("ram",)
        eventually(lambda: commands(relay, b"TOUCH"))
    (trip,) = commands(relay, b"TOUCH")
    assert sorted(names, key=trip.index) == names[::-1]


def test_a_ttl_covers_every_key_and_a_hit_renews_it(valkey):
    engine = Engine(FULL)
    with open_store(f"{valkey.url}?ttl=2h") as store:
        engine.save(store, TOKENS)
        names = valkey.ask("KEYS", "*")
        assert all(7000 < valkey.ask("TTL", name) <= 7200 for name in names)
        for name in names:
            valkey.ask("EXPIRE", name, 100)
        assert engine.fetch(store, TOKENS) == 64
        eventually(lambda: all(valkey.ask("TTL", name) > 7000 for name in names))


def test_a_growing_reply_leaves_no_short_records_behind(valkey):
    engine = Engine(FULL)
    with open_store(valkey.url) as store:
        for length in range(4, 65, 4):
            engine.save(store, TOKENS[:length])
    assert len(valkey.ask("KEYS", "*:r:*")) == 4


@pytest.mark.parametrize(
    ("settings", "query", "warning"),
    [
        ({}, "", None),
        ({"maxmemory": 0}, "", "has no maxmemory"),
        ({"maxmemory_policy": "noeviction"}, "?ttl=60", "has maxmemory-policy noeviction"),
        ({"maxmemory_policy": "volatile-lru"}, "", "has maxmemory-policy volatile-lru"),
        ({"maxmemory_policy": "volatile-lru"}, "?ttl=60", None),
    ],
)
def test_a_server_that_cannot_bound_the_pool_gets_a_warning(caplog, settings, query, warning):
    with Valkey(**settings) as server:
        assert round_trip(server.url + query) == 64
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_passwords_work_and_a_wrong_one_says_so_without_showing_it(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "secret").write_text(SECRET + "\n")
    with Valkey(requirepass=SECRET) as server:
        server.ask("ACL", "SETUSER", "ann", "on", f">{SECRET}2", "~kvkeep:*", "+@read", "+@write", "+ping")
        at = f"127.0.0.1:{server.port}"
        assert round_trip(f"redis://:{SECRET}@{at}/2") == 64
        assert round_trip(f"valkey://ann:{SECRET}2@{at}") == 64
        (tmp_path / "ann").write_text(SECRET + "2")
        assert round_trip(f"valkey://ann@{at}?password_file={tmp_path / 'ann'}") == 64
        assert "does not let this user PING or SELECT" in refusal(f"valkey://ann:{SECRET}2@{at}/1")
        assert round_trip(f"valkey://{at}?password_file={tmp_path / 'secret'}") == 64
        assert f"{at} refuses the user or the password" in refusal(f"valkey://:{SECRET}x@{at}")
        assert f"{at} wants a password" in refusal(server.url)
        assert f"{at} has no database 99" in refusal(f"valkey://:{SECRET}@{at}/99")
        assert "password_file cannot be read" in refusal(f"valkey://{at}?password_file={tmp_path}/none")
    with open_store(f"valkey://:{SECRET}@{at}") as store:
        assert "cannot reach" in caplog.text
        assert "s3cr" not in caplog.text + repr(store.settings) + repr(store.stats())


def test_a_password_for_a_server_that_has_none_is_refused(valkey):
    assert "refuses the user or the password" in refusal(valkey.url.replace("//", f"//:{SECRET}@"))
    assert "is not a cluster" in refusal(f"{valkey.url},127.0.0.1:{valkey.port}")


@pytest.mark.slow
def test_a_cluster_is_found_through_any_server_that_is_up(cluster):
    assert round_trip(f"valkey://127.0.0.1:{free_port()},127.0.0.1:{cluster.nodes[1].port}") == 64
    assert all(node.ask("DBSIZE") for node in cluster.nodes)


@pytest.mark.slow
def test_tls_verifies_the_server_and_can_identify_the_client(tmp_path, caplog):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=pool -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = {"tls_cert_file": certificate, "tls_key_file": key, "tls_ca_cert_file": certificate}
    with Valkey(tls_port=port, requirepass=SECRET, **files):
        options = f"ssl_ca_certs={certificate}&ssl_certfile={certificate}&ssl_keyfile={key}"
        assert round_trip(f"valkeys://:{SECRET}@127.0.0.1:{port}?{options}") == 64
        assert "is not trusted: self-signed" in refusal(f"rediss://:{SECRET}@127.0.0.1:{port}")
        assert "is not trusted: Hostname mismatch" in refusal(f"rediss://:{SECRET}@localhost:{port}?{options}")
        assert not caplog.messages
        assert "must be PEM certificates" in refusal(f"rediss://127.0.0.1:{port}?ssl_ca_certs={__file__}")
        for url, hint in [
            (f"valkey://:{SECRET}@127.0.0.1:{port}", "wants TLS"),
            (f"valkeys://:{SECRET}@127.0.0.1:{port}?ssl_ca_certs={certificate}", "give ssl_certfile"),
        ]:
            try:
                assert round_trip(url) == 0
            except SettingsError as error:  # That depends on whether the server's alert arrives before its reset.
                logging.getLogger("kvkeep").warning("%s", error)
            assert hint in caplog.text


@pytest.mark.slow
def test_a_port_that_is_another_kind_of_server_says_so(mooncake):
    with Valkey() as valkey:
        assert "is a Mooncake master" in refusal(valkey.url.replace("valkey:", "mooncake:"))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://:s3cret@host", "must start with valkey://"),
        ("host:6379", "must start with"),
        ("valkey://:s3cret127.0.0.1", "HOST or HOST:PORT"),
        ("valkey://:s3cret@host:70000", "port from 1 to 65535"),
        ("valkey://", "HOST or HOST:PORT"),
        ("valkey://host/s3cret", "database's number"),
        ("valkey://host?tll=5", "The nearest is ttl"),
        ("valkey://host?password=s3cret", "The nearest is password_file"),
        ("valkey://host?password=a@s3cret", "an option before an @"),
        ("valkeys://:s3cret@host?ssl_ca_certs=ca@corp.pem", "an option before an @"),
        ("valkey://host?ttl=soon", "ttl must be a time"),
        ("valkey://host?prefix={a}", "prefix must be"),
        ("valkey://host?ssl_ca_certs=ca.pem", "need valkeys://"),
        ("mooncake://:s3cret@host", "no password"),
        ("mooncake://host?ttl=5", "this kind of pool lacks"),
        ("mooncake://host?segment_size=4", "segment_size must be a size"),
        (5, "must be a URL"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, cause):
    with pytest.raises(SettingsError, match=f"^pool: .*{cause}") as caught:
        load_settings(pool=url)
    assert "s3cr" not in str(caught.value)


@pytest.mark.parametrize("name", ["ram", "disk", "policy", "timeout", "trace"])
def test_a_url_in_the_wrong_setting_is_not_quoted_either(name):
    with pytest.raises(SettingsError) as caught:
        load_settings(**{name: "valkey://:s3cret@host"})
    assert "s3cr" not in str(caught.value)


def test_the_variable_takes_a_url_and_the_keyword_can_turn_it_off(monkeypatch):
    monkeypatch.setenv("KVKEEP_POOL", " REDISS://ann:p%25w@[::1],b:7000/3 ")
    url = load_settings().pool
    assert (repr(url), url.user, url.password, url.database) == ("rediss://[::1]:6379,b:7000", "ann", b"p%w", 3)
    assert load_settings(pool="off").pool is None


def test_only_a_percent_sign_is_special_in_an_option():
    url = load_settings(pool="valkey://[127.0.0.1],Other:1?ttl=2m&password_file=/a+b #[c]?%40").pool
    assert (repr(url), url.options) == ("valkey://127.0.0.1:6379,Other:1", {"ttl": 120, "password_file": "/a+b #[c]?@"})


@pytest.mark.slow
@pytest.mark.parametrize(("module", "extra"), [("redis", "valkey"), ("mooncake", "mooncake-cpu")])
def test_a_missing_client_names_its_extra(module, extra):
    code = f"""
        import sys, kvkeep
        class Absent:
            def find_spec(self, name, *_):
                if name == "{module}":
                    raise ModuleNotFoundError(name=name)
        sys.meta_path.insert(0, Absent())
        try:
            kvkeep.Store(disk="off", pool="{extra.removesuffix("-cpu")}://127.0.0.1:{free_port()}")
        except ModuleNotFoundError as error:
            print(error)
    """
    assert f'pip install ".[{extra}]"' in run_python(code)[0]
