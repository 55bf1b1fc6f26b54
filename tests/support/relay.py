"""A TCP relay on loopback that can slow a server's replies, and counts round trips."""

import contextlib
import socket
import threading
import time


class Relay:
    def __init__(self, port):
        self.delay = 0
        """Seconds before each piece of a reply."""
        self.sent = []
        """What clients sent in each round trip."""
        self._port = port
        self._silent = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._links = [self._listener]
        self.url = f"valkey://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self):
        """The connections so far pass nothing more, and new ones work: a failover behind one address."""
        self._silent.update(self._links)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for link in self._links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            link.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                self._links += [client, server]
                trip = []
                threading.Thread(target=self._pump, args=(client, server, trip, False), daemon=True).start()
                threading.Thread(target=self._pump, args=(server, client, trip, True), daemon=True).start()

    def _pump(self, source, sink, trip, is_reply):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and source not in self._silent:
                if is_reply:
                    time.sleep(self.delay)
                    trip.clear()
                else:
                    if not trip:
                        trip.append(bytearray())
                        self.sent.append(trip[0])
                    self.sent[-1].extend(data)
                sink.sendall(data)
