"""Time the hops to and from the pool. Their values have a prefix of their own, and are deleted after each round."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from kvkeep.bench.hop import BenchError, Hop, ThreadSweep, rate, rounds
from kvkeep.bench.workload import Workload, finish_saves, random_bytes
from kvkeep.host.pool_url import PoolUrl
from kvkeep.settings import load_settings
from kvkeep.tiers.base import Pages
from kvkeep.tiers.record import RecordError
from kvkeep.tiers.remote.backend import Backend
from kvkeep.tiers.remote.opening import open_backend, open_pool

LARGEST_SIZE = 256 << 20
"""A pass takes room in a pool that may be serving others."""

_SECONDS = 10
_THREADS = (1, 2, 4)


class _BareValkey:
    """The pool's own limit: record-sized values, with no checksum, pointer or device. Calls return their GB/s."""

    name = "bare SET and GET on sockets"
    target = 0.6

    def __init__(self, backend: Backend, threads: ThreadPoolExecutor, prefix: str, size: int, record: int) -> None:
        self._backend, self._threads, self._size = backend, threads, size
        noise = random_bytes(size)[:size]
        self._values = [noise[at : at + record] for at in range(0, size, record)]
        self.names = [f"{prefix}:{number}" for number in range(len(self._values))]

    def write(self, threads: int) -> float:
        self._backend.delete(self.names)  # A pool skips a value that it has.
        return self._rate(self._put, threads)

    def read(self, threads: int) -> float:
        return self._rate(self._get, threads)

    def _rate(self, move: Callable[[slice], None], threads: int) -> float:
        shares = [slice(at, None, threads) for at in range(threads)]
        return rate(self._size, lambda: list(self._threads.map(move, shares)))

    def _put(self, share: slice) -> None:
        for name, value in zip(self.names[share], self._values[share], strict=True):
            self._backend.put(name, b"", value)

    def _get(self, share: slice) -> None:
        for name, value in zip(self.names[share], self._values[share], strict=True):
            self._backend.get_into(name, value)


class _BareMooncake(_BareValkey):
    name = "Mooncake's own batch calls"
    target = 0.8

    def __init__(self, backend: Any, *others: Any) -> None:
        super().__init__(backend, *others)
        backend.register(self._values[0])
        self._client = backend.client

    def _put(self, share: slice) -> None:
        self._call(self._client.batch_put_from, share)

    def _get(self, share: slice) -> None:
        self._call(self._client.batch_get_into, share)

    def _call(self, call: Callable[..., list[int]], share: slice) -> None:
        values = self._values[share]
        codes = call(self.names[share], [value.ctypes.data for value in values], list(map(len, values)))
        if min(codes, default=0) < 0:
            raise OSError(f"Mooncake's error {min(codes)}")


def check_pool(url: PoolUrl, seconds: float) -> None:
    """Raise a BenchError if the pool is unusable."""
    with closing(open_backend(url, seconds)) as backend, _naming_faults(url):
        backend.check()


def pool_hops(work: Workload, url: PoolUrl, settings: dict[str, Any]) -> list[Hop]:
    """Time writes from the RAM tier to the pool, and reads from the pool into host memory, verified."""
    prefix = f"{url.options.get('prefix', 'kvkeep')}:bench-{os.urandom(4).hex()}"
    url = dataclasses.replace(url, options={**url.options, "prefix": prefix})
    (group,) = work.layout.groups
    record = group.cell_pages(work.layout.chunk_tokens(settings.get("chunk_tokens"))) * group.page_bytes
    tier = open_pool(load_settings(pool=url, timeout=20))
    assert tier is not None
    writes, reads = [], []
    with (
        _naming_faults(url),
        closing(tier),
        work.open_store(sequences=1, pool=url, **settings) as writer,
        work.open_store(sequences=0, pool=url, **settings) as reader,
        ThreadPoolExecutor(max(_THREADS)) as threads,
    ):
        tier.backend.check()
        kind = _BareMooncake if url.scheme == "mooncake" else _BareValkey
        bare = kind(tier.backend, threads, prefix, work.size, record)
        writing, reading = ThreadSweep(bare.write, _THREADS), ThreadSweep(bare.read, _THREADS)
        for _ in rounds(_SECONDS):
            keys = work.new_keys()
            try:
                writing.next_round()
                reading.next_round()
                tier.backend.delete(bare.names)
                writer.wait(work.start_save(writer, keys))  # The writes start when all is in RAM.
                writes.append(rate(work.size, partial(finish_saves, writer)))
                reads.append(rate(work.size, partial(work.load, reader, keys, to_device=False)))
                with work.verifying():
                    work.load(reader, keys)
            finally:
                tier.remove(Pages("0", keys.chain))
                tier.backend.delete(bare.names)
    limit, target = bare.name, bare.target
    return [writing.beside("pool_write", writes, limit, target), reading.beside("pool_read", reads, limit, target)]


@contextmanager
def _naming_faults(url: PoolUrl) -> Iterator[None]:
    try:
        yield
    except (OSError, RecordError) as error:
        raise BenchError(f"cannot measure the pool at {url}: {error}") from None
