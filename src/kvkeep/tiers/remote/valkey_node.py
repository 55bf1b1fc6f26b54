"""One Valkey or Redis server: its connections, and whether it is down."""

# mypy: allow-untyped-calls

import contextlib
import errno
import ssl
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import redis
from redis import AuthenticationError, InvalidResponse, OutOfMemoryError, RedisError, ResponseError
from redis.exceptions import NoPermissionError

from kvkeep.errors import SettingsError
from kvkeep.host.pool_url import Address, PoolUrl
from kvkeep.tiers.health import RestingError
from kvkeep.tiers.remote.backend import RefusedError
from kvkeep.tiers.remote.valkey_connection import NAME_MISMATCHES, Connection, TlsConnection


class Node:
    """A server and its pool of connections. After a failure, all but `ping` fail at once until a ping succeeds."""

    def __init__(self, address: Address, url: PoolUrl, patience: float, hostname: str = "") -> None:
        """Its certificate must be for its address, for the `hostname` that its cluster gives it, or for a URL's host.

        Managed clusters announce IP addresses, and give all nodes a certificate for the name that their users know.
        """
        self.address = address
        self._names = list(dict.fromkeys(filter(None, [address.host, hostname, *(host for host, _ in url.servers)])))
        self._patience = patience
        self._url = url
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._is_down = True
        self._is_closed = False

    def ping(self) -> None:
        with self.connection(probing=True) as connection:
            connection.send_command("PING")
            connection.read_response()
        self._is_down = False

    def ask(self, *command: str) -> Any:
        """One command's reply, or the server's ResponseError in its place."""
        with self.connection() as connection:
            connection.send_command(*command)
            return connection.replies(1)[0]

    @contextlib.contextmanager
    def connection(self, *, probing: bool = False) -> Iterator[Connection]:
        """A connection with no replies pending. If the block fails, it is closed, since some may be pending then."""
        if self._is_closed or (self._is_down and not probing):
            raise RestingError(f"{self.address} is down")
        connection, is_clean = self._take(), False
        try:
            connection.connect()
            yield connection
            is_clean = True
        except ResponseError as error:
            if probing and "db index" in str(error).lower():
                raise RefusedError(f"{self.address} has no database {self._url.database}") from None
            if probing and "cluster mode" in str(error).lower():
                raise RefusedError(f"{self.address} is a cluster, which has only database 0") from None
            raise (self._fault(error) if probing else refusal(error)) from None
        except (RedisError, OSError) as error:
            raise self._fault(error) from None
        finally:
            with self._lock:
                self._busy.discard(connection)
                if is_clean and not connection.is_interrupted:
                    self._idle.append(connection)
                else:
                    connection.disconnect()

    def close(self) -> None:
        self._is_closed = True
        self._hang_up()

    def _hang_up(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().disconnect()
            for connection in self._busy:  # Their threads wake up, and close them.
                connection.interrupt()

    def _take(self) -> Connection:
        with self._lock:
            connection = self._idle.pop() if self._idle else None
        if connection is not None:
            try:
                is_stale = connection.can_read()
            except RedisError:
                is_stale = True
            if is_stale:  # The server has closed it, as one does that restarts.
                connection.disconnect()
        else:
            connection = _connection(self.address, self._url, self._patience, self._names)
        with self._lock:
            self._busy.add(connection)
            if self._is_closed:
                connection.interrupt()
        return connection

    def _fault(self, error: Exception) -> OSError:
        """Mark the server as down and explain why, without its own words where they could quote a password."""
        self._is_down = True
        self._hang_up()  # After a failover behind one address, each of them would stay silent until its timeout.
        cause = error.__cause__ or error.__context__
        if isinstance(error, AuthenticationError):
            given = self._url.password or "password_file" in self._url.options
            problem = "refuses the user or the password" if given else "wants a password"
            return RefusedError(f"{self.address} {problem}. Example: valkey://:PASSWORD@host:6379")
        if isinstance(cause, ssl.SSLCertVerificationError):
            hint = "Name its authority's file, as in valkeys://host?ssl_ca_certs=ca.pem"
            if cause.verify_code in NAME_MISMATCHES:
                hint = f"It must be for {' or '.join(self._names)}, so give the URL a host name that it covers"
            reason = cause.verify_message.rstrip(".")
            return RefusedError(f"the certificate of {self.address} is not trusted: {reason}. {hint}")
        if self._url.uses_tls and isinstance(cause, ssl.SSLError | ConnectionResetError | BrokenPipeError):
            is_alert = "ALERT" in str(getattr(cause, "reason", ""))  # The server's reset can overtake its alert.
            text = f"{self.address} ends the TLS session; if it wants a certificate, give ssl_certfile and ssl_keyfile"
            return RefusedError(text) if is_alert else ConnectionError(text)
        if isinstance(error, NoPermissionError):
            return RefusedError(f"{self.address} does not let this user PING or SELECT")
        if isinstance(error, InvalidResponse) or is_unknown(error):
            return RefusedError(f"{self.address} is not a Valkey or Redis server, or wants TLS (valkeys://)")
        if isinstance(error, ResponseError):
            return OSError(f"{self.address} refuses a new connection ({type(error).__name__})")
        if isinstance(error, redis.TimeoutError | TimeoutError | BlockingIOError):
            hint = ", or speaks no TLS" if self._url.uses_tls else ""
            return TimeoutError(f"{self.address} does not answer{hint}")
        reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else str(error).rstrip(".")
        is_cut = isinstance(cause, ConnectionResetError) or "closed by server" in reason
        hint = "; if it wants TLS, use valkeys://" if is_cut and not self._url.uses_tls else ""
        return ConnectionError(f"cannot reach {self.address} ({reason}{hint})")


def refusal(error: ResponseError) -> OSError:
    """The fault to report for a command that the server refused."""
    if isinstance(error, OutOfMemoryError):
        return OSError(errno.ENOMEM, "the pool is full and evicts nothing; set its maxmemory-policy to allkeys-lru")
    return OSError(f"the server answered: {error}")


def worst(problems: Iterable[OSError]) -> OSError:
    """Of several servers' faults, the one to report: a refusal, if there is any."""
    return max(problems, key=lambda problem: isinstance(problem, RefusedError))


def is_unknown(reply: object) -> bool:
    """Whether a reply says that the server has no such command."""
    return isinstance(reply, ResponseError) and "unknown command" in str(reply)


def text_of(reply: object) -> str:
    return reply.decode(errors="replace") if isinstance(reply, bytes) else ""


def check_files(url: PoolUrl) -> None:
    """Raise a SettingsError if a file that the URL names is unreadable, or is no valid certificate or key."""
    files = _files(url)
    for option, path in files.items():
        try:
            path.open("rb").close()
        except OSError as error:
            raise SettingsError(f"pool: its {option} cannot be read ({error.strerror})") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if "ssl_ca_certs" in files:
            context.load_verify_locations(files["ssl_ca_certs"])
        if "ssl_certfile" in files:
            context.load_cert_chain(files["ssl_certfile"], files.get("ssl_keyfile"), password="")
    except ssl.SSLError:
        raise SettingsError("pool: its ssl files must be PEM certificates, and their key with no passphrase") from None


def _files(url: PoolUrl) -> dict[str, Path]:
    return {name: Path(path).expanduser() for name, path in url.options.items() if name.endswith(("file", "certs"))}


def _connection(address: Address, url: PoolUrl, patience: float, names: list[str]) -> Connection:
    """Make a connection. The URL's files are read each time, so that passwords and certificates can be rotated."""
    files = _files(url)
    password = files.pop("password_file").read_bytes().rstrip(b"\r\n") if "password_file" in files else url.password
    kind = partial(TlsConnection, names) if url.uses_tls else Connection
    return kind(
        patience,
        host=address.host,
        port=address.port,
        db=url.database,
        username=url.user or None,
        password=password or None,
        protocol=2,  # With no pushed messages, a reply can be read straight from the socket.
        driver_info=None,
        **{name: str(path) for name, path in files.items() if name.startswith("ssl_")},
    )
