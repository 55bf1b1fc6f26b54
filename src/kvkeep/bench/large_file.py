"""The disk's own limit: direct I/O on one large file, with no checksum, no index and no copy."""

import errno
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvkeep.bench.hop import rate
from kvkeep.host.memory import Bytes
from kvkeep.tiers.disk.direct import bypass_cache
from kvkeep.tiers.disk.folder import opened

_BLOCK = 8 << 20
_THREADS = (1, 2, 4, 8, 16)
_TRIAL_ROUNDS, _FINALISTS = 2, 2


class LargeFile:
    """`write` and `read` each move all of `contents`, which is aligned, and return the GB/s."""

    def __init__(self, path: Path, contents: Bytes) -> None:
        self._path = path
        self._contents = contents
        self.is_direct = True

    def write(self, threads: int) -> float:
        """After the first time it writes over the same blocks, which is the fastest way."""
        fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            return self._transfer(fd, os.pwritev, threads)
        finally:
            os.close(fd)

    def read(self, threads: int) -> float:
        with opened(self._path) as fd:
            return self._transfer(fd, os.preadv, threads)

    def _transfer(self, fd: int, call: Callable[[int, list[memoryview], int], int], threads: int) -> float:
        def move(offset: int) -> None:
            block = self._contents[offset : offset + _BLOCK]
            if call(fd, [block.data], offset) != len(block):
                raise OSError(errno.EIO, "a transfer was cut short")

        self.is_direct = self.is_direct and bypass_cache(fd)
        with ThreadPoolExecutor(threads) as pool:
            return rate(len(self._contents), lambda: list(pool.map(move, range(0, len(self._contents), _BLOCK))))


class Contest:
    """Finds the best thread count. All run the first rounds, and the fastest few go on."""

    def __init__(self, run: Callable[[int], float]) -> None:
        self._run = run
        self._rates: dict[int, list[float]] = {threads: [] for threads in _THREADS}

    def next_round(self) -> None:
        for threads, rates in self._rates.items():
            rates.append(self._run(threads))
        if len(rates) == _TRIAL_ROUNDS:
            self._rates = {threads: self._rates[threads] for threads in self._ranking()[:_FINALISTS]}

    def winner(self) -> tuple[int, list[float]]:
        """The count with the best median, and its rate in each round."""
        threads = self._ranking()[0]
        return threads, self._rates[threads]

    def _ranking(self) -> list[int]:
        return sorted(self._rates, key=lambda threads: -statistics.median(self._rates[threads]))
