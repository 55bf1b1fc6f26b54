"""`Store`: the manager and one worker, in one process."""

import atexit
import contextlib
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from kvkeep.core.closing import Closing
from kvkeep.core.deadlines import allowance
from kvkeep.core.hits import Present
from kvkeep.core.keys import Keys
from kvkeep.core.layout import Group, Layout
from kvkeep.core.lease import Lease
from kvkeep.core.placement import Span
from kvkeep.core.stages import stage_of
from kvkeep.devices.base import Fence, using
from kvkeep.errors import SettingsError, explaining_extras
from kvkeep.host.interrupts import uninterrupted
from kvkeep.host.limits import local_processes
from kvkeep.settings import load_settings
from kvkeep.store import assembly
from kvkeep.store.housekeeping.housekeeper import Housekeeper
from kvkeep.store.jobs import JobId, Loaded, LoadJob, Released, Result, SaveJob
from kvkeep.store.metrics.stats import Stats
from kvkeep.store.planning.shared_index import SharedIndex
from kvkeep.store.prefetcher import Prefetcher
from kvkeep.store.tickets import Load, Save, Ticket

T = TypeVar("T", Load, Save)


class Store(Closing):
    """Keeps KV in RAM, on disk and in a pool for an engine that owns its pages. Keywords are the settings.

    Any thread may call it. One store serves any number of models, since keys and fences carry their layout.
    Ctrl-C interrupts its waits, and is held back during its bookkeeping.
    """

    def __init__(self, **settings: Any) -> None:
        self.settings = chosen = load_settings(**settings)
        if chosen.kv_shards is not None:
            raise SettingsError("kv_shards: only vLLM's connector can cut records by KV heads. Example: off")
        if chosen.copier == "kernel":
            with explaining_extras():
                from kvkeep.devices.copiers import require_kernel
            require_kernel()
        self._lock = threading.RLock()
        """Guards the manager. No lease's callback runs under it, but a signal handler may call the store again."""
        self._submitting = threading.RLock()
        """Makes the worker get jobs in the order in which they were planned."""
        self._waiters: set[queue.SimpleQueue[None]] = set()
        self._leases: dict[JobId, Lease] = {}
        self._given_up: set[Save] = set()
        self._pid = os.getpid()
        self._closer: int | None = None
        """The thread that has begun to close the store."""
        self._has_threads = False
        self._housekeeper: Housekeeper | None = None
        try:
            self._open()
        except BaseException:
            self._closer = threading.get_ident()
            self._stop_threads()
            raise

    @property
    def is_open(self) -> bool:
        """False after `close`, and in a forked child, which has none of the store's threads."""
        return self._closer is None and self._pid == os.getpid()

    def lookup(self, keys: Keys, *, held: int = 0, on_device: Sequence[Present] = (), counts: bool = True) -> int:
        """The longest length from which the sequence can continue, with at least one token left to compute.

        `on_device` flags, for each group, the pages that need not be loaded, wherever in the sequence they lie.
        Pass `held` if the device can already continue at that length. A lookup leases nothing, and takes at most
        three quarters of `timeout` beyond the time that it gives saves of the same prefix for their bytes.
        Pass `counts=False` if the request will be looked up again, to keep it out of the counters.
        """
        timeout, start = self.settings.timeout, time.monotonic()
        self._check_open()
        if counts:
            self.prefetcher.wait(keys, held)
        self._wait_for_saves(keys, held, max(timeout / 2 - (time.monotonic() - start), 0))
        seconds = max(timeout * 3 / 4 - (time.monotonic() - start), timeout / 4)
        with uninterrupted():
            with self._lock:
                ticket, job = self._manager.lookup(keys, held, seconds, on_device, counts=counts)
            if job is not None:
                self._worker.look_up(job)
        if job is not None:
            self.wait(ticket)
        return ticket.tokens

    def load(
        self,
        keys: Keys,
        spans: Sequence[Span],
        *,
        fence: Fence,
        lease: Lease,
        timeout: float | None = None,
        layered: bool = False,
    ) -> Load:
        """Start filling the device pages of `spans`. `timeout` replaces the setting, to pass on what a lookup left.

        `lease` is released, on any thread, when no copy can touch the pages any more. If this refuses its
        arguments, it is not. With `layered`, a hit from RAM reaches an accelerator in stages: see `wait_for_layer`.
        """
        self._check(keys, spans, fence, lease)
        layered = layered and getattr(fence.device, "overlaps", False)
        return self._submit(lambda: self._manager.load(keys, spans, timeout, layered=layered), fence, lease)

    def save(self, keys: Keys, spans: Sequence[Span], *, fence: Fence, lease: Lease) -> Save:
        """Start keeping the device pages of `spans`, on the same terms. It never blocks, and skips what is kept."""
        self._check(keys, spans, fence, lease)
        return self._submit(lambda: self._manager.save(keys, spans), fence, lease)

    def describe(
        self,
        layout: Layout,
        namespace: bytes | str,
        model: str,
        fields: Mapping[str, object],
        ignored: Collection[str] = (),
    ) -> None:
        """Say what a namespace is made of, for `status` and for the log line of a cold start. It waits for nothing.

        The first three are as for `Keys`. `fields` may nest, and keys in `ignored` are left out at any depth.
        """
        if self._housekeeper is not None:
            self._housekeeper.namespaces.describe(Keys(layout, namespace, model=model), fields, ignored)

    def witness(self, keys: Keys, held: int = 0) -> None:
        """Put a request into the trace if it was not looked up here, as the device had its hit of `held` tokens."""
        if self._trace is not None:
            with self._planning():
                self._manager.uses.begin(keys, is_lookup=True)
                self._trace.looked_up(keys, held)

    def drop_save(self, keys: Keys) -> None:
        """Count a save that the engine gave up, because earlier ones still hold too much of its memory."""
        with self._planning():
            self._manager.drop_save(keys)

    def pass_over(self, tokens: int) -> None:
        """Count a request that the engine cannot cache."""
        with self._planning():
            self._manager.counters.miss(None, "uncacheable", tokens)

    def wait(self, ticket: Ticket, seconds: float | None = None) -> bool:
        """Whether a job let go of its pages in time. With no `seconds`, only a hung device makes this False."""
        limit = ticket.seconds + self.settings.timeout if seconds is None else seconds
        return self._wait_until(lambda: ticket.done and ticket.id not in self._leases, limit)

    def wait_for_layer(self, load: Load, group: Group, segment: int) -> bool:
        """Wait for a group's segments up to this one. After False, none of the load's pages may be used."""
        stage = stage_of(group, segment, load.stages)
        if load.arrived <= stage:
            self._wait_until(lambda: load.arrived > stage or load.done, load.seconds + self.settings.timeout)
        return load.complete if load.done else load.arrived > stage

    def cancel(self, ticket: Ticket) -> None:
        """Start no more of a job's copies. Its lease lasts until those in flight have ended."""
        with uninterrupted():
            self._worker.cancel(ticket.id)

    def flush(self) -> bool:
        """Wait for the saves started so far, until their deadlines. Returns whether all of them have ended."""
        if self._pid != os.getpid():
            return True
        if self._trace is not None:
            with uninterrupted():
                self._trace.flush()
        if self._housekeeper is not None:
            self._housekeeper.flush()
        with self._planning():
            saves = self._manager.saves()
        limit = max((save.seconds for save in saves), default=0)
        return self._wait_until(lambda: all(save.ended for save in saves), limit)

    def wait_for_pinning(self) -> None:
        """Wait until the RAM tier is pinned as far as it has been used, as a benchmark must."""
        self._worker.resources.wait_for_pinning()

    def stats(self) -> Stats:
        with self._planning():
            self._manager.tiers_by_rank[0] = self._worker.resources.tier_stats()
            return self._manager.stats()

    def close(self) -> None:
        """Flush, then stop the threads and free the memory. A normal exit does this too."""
        try:
            if self.is_open:
                self._closer = threading.get_ident()
                self.prefetcher.close()
                self.flush()
                with self._planning():
                    if learnt := self._manager.ram.ranking.policy.export():
                        self.metadata.keep_learnt(learnt)
        finally:
            if self._closer == threading.get_ident():  # Another thread's close may still be flushing.
                self._stop_threads()

    def _open(self) -> None:
        ram = assembly.private_ram(self.settings, local_processes())
        with uninterrupted():
            self._trace = assembly.open_trace(self.settings)
            self._worker = assembly.open_worker(self.settings, ram=ram, report=self._receive)
            self._has_threads = True
            atexit.register(self.close)
        rank = self._worker.resources
        tiers, self.metadata = rank.tier_names, rank.metadata
        shared = SharedIndex(rank.shared, lambda group: [rank.part(group)]) if rank.shared else None
        learnt = self.metadata.recall_learnt() if ram else b""
        self._manager = assembly.make_manager(
            self.settings, ram=ram, tiers=tiers, trace=self._trace, learnt=learnt, shared=shared
        )
        self.prefetcher = Prefetcher(self._manager.prefetches, self._worker, self._planning, self._wait_until)
        with uninterrupted():
            self._housekeeper = Housekeeper(self.settings, manager=self._manager, worker=self._worker)
        self.room = math.inf if tiers else shared.tier.capacity if shared else ram
        """Bytes that the tiers can hold, as far as that is known without asking them."""

    def _stop_threads(self) -> None:
        with uninterrupted():
            had_threads, self._has_threads = self._has_threads, False
            if had_threads and self._pid == os.getpid():
                atexit.unregister(self.close)
                if self._trace is not None:
                    self._trace.close()
                if self._housekeeper is not None:
                    self._housekeeper.close()
                self._worker.close()

    @contextlib.contextmanager
    def _planning(self) -> Iterator[None]:
        with uninterrupted(), self._lock:
            yield

    def _submit(self, plan: Callable[[], tuple[T, LoadJob | SaveJob | None]], fence: Fence, lease: Lease) -> T:
        fence = using(fence, self.settings.copier)
        with uninterrupted():
            with self._submitting:
                with self._lock:
                    ticket, job = plan()
                if job is not None:
                    self._leases[job.id] = lease
                    self._worker.copy(job, fence)
            if job is None:
                lease.release()
        return ticket

    def _receive(self, result: Result) -> None:
        """Called by the worker, on any thread."""
        try:
            with self._lock:
                self._manager.receive(result)
                self.prefetcher.advance()
            if isinstance(result, Loaded | Released):
                try:
                    self._leases[result.job].release()
                finally:
                    del self._leases[result.job]
        finally:
            for waiter in self._waiters.copy():
                waiter.put(None)

    def _wait_until(self, is_over: Callable[[], bool], seconds: float) -> bool:
        """Wait for results. An interrupt can leave a `Condition`'s lock held; it cannot harm a queue of one's own."""
        deadline, waiter = time.monotonic() + seconds, queue.SimpleQueue[None]()
        try:
            self._waiters.add(waiter)
            while True:
                with self._planning():
                    if is_over():
                        return True
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                with contextlib.suppress(queue.Empty):
                    waiter.get(timeout=left)
        finally:
            self._waiters.discard(waiter)

    def _wait_for_saves(self, keys: Keys, held: int, seconds: float) -> None:
        """A request often follows its previous turn closely. A save that is waited for in vain gets no second wait."""
        with self._planning():
            self._given_up = {save for save in self._given_up if not save.ended}
            saves = [save for save in self._manager.saves_of(keys, held) if save not in self._given_up]
        limit = allowance(seconds, sum(save.size for save in saves))
        if saves and not self._wait_until(lambda: all(save.visible for save in saves), limit):
            with self._planning():
                self._given_up.update(saves)

    def _check_open(self) -> None:
        if not self.is_open:
            raise RuntimeError("this store is closed, or was opened before a fork")

    def _check(self, keys: Keys, spans: Sequence[Span], fence: Fence, lease: Lease) -> None:
        self._check_open()
        if not (hasattr(fence, "wait") and hasattr(fence, "device")):
            raise TypeError(f"fence must come from the device's fence(), not be {fence!r}")
        if not isinstance(lease, Lease) or lease.released:
            raise TypeError("lease must be a Lease that has not been released")
        if fence.device.layout != keys.layout:
            raise ValueError("the keys and the fence's device have different layouts")
        for span in spans:
            if not 0 <= span.group < len(keys.layout.groups):
                raise ValueError(f"the layout has no group {span.group}")
            pages, count = np.asarray(span.pages), fence.device.page_count(span.group)
            if pages.size and (pages.dtype.kind not in "iu" or pages.min() < 0 or pages.max() >= count):
                raise ValueError(f"group {span.group} has {count} pages, numbered from 0; got {span.pages}")
