"""Parse the `pool` setting. No message repeats any of its text, since a mistyped URL can have its password anywhere."""

import difflib
import ipaddress
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, unquote_to_bytes, urlsplit

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from kvkeep.core.durations import parse_duration
from kvkeep.host.sizes import parse_size

_PORTS = {"valkey": 6379, "valkeys": 6379, "redis": 6379, "rediss": 6379, "mooncake": 50051}
OBJECT_SCHEMES = "s3", "file"
_HOST_NAME = re.compile(r"\w[\w-]{0,62}(?:\.\w[\w-]{0,62})*\.?", re.ASCII)
_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::(\d{1,5}))?", re.ASCII | re.I)
"""`urlsplit` reads one server only, does not check its name, and refuses an IPv4 address in brackets."""


class Address(NamedTuple):
    """A server's host and port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, repr=False)
class PoolUrl:
    """A parsed pool URL. It prints as its scheme and place alone, so that no password reaches a log."""

    text: str
    scheme: str
    servers: tuple[Address, ...]
    user: str = ""
    password: bytes = b""
    database: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    bucket: str = ""
    path: str = ""
    """The prefix in an S3 bucket, with no slash at either end, or the folder of a `file` pool."""

    @property
    def uses_tls(self) -> bool:
        return self.scheme in ("valkeys", "rediss")

    @property
    def key_prefix(self) -> str:
        """What starts every key in Valkey or Mooncake."""
        return str(self.options.get("prefix", "kvkeep"))

    def __repr__(self) -> str:
        if self.scheme in OBJECT_SCHEMES:
            return f"{self.scheme}://{self.bucket}/{quote(self.path.lstrip('/'))}"
        return f"{self.scheme}://{','.join(map(str, self.servers))}"


def _seconds(text: str) -> int:
    seconds = parse_duration(text)
    return math.ceil(seconds) if 0 < seconds < 1e14 else 0


_Path = Annotated[str | None, Field(pattern=r"^[^\x00]+$", description="a file's path")]
_Word = Annotated[str | None, Field(pattern=r"^[!-~]+$", description="one word")]


class _S3Options(BaseModel, defer_build=True):
    endpoint: str = Field(
        "",
        pattern=r"^(?i:https?)://([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?(/[\w.~/-]*)?$",
        description="a URL such as https://HOST:PORT, with no credentials",
    )
    region: str = Field("", pattern=r"^[\w-]{1,64}$", description="a name such as eu-west-1")


class _Options(BaseModel, defer_build=True):
    """What may follow a URL's `?`. Each description completes the sentence "it must be"."""

    prefix: str = Field("", pattern=r"^[A-Za-z0-9_.:/-]{1,128}$", description="up to 128 letters, digits and . : / - _")


class _ValkeyOptions(_Options):
    ttl: Annotated[int, BeforeValidator(_seconds)] = Field(
        0, gt=0, description="a time such as 3600, 90s, 30m, 12h or 7d"
    )
    password_file: _Path = None
    master: _Word = None
    sentinel_user: _Word = None
    sentinel_password_file: _Path = None
    ssl_ca_certs: _Path = None
    ssl_certfile: _Path = None
    ssl_keyfile: _Path = None


class _MooncakeOptions(_Options):
    protocol: Literal["tcp", "rdma"] = Field("tcp", description="tcp or rdma")
    devices: _Word = None
    local_host: _Word = None
    metadata: _Word = None
    metrics_port: int = Field(0, gt=0, lt=1 << 16, description="a port from 1 to 65535")
    segment_size: Annotated[int, BeforeValidator(parse_size)] = Field(0, description="a size such as 16GiB")


def without_passwords(text: str) -> str:
    """Hide the credentials of any URL in a message that quotes the user's input."""
    return re.sub(r"://(?!:PASSWORD@).*@", "://...@", text, flags=re.DOTALL)


