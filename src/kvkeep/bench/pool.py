"""Time the hops to and from the pool. Their values have a prefix of their own, and are deleted after each round."""

import contextlib
import dataclasses
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from kvkeep.bench.hop import BenchError, Hop, rate, rounds
from kvkeep.bench.workload import Workload, finish_saves, random_bytes
from kvkeep.core.keys import Keys
from kvkeep.host.memory import Bytes
from kvkeep.host.pool_url import PoolUrl
from kvkeep.settings import load_settings
from kvkeep.tiers.base import Pages
from kvkeep.tiers.record import RecordError
from kvkeep.tiers.remote.backend import Backend
from kvkeep.tiers.remote.opening import open_pool

LARGEST_SIZE = 256 << 20
"""A pass takes room in a pool that may be serving others."""

_SECONDS = 10
_THREADS = (1, 2, 4)


class _RawValkey:
    """The pool's own limit: record-sized values over the store's sockets, with no checksum, pointer or device."""

    name = "bare SET and GET on sockets"
    target = 0.6

    def __init__(self, backend: Backend, names: list[str], values: list[Bytes]) -> None:
        self._backend = backend
        self._names, self._values = names, values

    def write(self, share: slice) -> None:
        for name, value in zip(self._names[share], self._values[share], strict=True):
            self._backend.put(name, b"", value)

    def read(self, share: slice) -> None:
        for name, value in zip(self._names[share], self._values[share], strict=True):
            self._backend.get_into(name, value)


class _RawMooncake(_RawValkey):
    name = "Mooncake's own batch calls"
    target = 0.8

    def __init__(self, backend: Any, names: list[str], values: list[Bytes]) -> None:
        super().__init__(backend, names, values)
        backend.register(values[0])
        self._client = backend.client

    def write(self, share: slice) -> None:
        self._call(self._client.batch_put_from, share)

    def read(self, share: slice) -> None:
        self._call(self._client.batch_get_into, share)

    def _call(self, call: Callable[..., list[int]], share: slice) -> None:
        values = self._values[share]
        codes = call(self._names[share], [value.ctypes.data for value in values], list(map(len, values)))
        if min(codes, default=0) < 0:
            raise OSError(f"Mooncake's error {min(codes)}")


def pool_hops(work: Workload, url: PoolUrl, settings: dict[str, Any]) -> list[Hop]:
    """Time writes from the RAM tier to the pool, and reads from the pool into host memory, verified."""
    prefix = f"{url.options.get('prefix', 'kvkeep')}:bench-{os.urandom(4).hex()}"
    url = dataclasses.replace(url, options={**url.options, "prefix": prefix})
    tier = open_pool(load_settings(pool=url, timeout=20))
    assert tier is not None
    (group,) = work.layout.groups
    step = min(group.cell_pages(work.layout.chunk_tokens(settings.get("chunk_tokens"))) * group.page_bytes, work.size)
    noise = random_bytes(work.size)[: work.size]
    values = [noise[at : at + step] for at in range(0, work.size, step)]
    names = [f"{prefix}:{number}" for number in range(len(values))]
    rates: dict[tuple[str, int], list[float]] = {}

    def time(what: str, threads: int, move: Callable[[], object]) -> None:
        rates.setdefault((what, threads), []).append(rate(work.size, move))

    def delete_values(keys: Keys) -> None:
        tier.remove(Pages("0", keys.chain))
        tier.backend.delete(names)

    try:
        with contextlib.ExitStack() as stack:
            stack.callback(tier.close)
            tier.backend.check()
            bare = (_RawMooncake if url.scheme == "mooncake" else _RawValkey)(tier.backend, names, values)
            writer = stack.enter_context(work.open_store(sequences=1, pool=url, **settings))
            reader = stack.enter_context(work.open_store(sequences=0, pool=url, **settings))
            threads = stack.enter_context(ThreadPoolExecutor(max(_THREADS)))

            def split(move: Callable[[slice], None], count: int) -> None:
                list(threads.map(move, [slice(at, None, count) for at in range(count)]))

            for _ in rounds(_SECONDS):
                with contextlib.ExitStack() as cleanup:
                    cleanup.callback(delete_values, keys := work.new_keys())
                    for count in _THREADS:
                        time("write", count, partial(split, bare.write, count))
                        time("read", count, partial(split, bare.read, count))
                        tier.backend.delete(names)
                    writer.wait(work.start_save(writer, keys))  # The writes start when all is in RAM.
                    time("write", 0, partial(finish_saves, writer))
                    time("read", 0, partial(work.load, reader, keys, to_device=False))
                    work.clear_targets()
                    work.load(reader, keys)
                    work.verify()
    except (OSError, RecordError) as error:
        raise BenchError(f"cannot measure the pool at {url}: {error}") from None

    def hop(what: str) -> Hop:
        count = max(_THREADS, key=lambda count: statistics.median(rates[what, count]))
        limit = f"{bare.name}, {count} thread{'s' * (count > 1)}"
        return Hop(f"pool_{what}", rates[what, 0], rates[what, count], limit, bare.target)

    return [hop("write"), hop("read")]
