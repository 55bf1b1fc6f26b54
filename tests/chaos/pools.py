"""The campaign's pool: a real server, and a way to damage its values."""

import contextlib
import os

import pytest

from kvkeep.host.memory import allocate
from kvkeep.host.pool_url import parse_pool_url
from kvkeep.tiers.record import FORMAT, RecordError
from kvkeep.tiers.remote.opening import open_backend
from kvkeep.tiers.remote.tier import PoolTier
from tests.chaos import object_pools
from tests.chaos.tally import FAULTS
from tests.support import seaweed, servers

KINDS = ("valkey", "mooncake", "s3", "file", "off")


@contextlib.contextmanager
def running(kind):
    """Valkey has room for most of the records, so that it evicts too."""
    if kind == "valkey":
        import kvkeep.tiers.remote.valkey  # Once, and not in each worker.

        with servers.Valkey(maxmemory="6mb") as server:
            yield server
    elif kind == "mooncake":
        os.environ["MC_LOG_LEVEL"] = "ERROR"
        with servers.loopback_only(), servers.Mooncake(size=32 << 20, lease="100ms") as server:
            yield server
    elif kind == "s3":
        import kvkeep.tiers.objects.s3  # noqa: F401

        seaweed.use_dummy_account(pytest.MonkeyPatch())
        with object_pools.Bucket() as server:
            yield server
    elif kind == "file":
        with object_pools.Mount() as mount:
            yield mount
    else:
        yield None


def possible_faults(server):
    """The kinds of fault that a campaign with this pool has."""
    lacking = set() if isinstance(server, object_pools.Bucket) else set(object_pools.S3_FAULTS)
    return [kind for kind in FAULTS if kind not in lacking and (server or "pool" not in kind)]


def library_holdings(server):
    """Threads and descriptors that Mooncake's library or obstore may keep: a few, and an event loop for each core."""
    loops = (os.cpu_count() or 1) + 4 if isinstance(server, servers.Mooncake | object_pools.Bucket) else 0
    return loops, 3 * loops


def lingering(server):
    """Seconds for which a closed store's threads may stay. An upload to a restarting S3 may take 30."""
    return 35 if isinstance(server, object_pools.Bucket) else 5


def access(server, tally, random):
    """A worker's way to the pool. All kinds have the members of `ServerAccess`."""
    kinds = {object_pools.Bucket: object_pools.BucketAccess, object_pools.Mount: object_pools.MountAccess}
    return kinds.get(type(server), ServerAccess)(server, tally, random)


def watch(tally, kind):
    """Count this process's questions to a kind of tier. Returns a set that gains the name of each record read."""
    asked, read, locate = set(), kind.read, kind.locate
    kind.read = lambda tier, ref, *rest: asked.add(ref.name) or read(tier, ref, *rest)
    kind.locate = lambda tier, runs: tally.add("pool calls") or locate(tier, runs)
    return asked


class ServerAccess:
    """Gives a worker's stores their `url`, and damages their records through a second client."""

    tier = PoolTier

    def __init__(self, server, tally, random):
        self.url = server.url if server else "off"
        self._random = random
        self._backend = None
        self._buffer = allocate(1 << 16)
        self._is_connected = False

    @staticmethod
    def name(header):
        return header.name

    def arm(self):
        """Set the traps for one request. Only S3 has any of its own."""

    def harm(self, name, other):
        """Flip, cut, swap or delete a record. Returns whether that happened."""
        own, other = (f"kvkeep:{FORMAT}:r:{each.hex()}" for each in (name, other))
        harm = self._random.choice(["flip", "flip", "cut", "delete"] + ["swap"] * (own != other))
        try:
            if not self._is_connected:
                self._backend = self._backend or open_backend(parse_pool_url(self.url), 2)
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

    def hang_up(self):
        if self._backend:
            self._backend.close()
        self._backend, self._is_connected = None, False
