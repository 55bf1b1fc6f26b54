"""Time the hops to and from the pool. Their values have a prefix of their own, and are deleted after each round."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from kvkeep.bench.bare_pools import open_bare
from kvkeep.bench.hop import BenchError, Hop, ThreadSweep, rate, rounds
from kvkeep.bench.workload import Workload, finish_saves
from kvkeep.host.pool_url import PoolUrl
from kvkeep.tiers.record import RecordError
from kvkeep.tiers.remote.opening import open_client

LARGEST_SIZE = 256 << 20
"""A pass takes room in a pool that may be serving others."""

_SECONDS = 10


def check_pool(url: PoolUrl, seconds: float) -> None:
    """Raise a BenchError if the pool is unusable."""
    with closing(open_client(url, seconds)) as backend, _naming_faults(url):
        backend.check()


def pool_hops(work: Workload, url: PoolUrl, settings: dict[str, Any]) -> list[Hop]:
    """Time writes from the RAM tier to the pool, and reads from the pool into host memory, verified."""
    (group,) = work.layout.groups
    record = group.cell_pages(work.layout.chunk_tokens(settings.get("chunk_tokens"))) * group.page_bytes
    writes, reads = [], []
    with (
        _naming_faults(url),
        open_bare(url, work.size, record) as bare,
        work.open_store(sequences=1, pool=bare.url, **settings) as writer,
        work.open_store(sequences=0, pool=bare.url, **settings) as reader,
    ):
        writing, reading = ThreadSweep(bare.write, bare.thread_counts), ThreadSweep(bare.read, bare.thread_counts)
        for _ in rounds(_SECONDS):
            keys = work.new_keys()
            try:
                writing.next_round()
                reading.next_round()
                bare.clear()
                writer.wait(work.start_save(writer, keys))  # The writes start when all is in RAM.
                writes.append(rate(work.size, partial(finish_saves, writer)))
                reads.append(rate(work.size, partial(work.load, reader, keys, to_device=False)))
                with work.verifying():
                    work.load(reader, keys)
            finally:
                bare.clear(keys)
    limit, target = bare.name, bare.target
    return [writing.beside("pool_write", writes, limit, target), reading.beside("pool_read", reads, limit, target)]


@contextmanager
def _naming_faults(url: PoolUrl) -> Iterator[None]:
    try:
        yield
    except (OSError, RecordError) as error:
        raise BenchError(f"cannot measure the pool at {url}: {error}") from None
