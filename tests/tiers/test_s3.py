"""The S3 pool's URLs, credentials and faults, on a real server behind a proxy."""

import http.server
import itertools
import json
import logging
import os
import re
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from kvkeep import SettingsError, operations
from kvkeep.settings import load_settings
from kvkeep.tiers.objects.s3 import S3
from tests.support.engine import LARGE, Engine, sequence
from tests.support.faults import eventually
from tests.support.object_pools import open_store
from tests.support.s3_proxy import Proxy
from tests.support.seaweed import KEY_ID, SECRET, s3_url
from tests.support.servers import free_port

TOKENS = sequence(65)
slow = pytest.mark.slow


@pytest.fixture
def engine():
    return Engine(LARGE)


@pytest.fixture(autouse=True)
def _quick_recovery(monkeypatch):
    for target in ("remote.monitor._CHECK_SECONDS", "health._FIRST_REST", "health._LONGEST_REST"):
        monkeypatch.setattr(f"kvkeep.tiers.{target}", 0.02)


@pytest.fixture
def no_keys(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def hits_return(engine, store):
    def hit():
        engine.save(store, TOKENS)
        return engine.fetch(store, TOKENS) == 64

    eventually(hit)


def pool_findings(url):
    return [(each.level, f"{each.detail} {each.fix}") for each in operations.doctor(pool=url) if each.name == "pool"]


@pytest.mark.parametrize(
    ("text", "printed", "options"),
    [
        ("s3://kept", "s3://kept/", {}),
        (" S3://kept//a/b/ ", "s3://kept/a/b", {}),
        (
            "s3://kept/a?endpoint=http://[::1]:9/&region=auto",
            "s3://kept/a",
            {"endpoint": "http://[::1]:9/", "region": "auto"},
        ),
        ("s3://kept/a?endpoint=https%3A%2F%2Fs3.example", "s3://kept/a", {"endpoint": "https://s3.example"}),
    ],
)
def test_urls_as_people_type_them(text, printed, options):
    url = load_settings(pool=text).pool
    assert (str(url), url.options) == (printed, options)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("s3://id:hush@kept/a", "holds no credentials"),
        ("s3://kept/a?endpoint=http://id:hush@host", "holds no credentials"),
        ("s3://kept/a?endpoint=http://id:hush%40host", "endpoint must be"),
        ("s3://kept/a?secret_access_key=hush", "an option that this kind of pool lacks"),
        ("s3://kept/a?endpoint=host:9000", "endpoint must be"),
        ("s3://host:9000/kept", "endpoint=URL"),
        ("s3:///a", "bucket's name"),
        ("s3://kept/../a", "the prefix"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause_and_without_its_secret(text, cause):
    with pytest.raises(SettingsError, match=cause) as caught:
        load_settings(pool=text)
    assert "hush" not in str(caught.value)


@slow
@pytest.mark.parametrize("source", ["default profile", "named profile", "process"])
def test_credentials_come_from_profiles(s3, no_keys, engine, monkeypatch, tmp_path, source):
    keys = f"aws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "reply").write_text(json.dumps({"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET}))
    (tmp_path / "credentials").write_text(f"[default]\n{keys}" if source == "default profile" else f"[keys]\n{keys}")
    (tmp_path / "config").write_text(
        f"[profile program]\nregion = eu-west-1\ncredential_process = cat {tmp_path}/reply"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    if source != "default profile":
        monkeypatch.setenv("AWS_PROFILE", "program" if source == "process" else "keys")
    heads = []
    s3.fault = lambda method, head: heads.append(head)
    with open_store(s3.url) as store:
        engine.save(store, TOKENS)
        assert engine.fetch(store, TOKENS) == 64
    assert (b"/eu-west-1/s3/" in heads[-1]) == (source == "process")


class Mock(http.server.BaseHTTPRequestHandler):
    """Stands in for STS, with credentials that are about to expire, and for a metadata service that has none."""

    def do_POST(self):
        self.server.asked.append(self.rfile.read(int(self.headers["Content-Length"])))
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 300))
        body = (
            "<R><AssumeRoleWithWebIdentityResult><Credentials>"
            f"<AccessKeyId>{KEY_ID}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>"
            f"<SessionToken>token-{len(self.server.asked)}</SessionToken><Expiration>{expiry}</Expiration>"
            "</Credentials></AssumeRoleWithWebIdentityResult></R>"
        )
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_error(404)

    do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(s3, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Mock) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("AWS_ENDPOINT_URL_STS", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@slow
def test_web_identity_signs_requests_and_is_renewed_before_it_expires(s3, no_keys, mock, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("from-kubernetes")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/kvkeep")
    tokens = set()
    s3.fault = lambda method, head: tokens.update(re.findall(rb"token-\d+", head)) or "expired"
    with open_store(s3.url):
        eventually(lambda: len(tokens) > 1)
    assert b"WebIdentityToken=from-kubernetes" in mock.asked[0]


@slow
def test_with_no_credentials_the_start_fails_and_no_metadata_service_is_asked(s3, no_keys, mock):
    with pytest.raises(SettingsError, match="no AWS credentials"):
        open_store(s3.url)
    assert mock.asked == s3.requests == []


@slow
@pytest.mark.parametrize(
    ("variables", "bucket", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "hush"}, "kept", "403 SignatureDoesNotMatch"),
        ({"AWS_ACCESS_KEY_ID": "hush"}, "kept", "403 InvalidAccessKeyId"),
        ({"AWS_SESSION_TOKEN": "hush\nhush"}, "kept", "a character that no key has"),
        ({"AWS_PROFILE": "absent"}, "kept", r"profile \(absent\) could not be found"),
        ({}, "absent", "the bucket does not exist"),
    ],
)
def test_what_waiting_cannot_mend_fails_the_start_and_the_doctor(s3, monkeypatch, variables, bucket, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    url = s3.url.replace("kept", bucket)
    with pytest.raises(SettingsError, match=cause) as caught:
        open_store(url)
    ((level, text),) = pool_findings(url)
    assert (level, bool(re.search(cause, text))) == ("problem", True)
    assert "hush" not in f"{caught.value} {text}"


@slow
def test_the_doctor_tries_a_write_and_leaves_nothing(s3):
    assert [level for level, _ in pool_findings(s3.url)] == ["ok"]
    assert (s3.count("PUT"), s3.paths()) == (1, [])
    s3.fault = lambda method, head: "denied" if method == "PUT" else None
    assert "s3:PutObject" in dict(pool_findings(s3.url))["warning"]


@slow
def test_credentials_that_may_only_read_go_on_hitting(s3, engine):
    with open_store(s3.url) as store:
        engine.save(store, TOKENS)
        s3.fault = lambda method, head: "denied" if method == "PUT" else None
        engine.save(store, sequence(65, seed=1))
        assert store.stats().dropped_saves
        assert engine.fetch(store, TOKENS) == 64


@slow
def test_expired_credentials_are_a_miss_that_quotes_none_until_the_file_has_new_ones(
    s3, no_keys, engine, monkeypatch, tmp_path, caplog
):
    def write(secret):
        (tmp_path / "new").write_text(f"[default]\naws_access_key_id={KEY_ID}\naws_secret_access_key={secret}\n")
        (tmp_path / "new").rename(tmp_path / "credentials")

    write(SECRET)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    caplog.set_level(logging.DEBUG)
    with open_store(s3.url) as store:
        engine.save(store, TOKENS)
        s3.fault = lambda method, head: "expired"
        assert engine.fetch(store, TOKENS) == 0
        eventually(lambda: "400 ExpiredToken" in caplog.text)
        write("hush")
        s3.fault = lambda method, head: None if "hush" in (tmp_path / "credentials").read_text() else "expired"
        eventually(lambda: "SignatureDoesNotMatch" in caplog.text)
        s3.fault = lambda method, head: None
        write(SECRET)
        hits_return(engine, store)
    assert not re.search(f"{KEY_ID}|{SECRET}|hush|Signature=", caplog.text)


@slow
@pytest.mark.parametrize("fault", ["throttled", "cut"])
def test_a_passing_fault_is_retried_and_a_lasting_one_is_a_miss_that_deletes_nothing(s3, engine, fault):
    with open_store(s3.url) as store:
        engine.save(store, TOKENS)
        records, numbers = s3.paths(), itertools.count()
        s3.fault = lambda method, head: fault if method == "GET" and next(numbers) < 2 else None
        assert engine.fetch(store, TOKENS) == 64
        s3.fault = lambda method, head: fault if method != "HEAD" else None
        assert engine.fetch(store, TOKENS) == 0
        engine.save(store, sequence(17, seed=1))
        assert "io_error" in store.stats().faults
        assert s3.paths() == records
        s3.fault = lambda method, head: None
        hits_return(engine, store)


@slow
@pytest.mark.usefixtures("short_pauses")
def test_a_frozen_service_costs_one_deadline_and_then_nothing(s3, engine):
    thawed = threading.Event()
    with open_store(s3.url, timeout=0.5) as store:
        hits_return(engine, store)
        s3.fault = lambda method, head: thawed.wait(60) and None
        assert [engine.fetch(store, TOKENS) for _ in range(5)] == [0] * 5
        assert store.stats().faults["rested"] >= 4
        thawed.set()
        hits_return(engine, store)


@slow
def test_a_service_that_is_down_at_the_start_is_used_once_it_is_up(s3, seaweed, engine, caplog):
    port = free_port()
    with open_store(s3_url(port, "late")) as store:
        assert "there is no connection" in caplog.text
        assert engine.fetch(store, TOKENS) == 0
        with Proxy(seaweed.port, "late", port):
            hits_return(engine, store)


@slow
def test_an_idle_store_sends_no_request(s3, monkeypatch):
    checks = []
    monkeypatch.setattr(S3, "check", lambda storage, check=S3.check: checks.append(check(storage)))
    with open_store(s3.url):
        eventually(lambda: len(checks) > 3)
    assert len(s3.requests) == 1


@slow
def test_a_fork_of_a_process_that_has_used_s3_is_refused_since_it_would_hang(s3, monkeypatch):
    open_store(s3.url).close()
    monkeypatch.setattr("kvkeep.tiers.objects.s3.os", SimpleNamespace(getpid=os.getppid))
    with pytest.raises(SettingsError, match="spawn"):
        open_store(s3.url)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.delitem(sys.modules, "kvkeep.tiers.objects.s3")
    with pytest.raises(ModuleNotFoundError, match=r"\.\[s3\]"):
        open_store(s3_url(free_port(), "a"))
