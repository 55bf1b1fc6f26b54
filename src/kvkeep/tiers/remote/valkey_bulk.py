"""Move one large value over a redis-py connection, with no copy of it in between.

Python waits on a socket that has a timeout in many short calls, and must win the GIL back after each. Here the
timeout is left to the kernel, so one call moves the whole value. TLS has no such call.
"""

import contextlib
import socket
import ssl
import struct
from collections.abc import Iterator
from typing import Any

from kvkeep.host.memory import Bytes
from kvkeep.tiers.record import RecordError
from kvkeep.tiers.remote.valkey_node import Command

_LONGEST_LINE = 1024


def get_into(connection: Any, name: str, buffer: Bytes, patience: float) -> int | str | None:
    """The value's size, the server's error, or None if there is no such value."""
    connection.send_command("GET", name)
    with _blocking(connection, patience) as (link, whole):
        start = b""
        while b"\r\n" not in start and len(start) < _LONGEST_LINE:
            start += _some(link.recv(_LONGEST_LINE))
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
            done += _some(link.recv_into(view[done:], 0, whole))
        ending = start[size:]
        while len(ending) < 2:
            ending += _some(link.recv(2 - len(ending)))
        return size


def put(connection: Any, name: str, head: bytes, payload: Bytes, options: Command, patience: float) -> None:
    before = b"*%d\r\n%b$%d\r\n" % (3 + len(options), _words(("SET", name)), len(head) + len(payload))
    with _blocking(connection, patience) as (link, _):
        for part in (before + head, payload.data, b"\r\n" + _words(options)):
            link.sendall(part)
    connection.read_response()


def _words(words: Command) -> bytes:
    return "".join(f"${len(text)}\r\n{text}\r\n" for text in map(str, words)).encode()


def _some(received: Any) -> Any:
    if not received:
        raise ConnectionError("the server closed the connection")
    return received


@contextlib.contextmanager
def _blocking(connection: Any, patience: float) -> Iterator[tuple[socket.socket, int]]:
    """The socket, and the flag with which it fills a whole buffer."""
    link = connection._get_socket()
    if isinstance(link, ssl.SSLSocket):
        yield link, 0
        return
    limit = struct.pack("ll", *divmod(int(patience * 1e6), 10**6))
    for direction in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        link.setsockopt(socket.SOL_SOCKET, direction, limit)
    link.settimeout(None)
    yield link, socket.MSG_WAITALL
    link.settimeout(patience)  # After a failure the connection is closed.
