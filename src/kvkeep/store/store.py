"""Both halves of the store in one process."""

import atexit
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from kvkeep.core.deadlines import allowance
from kvkeep.core.hits import Present
from kvkeep.core.keys import Keys
from kvkeep.core.layout import Group
from kvkeep.core.lease import Lease
from kvkeep.core.placement import Span
from kvkeep.core.stages import stage_of
from kvkeep.devices.base import Fence, using
from kvkeep.errors import explaining_extras
from kvkeep.eviction import POLICIES
from kvkeep.host.interrupts import uninterrupted
from kvkeep.host.limits import local_processes
from kvkeep.settings import load_settings
from kvkeep.store.decider import Decider
from kvkeep.store.jobs import LookupJob, Result
from kvkeep.store.mover import Mover
from kvkeep.store.notes import Notes
from kvkeep.store.recorder import Recorder
from kvkeep.store.stats import Stats
from kvkeep.store.tickets import Load, Save, Ticket
from kvkeep.tiers.opening import open_tiers

T = TypeVar("T")


class Store:
    """Keeps KV in RAM, on disk and in a pool for an engine that owns its pages. Keywords are the settings.

    Any thread may call it. One store serves any number of models, since keys and fences carry their layout.
    """

    def __init__(self, **settings: Any) -> None:
        self.settings = chosen = load_settings(**settings)
        if chosen.copier == "kernel":
            with explaining_extras():
                from kvkeep.devices.copiers import require_kernel
            require_kernel()
        ram = chosen.host_ram() // local_processes()
        self._recorder = Recorder(chosen.trace, chosen.timeout) if chosen.trace else None
        tiers, disk = open_tiers(chosen)
        self.room = math.inf if tiers else ram
        """Bytes that the tiers can hold, as far as that is known without asking them."""
        self._changed = threading.Condition()
        self._decider = Decider(
            ram=ram,
            policy=POLICIES[chosen.policy],
            lower_tiers=bool(tiers),
            timeout=chosen.timeout,
            chunk_tokens=chosen.chunk_tokens,
            witness=self._recorder,
        )
        self._mover = Mover(ram=ram, tiers=tiers, timeout=chosen.timeout, report=self._receive)
        self.notes = Notes(disk, chosen.timeout)
        self._given_up: set[Save] = set()
        self._pid = os.getpid()
        self._closed = False
        atexit.register(self.close)

    @property
    def is_open(self) -> bool:
        """False after `close`, and in a forked child, which has none of the store's threads."""
        return not self._closed and self._pid == os.getpid()

    def lookup(self, keys: Keys, *, held: int = 0, on_device: Sequence[Present] = (), counts: bool = True) -> int:
        """The longest length from which the sequence can continue, with at least one token left to compute.

        `on_device` flags, for each group, the pages that need not be loaded, wherever in the sequence they lie.
        Pass `held` if the device can already continue at that length. A lookup leases nothing, and takes at most
        three quarters of `timeout` beyond the time that it gives saves of the same prefix for their bytes.
        Pass `counts=False` if the request will be looked up again, to keep it out of the counters.
        """
        timeout = self.settings.timeout
        self._check_open()
        with self._changed:
            start = time.monotonic()
            self._wait_for_saves(keys, held, timeout / 2)
            seconds = max(timeout * 3 / 4 - (time.monotonic() - start), timeout / 4)
            ticket = self._submit(lambda: self._decider.lookup(keys, held, seconds, on_device, counts=counts), None)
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
        fence = using(fence, self.settings.copier)
        layered = layered and getattr(fence.device, "overlaps", False)
        return self._submit(lambda: self._decider.load(keys, spans, lease, timeout, layered=layered), fence)

    def save(self, keys: Keys, spans: Sequence[Span], *, fence: Fence, lease: Lease) -> Save:
        """Start keeping the device pages of `spans`, on the same terms. It never blocks, and skips what is kept."""
        self._check(keys, spans, fence, lease)
        return self._submit(lambda: self._decider.save(keys, spans, lease), using(fence, self.settings.copier))

    def witness(self, keys: Keys) -> None:
        """Put a request into the trace, if it may never be looked up here because the device has all of it."""
        if self._recorder is not None:
            with self._changed:
                self._decider.uses.begin(keys, is_lookup=True)

    def drop_save(self, keys: Keys) -> None:
        """Count a save that the engine gave up, because earlier ones still hold too much of its memory."""
        with self._changed:
            self._decider.drop_save(Lease(), keys)

    def pass_over(self, tokens: int) -> None:
        """Count a request that the engine cannot cache."""
        with self._changed:
            self._decider.ledger.miss(None, "uncacheable", tokens)

    def wait(self, ticket: Ticket, seconds: float | None = None) -> bool:
        """Whether a job let go of its pages in time. With no `seconds`, only a hung device makes this False."""
        with self._changed:
            limit = ticket.seconds + self.settings.timeout if seconds is None else seconds
            return self._changed.wait_for(lambda: ticket.done, limit)

    def wait_for_layer(self, load: Load, group: Group, segment: int) -> bool:
        """Wait for a group's segments up to this one. After False, none of the load's pages may be used."""
        stage = stage_of(group, segment, load.stages)
        if load.arrived <= stage:
            with self._changed:
                self._changed.wait_for(lambda: load.arrived > stage or load.done, load.seconds + self.settings.timeout)
        return load.complete if load.done else load.arrived > stage

    def cancel(self, ticket: Ticket) -> None:
        """Start no more of a job's copies. Its lease lasts until those in flight have ended."""
        self._mover.cancel(ticket.id)

    def flush(self) -> bool:
        """Wait for the saves started so far, until their deadlines. Returns whether all of them have ended."""
        if self._pid != os.getpid():
            return True
        if self._recorder is not None:
            self._recorder.flush()
        with self._changed:
            saves = self._decider.saves()
            limit = max((save.seconds for save in saves), default=0)
            return self._changed.wait_for(lambda: all(save.ended for save in saves), limit)

    def wait_for_pinning(self) -> None:
        """Wait until the RAM tier is pinned as far as it has been used, as a benchmark must."""
        self._mover.wait_for_pinning()

    def stats(self) -> Stats:
        with self._changed:
            return self._decider.stats()

    def close(self) -> None:
        """Flush, then stop the threads and free the memory. A normal exit does this too."""
        if not self.is_open:
            return
        self._closed = True
        atexit.unregister(self.close)
        try:
            self.flush()
        finally:
            if self._recorder is not None:
                self._recorder.close()
            self.notes.close()
            self._mover.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait_for_saves(self, keys: Keys, held: int, seconds: float) -> None:
        """A request often follows its previous turn closely. A save that is waited for in vain gets no second wait."""
        self._given_up.intersection_update(self._decider.saves())
        saves = [save for save in self._decider.saves_of(keys, held) if save not in self._given_up]
        limit = allowance(seconds, sum(save.size for save in saves))
        if not self._changed.wait_for(lambda: all(save.visible for save in saves), limit):
            self._given_up.update(saves)

    def _submit(self, plan: Callable[[], T], fence: Fence | None) -> T:
        with self._changed, uninterrupted():
            # An exception from a signal handler may have left a job here. With this call's fence, it would copy
            # another request's pages.
            self._decider.outbox.clear()
            ticket = plan()
            if self._decider.outbox:
                job = self._decider.outbox.pop()
                if isinstance(job, LookupJob):
                    self._mover.look_up(job)
                else:
                    assert fence is not None
                    self._mover.copy(job, fence)
            return ticket

    def _receive(self, result: Result) -> None:
        with self._changed:
            self._changed.notify_all()
            self._decider.receive(result)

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
