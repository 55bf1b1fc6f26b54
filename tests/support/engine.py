"""A checking engine: every page's bytes follow from the tokens up to its end, so any wrong byte shows."""

import hashlib
import threading
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvkeep import Full, Group, Keys, Layout, Lease, Span, State, Window
from kvkeep.devices.simulated import SimulatedDevice

FULL = Layout((Group(Full(), 4, (64, 64, 32)),))
HYBRID = Layout(
    (
        Group(Full(), 4, (64, 32)),
        Group(Window(10, sinks=2), 4, (48,)),
        Group(State(), 8, (200, 24)),
        Group(Full(), 8, (16,)),
    )
)
LARGE = Layout((Group(Full(), 4, (32 << 10, 32 << 10)),))
"""Chunks of 16 tokens take 256 KiB."""


def page_bytes(layout, tokens, group, page):
    spec = layout.groups[group]
    seed = repr((group, list(tokens[: (page + 1) * spec.page_tokens]))).encode()
    return np.frombuffer(hashlib.shake_128(seed).digest(spec.page_bytes), np.uint8)


@dataclass(eq=False)
class Request:
    keys: Keys
    tokens: list
    spans: list
    lease: Lease = None
    ticket: object = None
    releases: list = field(default_factory=list)


class Engine:
    """Owns the pages of one simulated device for each rank. It reuses the most recently freed page first."""

    def __init__(self, layout, pages=256, ranks=1, seed=0, pinner=None):
        self.layout = layout
        self.devices = [SimulatedDevice(layout, pages, seed + rank, pinner) for rank in range(ranks)]
        self.device = self.devices[0]
        self.free = [list(np.random.default_rng(seed).permutation(pages)) for _ in layout.groups]
        self._lock = threading.Lock()

    def keys(self, tokens, namespace="model", **options):
        return Keys(self.layout, namespace, tokens, **options)

    def allocate(self, tokens, runs, **options):
        with self._lock:
            spans = [Span(group, run.start, [self.free[group].pop() for _ in run]) for group, run in runs if run]
        request = Request(self.keys(tokens, **options), list(tokens), spans)
        request.lease = Lease(partial(self.release, request))
        return request

    def release(self, request):
        with self._lock:
            request.releases.append(True)
            for span in request.spans:
                self.free[span.group] += span.pages

    def compute(self, tokens, **options):
        """Queue a prefill. A state group keeps only its last snapshot."""
        runs = []
        for index, group in enumerate(self.layout.groups):
            end = len(tokens) // group.page_tokens
            runs.append((index, range(max(end - 1, 0) if group.retention == State() else 0, end)))
        request = self.allocate(tokens, runs, **options)
        for device in self.devices:
            for group, page, number in _pages(request):
                device.launch(
                    partial(np.copyto, device.pages[group][number], page_bytes(self.layout, tokens, group, page))
                )
        return request

    def prepare_load(self, tokens, length, held=0, **options):
        """Pages for what `length` needs beyond `held`. Work that is still queued on them writes rubbish."""
        runs = [
            (index, range(max(run.start, held // group.page_tokens), run.stop))
            for index, group in enumerate(self.layout.groups)
            for run in group.needed(length)
        ]
        request = self.allocate(tokens, runs, **options)
        request.lease = Lease()
        for device in self.devices:
            for group, _, number in _pages(request):
                device.launch(partial(device.pages[group][number].fill, 0xEE))
        return request

    def wrong_pages(self, request):
        """Of the pages that a load says have arrived, those whose bytes are wrong once the device is idle."""
        for device in self.devices:
            device.fence().wait(0)
        return [
            (group, page)
            for device in self.devices
            for group, page, number in _pages(request)
            if request.ticket.present[group][page]
            and not np.array_equal(device.pages[group][number], page_bytes(self.layout, request.tokens, group, page))
        ]

    def start_save(self, store, tokens, **options):
        request = self.compute(tokens, **options)
        request.ticket = store.save(request.keys, request.spans, fence=self.device.fence(), lease=request.lease)
        return request

    def save(self, store, tokens, **options):
        self.start_save(store, tokens, **options)
        assert store.flush()

    def start_load(self, store, tokens, length, held=0, **options):
        request = self.prepare_load(tokens, length, held, **options)
        request.ticket = store.load(request.keys, request.spans, fence=self.device.fence(), lease=request.lease)
        return request

    def load(self, store, tokens, length, held=0, **options):
        request = self.start_load(store, tokens, length, held, **options)
        assert store.wait(request.ticket)
        wrong = self.wrong_pages(request)
        self.release(request)
        assert not wrong, f"wrong bytes in {wrong}"
        return request.ticket

    def fetch(self, store, tokens, **options):
        """Look up, load and check. Returns the tokens that were really reused."""
        length = store.lookup(self.keys(tokens, **options))
        return length if length and self.load(store, tokens, length, **options).complete else 0


def _pages(request):
    return [
        (span.group, page, number) for span in request.spans for page, number in zip(span.run, span.pages, strict=True)
    ]


def sequence(length, seed=0):
    return np.random.default_rng(seed).integers(0, 50_000, length).tolist()
