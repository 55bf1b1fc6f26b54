"""The campaign's pool: a real server, and a way to damage its values."""

import contextlib
import os

from kvkeep.host.memory import allocate
from kvkeep.host.pool_url import parse_pool_url
from kvkeep.tiers.record import FORMAT, RecordError
from kvkeep.tiers.remote.opening import open_backend
from kvkeep.tiers.remote.tier import PoolTier
from tests.support import servers

KINDS = ("valkey", "mooncake", "off")


@contextlib.contextmanager
def running(kind):
    """Valkey has room for most of the records, so that it evicts too."""
    if kind == "valkey":
        import kvkeep.tiers.remote.valkey  # noqa: F401  Once, and not in each worker.

        with servers.Valkey(maxmemory="6mb") as server:
            yield server
    elif kind == "mooncake":
        os.environ["MC_LOG_LEVEL"] = "ERROR"
        with servers.loopback_only(), servers.Mooncake(size=32 << 20, lease="100ms") as server:
            yield server
    else:
        yield None


def library_holdings(server):
    """Threads and descriptors that Mooncake's library may keep: a few, and an event loop for each core."""
    loops = (os.cpu_count() or 1) + 4 if isinstance(server, servers.Mooncake) else 0
    return loops, 3 * loops


def watch(tally):
    """Count this process's questions to the pool. Returns a set that gains the name of each record that it reads."""
    asked, read, locate = set(), PoolTier.read, PoolTier.locate
    PoolTier.read = lambda tier, ref, buffer: asked.add(ref.name) or read(tier, ref, buffer)
    PoolTier.locate = lambda tier, runs: tally.add("pool calls") or locate(tier, runs)
    return asked


class Vandal:
    """A second client in a worker."""

    def __init__(self, url, random):
        self._random = random
        self._backend = open_backend(parse_pool_url(url), 2)
        self._buffer = allocate(1 << 16)
        self._is_connected = False

    def harm(self, name, other):
        """Flip, cut, swap or delete a record. Returns whether that happened."""
        own, other = (f"kvkeep:{FORMAT}:r:{each.hex()}" for each in (name, other))
        harm = self._random.choice(["flip", "flip", "cut", "delete"] + ["swap"] * (own != other))
        try:
            if not self._is_connected:
                self._backend.check()
                self._is_connected = True
            value = self._buffer[: self._backend.get_into(other if harm == "swap" else own, self._buffer)]
            if harm == "flip":
                value[self._random.randrange(len(value))] ^= 1 << self._random.randrange(8)
            elif harm == "cut":
                value = value[: max(self._random.randrange(len(value)), 1)]
            self._backend.delete([own])
            if harm != "delete":
                self._backend.put(own, b"", value)
        except (OSError, RecordError) as error:
            self._is_connected = isinstance(error, RecordError)
            return False
        return True

    def close(self):
        self._backend.close()
