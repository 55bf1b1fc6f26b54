"""The campaign on S3 and on a shared folder: their own faults, and a worker's access to them."""

import contextlib
import mmap
import os
import shutil
import tempfile
import threading
import time
from collections import deque
from functools import partial
from pathlib import Path

from kvkeep.tiers.objects.storage import ROOT, name_of, path_of
from kvkeep.tiers.objects.tier import ObjectTier
from tests.chaos.damage import TO_RECORDS
from tests.support.s3_proxy import Proxy
from tests.support.seaweed import Seaweed, s3_url

S3_FAULTS = {"throttled request": "throttled", "expired credentials": "expired", "cut-off body": "cut"}
"""With their names in the proxy."""


class Bucket(Seaweed):
    def __init__(self):
        super().__init__()
        self.url = s3_url(self.port, "chaos")

    def takes_writes(self):
        """Asked in a child, since obstore would not work in the workers once their parent has used it."""
        if not (pid := os.fork()):
            os._exit(not super().takes_writes())
        return os.waitpid(pid, 0)[1] == 0


class Mount(tempfile.TemporaryDirectory):
    """A folder that behaves as a server does. While it is frozen, the stores' system calls on it do not return."""

    def __init__(self):
        super().__init__(prefix="kvkeep-chaos-pool-", ignore_cleanup_errors=True)
        self.url, self.root = Path(self.name).as_uri(), f"{self.name}/{ROOT}"
        self._is_frozen = mmap.mmap(-1, 1)

    def __enter__(self):
        return self

    def freeze(self):
        self._is_frozen[0] = True

    def thaw(self):
        self._is_frozen[0] = False

    def kill(self):
        shutil.rmtree(self.root, ignore_errors=True)

    def start(self):
        time.sleep(0.05)

    def call(self, real, file, *arguments, **options):
        """Stands in for a function of `os` that takes a path or a descriptor."""
        while self._is_frozen[0] and threading.current_thread() is not threading.main_thread():
            if not os.path.realpath(f"/proc/self/fd/{file}" if isinstance(file, int) else file).startswith(self.root):
                break
            time.sleep(0.01)
        return real(file, *arguments, **options)


class _ObjectAccess:
    tier = ObjectTier

    def __init__(self, random):
        self._random = random

    @staticmethod
    def name(header):
        return name_of(header.part, header.keys[-1])

    def arm(self):
        pass

    def hang_up(self):
        pass


class MountAccess(_ObjectAccess):
    """The faults of `SystemCalls` reach a shared folder as they do the disk."""

    def __init__(self, mount, tally, random):
        super().__init__(random)
        self.url, self._root = mount.url, mount.root
        for name in ("open", "fstat", "pread", "preadv", "pwritev", "rename", "unlink"):
            setattr(os, name, partial(mount.call, getattr(os, name)))

    def harm(self, name, other):
        own, other = (f"{self._root}/{path_of(each)}" for each in (name, other))
        return self._random.choice(list(TO_RECORDS.values()))(own, self._random, other)


class BucketAccess(_ObjectAccess):
    """Each worker's stores go through a proxy of its own, which springs its traps."""

    def __init__(self, bucket, tally, random):
        super().__init__(random)
        self._bucket, self._tally, self._client = bucket, tally, None
        self._armed = []
        self._proxy = Proxy(bucket.port, "chaos")
        self._proxy.fault, self._proxy.requests = self._spring, deque(maxlen=0)
        self.url = self._proxy.url

    def arm(self):
        """Sets traps for the next requests. A long run of them outlasts the client's retries."""
        kind = self._random.choices([None, *S3_FAULTS], [60, 10, 1, 10])[0]
        self._armed = [kind] * self._random.choice([1, 1, 2, 3, 30]) if kind else []

    def harm(self, name, other):
        """A damaged object keeps its metadata, as it would if its bytes rotted."""
        from obstore.exceptions import BaseError

        client = self._client = self._client or self._bucket.client(f"chaos/{ROOT}")
        harm = self._random.choice(["flip", "flip", "cut", "delete"] + ["swap"] * (name != other))
        try:
            reply = client.get(path_of(other if harm == "swap" else name))
            attributes, value = reply.attributes, bytearray(reply.bytes())
            if harm == "flip":
                value[self._random.randrange(len(value))] ^= 1 << self._random.randrange(8)
            elif harm == "cut":
                del value[max(self._random.randrange(len(value)), 1) :]
            client.delete(path_of(name)) if harm == "delete" else client.put(
                path_of(name), value, attributes=attributes
            )
        except (BaseError, OSError):
            return False
        return True

    def hang_up(self):
        self._armed, self._client = [], None

    def _spring(self, method, _):
        with contextlib.suppress(IndexError):
            if self._armed[-1] != "cut-off body" or method in ("GET", "PUT"):
                self._tally.fault(kind := self._armed.pop(), True)
                return S3_FAULTS[kind]
        return None
