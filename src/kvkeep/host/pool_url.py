"""The `pool` setting. No message repeats any of its text, since a mistyped URL can have its password anywhere."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote

from kvkeep.host.sizes import parse_size

_PORTS = {"valkey": 6379, "valkeys": 6379, "redis": 6379, "rediss": 6379, "mooncake": 50051}
_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|(\w[\w-]{0,62}(?:\.\w[\w-]{0,62})*\.?))(?::(\d{1,5}))?", re.ASCII | re.I)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, repr=False)
class PoolUrl:
    """It prints as its scheme and servers alone."""

    text: str
    scheme: str
    servers: tuple[Address, ...]
    user: str = ""
    password: bytes = b""
    database: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def uses_tls(self) -> bool:
        return self.scheme in ("valkeys", "rediss")

    def __repr__(self) -> str:
        return f"{self.scheme}://{','.join(map(str, self.servers))}"


def without_passwords(text: str) -> str:
    """For messages that quote input, where a URL may have ended up by mistake."""
    return re.sub(r"://(?!:PASSWORD@).*@", "://...@", text, flags=re.DOTALL)


def parse_pool_url(text: object) -> PoolUrl:
    """All before the last `@` is credentials, so few passwords need escapes besides `%25` for a percent sign."""
    if not isinstance(text, str) or not text.strip().isprintable():
        raise ValueError("it must be a URL, with no control characters")
    scheme, _, rest = text.strip().partition("://")
    scheme = scheme.lower()
    if scheme not in _PORTS:
        raise ValueError(f"it must start with {', '.join(name + '://' for name in _PORTS)}")
    credentials, _, rest = rest.rpartition("@")
    if re.search(r"[?&]\w+=", credentials):
        raise ValueError(
            "it has an option before an @. Write @ as %40 in an option, and ? and & as %3F and %26 in a password"
        )
    user, colon, password = credentials.partition(":")
    if not colon and "password_file=" not in rest:  # As valkey-cli reads it.
        user, password = "", user
    rest, _, query = rest.partition("?")
    hosts, _, database = rest.partition("/")
    if not re.fullmatch(r"[0-9]{0,9}", database):
        raise ValueError("only a database's number can follow the server and a slash")
    servers = tuple(_address(host, _PORTS[scheme]) for host in hosts.split(","))
    if scheme == "mooncake" and (credentials or database or len(servers) > 1):
        raise ValueError("Mooncake takes one master, and no password or database")
    options = _options(query, _MOONCAKE if scheme == "mooncake" else _VALKEY)
    secret = unquote(password, errors="surrogateescape").encode(errors="surrogateescape")
    url = PoolUrl(text.strip(), scheme, servers, unquote(user), secret, int(database or 0), options)
    if not url.uses_tls and any(name.startswith("ssl_") for name in options):
        raise ValueError("the ssl options need valkeys:// or rediss://")
    if secret and "password_file" in options:
        raise ValueError("it has both a password and a password_file")
    return url


def _address(text: str, default_port: int) -> Address:
    match = _ADDRESS.fullmatch(text)
    port = int(match[3] or default_port) if match else 0
    if match is None or not 0 < port < 1 << 16:
        raise ValueError("a server must be HOST or HOST:PORT, with a port from 1 to 65535")
    return Address(match[1] or match[2], port)


def _options(query: str, known: Mapping[str, Callable[[str], object]]) -> dict[str, object]:
    options: dict[str, object] = {}
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        if name not in known:
            nearest = difflib.get_close_matches(name[:100], known, n=1, cutoff=0)[0]
            raise ValueError(f"it has an option that this kind of pool lacks. The nearest is {nearest}")
        if name in options:
            raise ValueError(f"it has the option {name} twice")
        try:
            options[name] = known[name](unquote(value))
        except ValueError as error:
            raise ValueError(f"its option {name} must be {error}") from None
    return options


def _matching(pattern: str, wanted: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(wanted)
        return text

    return check


def _duration(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9})([smhd]?)", text)
    if match is None or not int(match[1]):
        raise ValueError("a time such as 3600, 90s, 30m, 12h or 7d")
    return int(match[1]) * _SECONDS[match[2]]


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise ValueError("a size such as 16GiB") from None


_prefix = _matching(r"[\w.:/-]{1,128}", "up to 128 letters, digits and . : / - _")
_path = _matching(r"[^\0]+", "a file's path")
_word = _matching(r"[!-~]+", "one word")

_VALKEY: dict[str, Callable[[str], object]] = {
    "prefix": _prefix,
    "ttl": _duration,
    "password_file": _path,
    "ssl_ca_certs": _path,
    "ssl_certfile": _path,
    "ssl_keyfile": _path,
}
_MOONCAKE: dict[str, Callable[[str], object]] = {
    "prefix": _prefix,
    "protocol": _matching("tcp|rdma", "tcp or rdma"),
    "devices": _word,
    "local_host": _word,
    "metadata": _word,
    "segment_size": _size,
}
