"""An HTTP proxy on loopback in front of an S3 server. It notes requests, delays them, and answers some with faults."""

import contextlib
import fcntl
import os
import re
import socket
import threading
import time

from tests.support.seaweed import s3_url

ERRORS = {"throttled": (503, "SlowDown"), "expired": (400, "ExpiredToken"), "denied": (403, "AccessDenied")}


class Proxy:
    """`fault(method, head)` may wait, and may return a key of `ERRORS`, or "cut" to break a body off halfway."""

    def __init__(self, server_port, prefix, port=0):
        self.delay = 0
        """Seconds added to each request."""
        self.fault = lambda method, head: None
        self.requests = []
        """The method and the target of each."""
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", port), backlog=1024)
        self._links = {self._listener}
        self.port = self._listener.getsockname()[1]
        self.url = s3_url(self.port, prefix)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for link in list(self._links):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        self._links.add(client)
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self._server_port)) as server:
            for link in (client, server):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self._relay(client, server):
                pass
        self._links.discard(client)

    def _relay(self, client, server):
        """One request and its reply. Returns whether the connection goes on."""
        head = _read_head(client)
        method, target, _ = head.decode().split(" ", 2)
        self.requests.append((method, target))
        fault = self.fault(method, head)
        time.sleep(self.delay)
        if fault in ERRORS:
            client.recv(_length(head), socket.MSG_WAITALL)
            client.sendall(_error(*ERRORS[fault], method, head))
            return True
        server.sendall(head)
        if not _pass_body(client, server, _length(head), fault == "cut"):
            return False
        client.sendall(reply := _read_head(server))
        if re.search(rb"(?im)^transfer-encoding: chunked", reply):  # A listing.
            body = b""
            while not body.endswith(b"0\r\n\r\n") and (data := server.recv(1 << 16)):
                body += data
            client.sendall(body)
        return method == "HEAD" or _pass_body(server, client, _length(reply), fault == "cut")


def _read_head(link):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (seen := link.recv(8192, socket.MSG_PEEK)):
            raise ConnectionResetError
        end = (head + seen).find(b"\r\n\r\n")
        head += link.recv(len(seen) if end < 0 else end + 4 - len(head))
    return head


def _length(head):
    match = re.search(rb"(?im)^content-length: (\d+)", head)
    return int(match[1]) if match else 0


def _pass_body(source, sink, size, is_cut):
    """The kernel moves the bytes, so that a benchmark does not measure the proxy."""
    if not size:
        return True
    left, (out, into) = size // 2 if is_cut else size, os.pipe()
    try:
        with contextlib.suppress(OSError):
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, min(size, 1 << 20))
        while left and (count := os.splice(source.fileno(), into, left)):
            left -= count
            while count:
                count -= os.splice(out, sink.fileno(), count)
    finally:
        os.close(out)
        os.close(into)
    return not left and not is_cut


def _error(status, code, method, head):
    """As S3 does, it quotes the request's credentials."""
    body = b"<Error><Code>%b</Code><Message>%b</Message></Error>" % (code.encode(), head)
    return b"HTTP/1.1 %d Error\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), b"" if method == "HEAD" else body)