def parse_pool_url(text: object) -> PoolUrl:
    """Parse a pool URL, or raise a ValueError that names the mistake.

    All before the last `@` is credentials, unlike in `urlsplit`, so a password may hold an unescaped `/`, `?` or `#`.
    """
    if not isinstance(text, str) or not text.strip().isprintable():
        raise ValueError("it must be a URL, with no control characters")
    scheme, _, rest = text.strip().partition("://")
    scheme = scheme.lower()
    if scheme in OBJECT_SCHEMES:
        return (_s3_url if scheme == "s3" else _file_url)(text.strip(), rest)
    if scheme not in _PORTS:
        raise ValueError(f"it must start with {', '.join(name + '://' for name in (*_PORTS, *OBJECT_SCHEMES))}")
    credentials, _, rest = rest.rpartition("@")
    if re.search(r"[?&]\w+=", credentials):
        raise ValueError(
            "it has an option before an @. Write @ as %40 in an option, and ? and & as %3F and %26 in a password"
        )
    user, colon, password = credentials.partition(":")
    if not colon and not re.search("[?&]password_file=", rest):  # As valkey-cli reads it.
        user, password = "", user
    parts = urlsplit("//" + quote(rest, safe="/?&="))  # Quoted once more, so that #, + and brackets pass as they are.
    database = parts.path.removeprefix("/")
    if not re.fullmatch(r"[0-9]{0,9}", database):
        raise ValueError("only a database's number can follow the server and a slash")
    servers = tuple(_address(host, _PORTS[scheme]) for host in unquote(parts.netloc).split(","))
    if scheme == "mooncake" and (credentials or database or len(servers) > 1):
        raise ValueError("Mooncake takes one master, and no password or database")
    options = _options(parts.query, _MooncakeOptions if scheme == "mooncake" else _ValkeyOptions)
    url = PoolUrl(text.strip(), scheme, servers, unquote(user), unquote_to_bytes(password), int(database or 0), options)
    if not url.uses_tls and any(name.startswith("ssl_") for name in options):
        raise ValueError("the ssl options need valkeys:// or rediss://")
    if password and "password_file" in options:
        raise ValueError("it has both a password and a password_file")
    if "sentinel_user" in options and "sentinel_password_file" not in options:
        raise ValueError("its sentinel_user needs a sentinel_password_file")
    return url


def _s3_url(text: str, rest: str) -> PoolUrl:
    if "@" in rest:
        raise ValueError("an S3 URL holds no credentials. They come from AWS_ACCESS_KEY_ID and the other AWS sources")
    place, _, query = rest.partition("?")
    bucket, _, prefix = place.partition("/")
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{1,254}", bucket, re.ASCII):
        raise ValueError("s3:// must be followed by a bucket's name. Another vendor's address goes in ?endpoint=URL")
    steps = list(filter(None, unquote(prefix).split("/")))
    if len(prefix) > 512 or not all(re.fullmatch(r"(?!\.+$)[\w.=-]+", step, re.ASCII) for step in steps):
        raise ValueError("the prefix after the bucket must be up to 512 letters, digits and . = / - _")
    options = _options(quote(query, safe="&="), _S3Options)
    if "endpoint" in options:
        _address(options["endpoint"].split("/")[2], 443)
    return PoolUrl(text, "s3", (), options=options, bucket=bucket, path="/".join(steps))


def _file_url(text: str, rest: str) -> PoolUrl:
    host, slash, folder = rest.partition("/")
    if host.lower() not in ("", "localhost") or not slash:
        raise ValueError("a folder's URL has three slashes and the whole path, as in file:///mnt/shared/kv")
    if "?" in folder:
        raise ValueError("a folder's URL takes no options. Write a ? in its name as %3F")
    if not folder.strip("/") or not unquote(folder).isprintable():
        raise ValueError("it must name a folder below the root, with no control characters")
    return PoolUrl(text, "file", (), path="/" + unquote(folder).strip("/"))


def _address(text: str, default_port: int) -> Address:
    match = _ADDRESS.fullmatch(text)
    port = int(match[3] or default_port) if match else 0
    if match is None or not _is_host(match[1] or match[2]) or not 0 < port < 1 << 16:
        raise ValueError("a server must be HOST or HOST:PORT, with a port from 1 to 65535")
    return Address(match[1] or match[2], port)


def _is_host(text: str) -> bool:
    try:
        return bool(_HOST_NAME.fullmatch(text) or ipaddress.IPv6Address(text))
    except ValueError:
        return False


def _options(query: str, model: type[BaseModel]) -> dict[str, Any]:
    """The options that the URL gives, checked and converted."""
    given: dict[str, str] = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name not in model.model_fields:
            nearest = difflib.get_close_matches(name[:100], model.model_fields, n=1, cutoff=0)[0]
            raise ValueError(f"it has an option that this kind of pool lacks. The nearest is {nearest}")
        if name in given:
            raise ValueError(f"it has the option {name} twice")
        given[name] = unquote(value)
    try:
        return model.model_validate(given).model_dump(exclude_unset=True)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise ValueError(f"its option {name} must be {model.model_fields[name].description}") from None
