"""A hop is one step of the data's path, such as device to RAM. This holds its timings, and the tools to take them."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

_MOST_ROUNDS = 9
_TRIAL_ROUNDS, _FINALISTS = 2, 2


class BenchError(RuntimeError):
    """A hop could not be measured. The message says why."""


@dataclass(frozen=True)
class Hop:
    """GB/s in each round, for the store and for the limit that ran next to it. `target` is a share of the limit."""

    name: str
    rates: list[float]
    limits: list[float]
    limit: str
    target: float | None
    is_separate: bool = False
    """Whether each segment was an allocation of its own."""

    @property
    def gb_s(self) -> float:
        return statistics.median(self.rates)

    @property
    def limit_gb_s(self) -> float:
        return statistics.median(self.limits)

    @property
    def share(self) -> float:
        return self.gb_s / self.limit_gb_s


class ThreadSweep:
    """Times a limit at its fastest thread count. Every count runs the first rounds, and the fastest few the rest."""

    def __init__(self, run: Callable[[int], float], counts: Iterable[int]) -> None:
        self._run = run
        self._rates: dict[int, list[float]] = {threads: [] for threads in counts}

    def next_round(self) -> None:
        for threads, rates in self._rates.items():
            rates.append(self._run(threads))
        if len(rates) == _TRIAL_ROUNDS:
            self._rates = {threads: self._rates[threads] for threads in self._ranking()[:_FINALISTS]}

    def beside(self, name: str, rates: list[float], limit: str, target: float) -> Hop:
        """A hop with these rates, whose limit is the count with the best median."""
        threads = self._ranking()[0]
        return Hop(name, rates, self._rates[threads], f"{limit}, {threads} thread{'s' * (threads > 1)}", target)

    def _ranking(self) -> list[int]:
        return sorted(self._rates, key=lambda threads: -statistics.median(self._rates[threads]))


def rate(size: int, work: Callable[[], object]) -> float:
    """The GB/s at which `work` moves `size` bytes."""
    start = time.perf_counter()
    work()
    return size / (time.perf_counter() - start) / 1e9


def rounds(seconds: float) -> Iterator[int]:
    """Count rounds of measurement: at least one, and more until `seconds` have passed."""
    deadline = time.monotonic() + seconds
    for number in range(_MOST_ROUNDS):
        yield number
        if time.monotonic() > deadline:
            return
