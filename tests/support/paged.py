"""A checking engine for pages that kvkeep owns. Each token's bytes follow from all tokens up to it, and the engine's
work runs late, on the simulated device, where it first checks every byte that a real model would read.
"""

import hashlib
from functools import partial

import numpy as np

from kvkeep import Full, Group, Layout, PagedCache, State, Window
from kvkeep.devices.simulated import SimulatedDevice
from kvkeep.paged.geometry import Geometry

WINDOWED = Layout((Group(Window(10, sinks=2), 4, (48,)),))
COMPRESSED = Layout((Group(Full(), 4, (64, 32)), Group(Window(7), 2, (80,)), Group(Full(), 16, (16,))))
"""The last group keeps one byte a token, in pages of its own length."""
ONE_TOKEN_WINDOW = Layout((Group(Window(1, sinks=1), 4, (32,)), Group(Window(6), 4, (48,))))
RECURRENT = Layout((Group(State(), 4, (40, 24)),))


class SimulatedArena(SimulatedDevice):
    """All groups' pages overlap in one block, as on a real device."""

    def __init__(self, geometry, seed=0, pinner=None):
        super().__init__(geometry.layout, 0, seed, pinner)
        block = np.full(geometry.size, 0xEE, np.uint8)
        self.pages = [
            block.reshape(-1, geometry.stride(index))[:, : group.page_bytes]
            for index, group in enumerate(geometry.layout.groups)
        ]
        self.copied = 0

    def copy(self, group, sources, targets):
        self.copied += len(sources)
        for source, target in zip(sources, targets, strict=True):
            self.launch(partial(np.copyto, self.pages[group][target], self.pages[group][source]))


def slabs(layout, count):
    """A `device_size`."""
    return f"{Geometry.plan(layout, 0).slab_bytes * count}B"


def _digests(tokens):
    chain = [b""]
    for token in tokens:
        chain.append(hashlib.blake2s(chain[-1] + int(token).to_bytes(4, "little"), digest_size=16).digest())
    return chain


def _bytes(digest, group, size):
    return np.frombuffer(hashlib.shake_128(digest + bytes([group])).digest(size), np.uint8)


class CheckingEngine:
    def __init__(self, layout, slab_count=64, seed=0, pinner=None, **options):
        def make(geometry):
            self.arena = SimulatedArena(geometry, seed, pinner)
            return self.arena

        self.layout = layout
        options = options if "store" in options else {"ram": 0, "disk": "off", **options}
        self.cache = PagedCache(layout, "model", device_size=slabs(layout, slab_count), device=make, **options)
        self.wrong = []
        self.computed = 0

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if failure is None:
                self.cache.check()
                self.settle()
        finally:
            self.cache.close()

    def settle(self):
        self.arena.fence().wait(0)
        assert not self.wrong, f"wrong bytes in (group, token) {self.wrong[:5]}"

    def launch(self, sequence, tokens, start, stop, drafts=()):
        """Queue one forward pass over `tokens[start:stop]`, and over drafts that will be rejected."""
        tables = [sequence.table(group).copy() for group in range(len(self.layout.groups))]
        self.computed += stop - start
        self.arena.launch(partial(self._forward, tables, _digests([*tokens[:stop], *drafts]), start, stop))

    def run(self, sequence, tokens, stop=None, commit=True, **options):
        start, stop = sequence.history, len(tokens) if stop is None else stop
        sequence.resize(stop)
        self.launch(sequence, tokens, start, stop)
        sequence.advance(stop)
        if commit:
            sequence.commit(tokens[sequence.committed : stop], **options)
        self.cache.check()

    def serve(self, tokens, step=8, **options):
        """Prefill a prompt in steps, and close it. Returns the tokens that were reused."""
        with self.cache.open(tokens, **options) as sequence:
            hit = sequence.history
            for stop in range(hit - hit % step + step, len(tokens) + step, step):
                self.run(sequence, tokens, min(stop, len(tokens)))
        self.cache.check()
        return hit

    def drain(self, scheduler, limit=10_000):
        """Run a scheduler dry, and return its steps. A request's next token follows from those before it."""
        steps = []
        while len(scheduler):
            assert len(steps) < limit, "the scheduler makes no progress"
            steps.append(scheduler.step())
            for work in steps[-1]:
                self.launch(work.sequence, work.request.tokens, work.start, work.stop)
            for work in steps[-1]:
                scheduler.complete(work, next_token(work.request.tokens) if work.samples else None)
            self.cache.check()
        self.settle()
        return steps

    def _forward(self, tables, chain, start, stop):
        for index, (group, table, pages) in enumerate(zip(self.layout.groups, tables, self.arena.pages, strict=True)):
            if isinstance(group.retention, State):
                if start and not np.array_equal(pages[table[0]], _bytes(chain[start], index, group.page_bytes)):
                    self.wrong.append((index, start))
                pages[table[0]] = _bytes(chain[stop], index, group.page_bytes)
                continue
            size = group.page_bytes // group.page_tokens
            for at in range(len(chain) - 1):
                if at >= start - group.retention.lookback or at < group.retention.sinks:
                    page, slot = divmod(at, group.page_tokens)
                    place, right = pages[table[page], slot * size :][:size], _bytes(chain[at + 1], index, size)
                    if table[page] < 0 or (at < start and not np.array_equal(place, right)):
                        self.wrong.append((index, at))
                    elif at >= start:
                        place[:] = right


def next_token(tokens):
    return (sum(tokens[-3:]) * 31 + len(tokens)) % 50_000


def answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class RefusingPinner:
    def pin(self, address, size):
        raise OSError("no memory may be locked")
