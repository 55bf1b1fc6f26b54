from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvkeep.host.pool_url import parse_pool_url
from tests.fuzz.effort import any_text, edits, fuzz

SAMPLES = [
    "valkey://user:SECRET@a.example:7000,[::1]/3?prefix=kv&ttl=12h",
    "rediss://SECRET@host?ssl_ca_certs=%2Fca.pem",
    "mooncake://master:50051?segment_size=16GiB&protocol=rdma",
]
PIECES = any_text | st.sampled_from([*":/@?&=%[],.#", "%00", "%ff", "://", "99999"])


@fuzz
@given(edits(SAMPLES, PIECES))
def test_any_text_is_a_usable_url_or_a_refusal_that_quotes_none_of_it(text):
    try:
        url, refusal = parse_pool_url(text), ""
    except ValueError as error:
        url, refusal = None, str(error)
    assert "SECRET" not in refusal
    if url is not None:
        assert all(server.host.encode("idna") and 0 < server.port < 1 << 16 for server in url.servers)
        assert parse_pool_url(str(url)).servers == url.servers


@pytest.mark.parametrize("form", ["valkey://{}", "mooncake://{}", "s3://kept?endpoint=http://{}/"])
@pytest.mark.parametrize("server", ["[.::1]", "[:::1]", "[1:2]", "[..]", "a..b", ".a", "a" * 64, "a:0", "a:65536"])
def test_a_server_that_cannot_exist_is_refused(form, server):
    with pytest.raises(ValueError, match="a server must be"):
        parse_pool_url(form.format(server))


@fuzz
@given(st.binary(min_size=1, max_size=20))
def test_any_password_arrives_and_is_not_shown(password):
    url = parse_pool_url(f"valkey://user:{quote(password, safe='@:/?#')}@host")
    assert (url.password, str(url)) == (password, "valkey://host:6379")
