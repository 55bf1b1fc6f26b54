"""What a worker checks besides the bytes of a hit: deadlines, stray copies, leaks and unexpected errors."""

import contextlib
import ctypes
import gc
import logging
import os
import threading
import time
from collections import Counter
from functools import partial
from operator import le

from tests.support.engine import Engine

SLACK = 0.5
"""Seconds by which a wait may overrun, for the threads that have to run before it returns."""

_TICK = 0.02
_POISON = 0xA5


class Stopwatch:
    """Counts only time in which this process could run, so that a busy host does not pass for a missed deadline."""

    def __init__(self, tally, fail):
        self._tally, self._fail = tally, fail
        self._wait = None
        self._now = 0.0
        threading.Thread(target=self._tick, daemon=True).start()

    @contextlib.contextmanager
    def within(self, seconds, what):
        self._wait = self._now + seconds, what
        try:
            yield
        finally:
            self._wait = None
        self._tally.add("operations")

    def soon(self, condition, seconds=5):
        """Whether it comes true in time. The parent spares the process meanwhile, or a leak would die with it."""
        end = self._now + seconds
        self._tally.set("spared", 1)
        while not (outcome := condition()) and self._now < end:
            time.sleep(0.002)
        self._tally.set("spared", not outcome)
        return outcome

    def _tick(self):
        worst = self._tally.rows("overrun ms")[self._tally.row]
        while True:
            time.sleep(_TICK)
            self._now += _TICK
            if wait := self._wait:
                worst = max(worst, round((self._now - wait[0]) * 1000))
                self._tally.set("overrun ms", worst)
                if self._now > wait[0] + SLACK:
                    self._fail(f"{wait[1]} is past its deadline")


class WaryEngine(Engine):
    """Poisons pages as their lease ends. A late save then keeps wrong bytes, and a late load spoils the poison."""

    def __init__(self, layout, seed, pinner):
        super().__init__(layout, 128, seed=seed, pinner=pinner)
        for pages in self.device.pages:
            pages.fill(_POISON)

    def release(self, request):
        assert not request.releases, "a lease was released twice"
        for span in request.spans:
            self.device.launch(partial(self.device.pages[span.group].__setitem__, list(span.pages), _POISON))
        self.device.fence().wait(0)
        super().release(request)

    def allocate(self, tokens, runs, **options):
        request = super().allocate(tokens, runs, **options)
        for span in request.spans:
            assert (self.device.pages[span.group][list(span.pages)] == _POISON).all(), "a copy outlived its lease"
        return request

    def is_idle(self):
        return all(len(free) == len(pages) for free, pages in zip(self.free, self.device.pages, strict=True))


class Surprises(logging.Handler):
    """The product logs a traceback for an error that it did not expect. That is a miss too, but also a bug."""

    def __init__(self, fail):
        super().__init__()
        self._fail = fail

    def emit(self, record):
        if record.exc_info:
            self._fail(self.format(record))


def holdings():
    """This process's threads and descriptors."""
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def holds_at_most(limits):
    """A shared RAM tier's file is open until the last reference to it goes, and a fault's traceback may hold one."""
    if not all(map(le, holdings(), limits)):
        gc.collect()
    return all(map(le, holdings(), limits))


def held():
    """Their names, for a report."""
    files = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    return Counter(thread.name for thread in threading.enumerate()) + Counter(files)


def resident_bytes():
    """What the heap holds on to. The staging buffers, whose size is fixed, lie on huge pages and are left out."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # glibc keeps what each thread has freed.
    with open("/proc/self/smaps_rollup") as file:
        sizes = {line.split()[0]: line.split()[1] for line in file}
    return (int(sizes["Anonymous:"]) - int(sizes["AnonHugePages:"])) << 10
