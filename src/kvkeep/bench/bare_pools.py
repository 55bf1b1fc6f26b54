"""Each pool's own limit: its bare client moving record-sized values, with no checksum, lookup or device."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from kvkeep.bench.hop import rate
from kvkeep.bench.workload import random_bytes
from kvkeep.core.keys import Keys
from kvkeep.host.filesystems import nearest_existing
from kvkeep.host.pool_url import PoolUrl
from kvkeep.settings import load_settings
from kvkeep.tiers.base import Pages
from kvkeep.tiers.disk.direct import read_into, write_all
from kvkeep.tiers.objects.storage import ROOT
from kvkeep.tiers.remote.opening import open_pool

_MOST_THREADS = 32


class Bare:
    """`url` is a part of the pool that nobody else uses, and `tier` is open on it. `write` and `read` return GB/s."""

    name: str
    target = 0.8
    thread_counts: tuple[int, ...] = (1, 2, 4)

    def __init__(self, url: PoolUrl, tier: Any, threads: ThreadPoolExecutor, size: int, record: int) -> None:
        self.url, self._tier, self._threads, self._size = url, tier, threads, size
        noise = random_bytes(size)[:size]
        self._values = [noise[at : at + record] for at in range(0, size, record)]
        self._names = [self._name(number) for number in range(len(self._values))]

    def write(self, threads: int) -> float:
        self.clear()  # A pool may skip a value that it has.
        return self._rate(self._put, threads)

    def read(self, threads: int) -> float:
        return self._rate(self._get, threads)

    def clear(self, keys: Keys | None = None) -> None:
        """Delete the bare values, and what a store has saved under these keys."""
        raise NotImplementedError

    def _name(self, number: int) -> str:
        return f"bare-{number}"

    def _rate(self, move: Callable[[slice], None], threads: int) -> float:
        shares = [slice(at, None, threads) for at in range(threads)]
        return rate(self._size, lambda: list(self._threads.map(move, shares)))

    def _put(self, share: slice) -> None:
        raise NotImplementedError

    def _get(self, share: slice) -> None:
        raise NotImplementedError


class _Valkey(Bare):
    name = "bare SET and GET on sockets"
    target = 0.6

    def clear(self, keys: Keys | None = None) -> None:
        if keys is not None:
            self._tier.remove(Pages("0", keys.chain))
        self._tier.backend.delete(self._names)

    def _name(self, number: int) -> str:
        return f"{self.url.key_prefix}:{number}"

    def _put(self, share: slice) -> None:
        for name, value in zip(self._names[share], self._values[share], strict=True):
            self._tier.backend.put(name, b"", value)

    def _get(self, share: slice) -> None:
        for name, value in zip(self._names[share], self._values[share], strict=True):
            self._tier.backend.get_into(name, value)


class _Mooncake(_Valkey):
    name = "Mooncake's own batch calls"
    target = 0.8

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tier.backend.register(self._values[0])
        self._client = self._tier.backend.client

    def _put(self, share: slice) -> None:
        self._call(self._client.batch_put_from, share)

    def _get(self, share: slice) -> None:
        self._call(self._client.batch_get_into, share)

    def _call(self, call: Callable[..., list[int]], share: slice) -> None:
        values = self._values[share]
        codes = call(self._names[share], [value.ctypes.data for value in values], list(map(len, values)))
        if min(codes, default=0) < 0:
            raise OSError(f"Mooncake's error {min(codes)}")


class _Objects(Bare):
    def clear(self, keys: Keys | None = None) -> None:
        storage = self._tier.storage
        list(self._threads.map(storage.delete, [each.path for each in storage.list()]))


class _S3(_Objects):
    name = "obstore's own put and get"
    thread_counts = (4, _MOST_THREADS)

    def _put(self, share: slice) -> None:
        for name, value in zip(self._names[share], self._values[share], strict=True):
            with self._tier.storage.request(writes=True) as client:
                client.put(name, value.data, use_multipart=False)

    def _get(self, share: slice) -> None:
        for name in self._names[share]:
            with self._tier.storage.request() as client:
                client.get(name).bytes()


class _Folder(_Objects):
    name = "bare writes and reads of files"
    thread_counts = (1, 4, 16)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        Path(self.url.path, ROOT).mkdir()

    def _name(self, number: int) -> str:
        return f"{self.url.path}/{ROOT}/bare-{number}"

    def _put(self, share: slice) -> None:
        for name, value in zip(self._names[share], self._values[share], strict=True):
            with open(name, "xb", buffering=0) as file:
                write_all(file.fileno(), [value])

    def _get(self, share: slice) -> None:
        for name, value in zip(self._names[share], self._values[share], strict=True):
            with open(name, "rb", buffering=0) as file:
                read_into(file.fileno(), value)


_KINDS: dict[str, type[Bare]] = {"mooncake": _Mooncake, "s3": _S3, "file": _Folder}


@contextmanager
def open_bare(url: PoolUrl, size: int, record: int) -> Iterator[Bare]:
    """The bare client for `size` bytes in values of `record` bytes, under a prefix or in a folder of its own."""
    own = f"bench-{os.urandom(4).hex()}"
    with ExitStack() as stack:
        if url.scheme == "file":
            scratch = tempfile.TemporaryDirectory(prefix="kvkeep-bench-", dir=nearest_existing(Path(url.path)))
            url = dataclasses.replace(url, path=stack.enter_context(scratch))
        elif url.scheme == "s3":
            url = dataclasses.replace(url, path=f"{url.path}/{own}".lstrip("/"))
        else:
            url = dataclasses.replace(url, options={**url.options, "prefix": f"{url.key_prefix}:{own}"})
        tier = open_pool(load_settings(pool=url, timeout=20))
        assert tier is not None
        stack.enter_context(closing(tier))
        if tier.is_degraded:
            raise OSError("it does not answer")
        threads = stack.enter_context(ThreadPoolExecutor(_MOST_THREADS))
        yield _KINDS.get(url.scheme, _Valkey)(url, tier, threads, size, record)
