"""redis-py's connection, extended to move a large value with no copy in between.

Python waits on a socket that has a timeout in many short calls, and must win the GIL back after each. Here the
timeout is left to the kernel, so one call moves the whole value. TLS has no such call.
"""

# mypy: allow-untyped-calls

import contextlib
import socket
import ssl
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import redis

from kvkeep.host.memory import Bytes
from kvkeep.host.sizes import format_size
from kvkeep.tiers.record import RecordError
from kvkeep.tiers.remote.backend import LONGEST_CONNECT

Command = Sequence[str | bytes | int]

NAME_MISMATCHES = 62, 64
"""OpenSSL's codes for a certificate that is for another host name, and for another IP address."""
_LONGEST_LINE = 1024


class Connection(redis.Connection):
    """One connection to a server. `patience` is the seconds for which it waits for a reply."""

    def __init__(self, patience: float, **options: Any) -> None:
        super().__init__(socket_timeout=patience, socket_connect_timeout=min(patience, LONGEST_CONNECT), **options)
        self._patience = patience
        self._link: socket.socket | None = None
        self.is_interrupted = False

    def send_all(self, commands: Sequence[Command]) -> None:
        self.send_packed_command(self.pack_commands(commands))

    def replies(self, count: int) -> list[Any]:
        """Read `count` replies. A command that the server refused has its error in place of a reply."""
        found = []
        for _ in range(count):
            try:
                found.append(self.read_response())
            except redis.ResponseError as error:
                found.append(error.with_traceback(None))
        return found

    def get_into(self, name: str, buffer: Bytes) -> int | str | None:
        """Read a value into `buffer`. Returns its size, the server's error, or None if there is no such value."""
        self.send_command("GET", name)
        with self._blocking() as (link, whole):
            start = b""
            while b"\r\n" not in start and len(start) < _LONGEST_LINE:
                start += _received(link.recv(_LONGEST_LINE))
            line, _, start = start.partition(b"\r\n")
            if line == b"$-1":
                return None
            if line.startswith(b"-"):
                return line[1:].decode(errors="replace")
            if not line.startswith(b"$") or not line[1:].isdigit():
                raise ConnectionError("its reply is malformed")
            size = int(line[1:])
            if size > len(buffer):
                raise RecordError("it is longer than its pointer says")
            view, done = buffer.data[:size], min(len(start), size)
            view[:done] = start[:done]
            while done < size:
                done += _received(link.recv_into(view[done:], 0, whole))
            ending = start[size:]
            while len(ending) < 2:
                ending += _received(link.recv(2 - len(ending)))
            return size

    def put(self, name: str, head: bytes, payload: Bytes, options: Command) -> None:
        """Set a value to `head` followed by `payload`, with SET's `options`."""
        size = len(head) + len(payload)
        before = b"*%d\r\n%b$%d\r\n" % (3 + len(options), _words(("SET", name)), size)
        # A server that refuses the size says so and hangs up at once, so its reply is read even then.
        with self._blocking() as (link, _), contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            for part in (before + head, payload.data, b"\r\n" + _words(options)):
                link.sendall(part)
        try:
            self.read_response()
        except redis.ResponseError as error:
            if "invalid bulk length" not in str(error):
                raise
            raise redis.ResponseError(
                f"a record of {format_size(size)} is over its proto-max-bulk-len. Raise that, or lower chunk_tokens"
            ) from None

    def interrupt(self) -> None:
        """Wake the thread that is waiting on this connection, with an error. It is of no use afterwards."""
        self.is_interrupted = True
        if self._link is not None:
            with contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_RDWR)

    def _connect(self) -> socket.socket:
        """redis-py's hook for subclasses. Nothing can interrupt a TLS handshake, so it gets the shorter timeout."""
        self.socket_timeout = self.socket_connect_timeout
        try:
            link: socket.socket = super()._connect()
        finally:
            self.socket_timeout = self._patience
        link.settimeout(self._patience)
        self._link = link
        if self.is_interrupted:
            self.interrupt()
        return link

    @contextlib.contextmanager
    def _blocking(self) -> Iterator[tuple[socket.socket, int]]:
        """Hand the timeout to the kernel. Yields the socket, and the flag with which it fills a whole buffer."""
        link = self._link
        assert link is not None
        if isinstance(link, ssl.SSLSocket):
            yield link, 0
            return
        limit = struct.pack("ll", *divmod(int(self._patience * 1e6), 10**6))
        for direction in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            link.setsockopt(socket.SOL_SOCKET, direction, limit)
        link.settimeout(None)
        yield link, socket.MSG_WAITALL
        link.settimeout(self._patience)  # After a failure the connection is closed.


class TlsConnection(Connection, redis.SSLConnection):
    """The same, over TLS. The server's certificate must be for one of `names`, and the one that fits is put first."""

    def __init__(self, names: list[str], patience: float, **options: Any) -> None:
        super().__init__(patience, **options)
        self._names, self._name = names, names[0]

    def _connect(self) -> socket.socket:
        names = self._names.copy()
        while True:
            self._name = names.pop(0)
            try:
                link = super()._connect()
            except ssl.SSLCertVerificationError as error:
                if error.verify_code not in NAME_MISMATCHES or not names:
                    raise
            else:
                self._names[:] = dict.fromkeys([self._name, *self._names])
                return link

    def _wrap_socket_with_ssl(self, sock: socket.socket) -> Any:
        """redis-py checks the certificate against `host`, and has no setting for another name."""
        host, self.host = self.host, self._name
        try:
            return super()._wrap_socket_with_ssl(sock)
        finally:
            self.host = host


def _words(words: Command) -> bytes:
    return "".join(f"${len(text)}\r\n{text}\r\n" for text in map(str, words)).encode()


def _received(data: Any) -> Any:
    if not data:
        raise ConnectionError("the server closed the connection")
    return data
