"""The longest pause of a store's bookkeeping, in processor time, as its tiers grow. No bytes are copied.

python benchmarks/pauses.py [POLICY [CHUNKS...]]

Each case fills a tier, then turns it over once more. A call's time includes the collections that Python starts in it.
The last figure is what the tier adds to a full collection, such as the host program may start at any time.
"""

import gc
import random
import sys
import time

from kvkeep import Full, Group, Keys, Layout, Span
from kvkeep.core.extents import ALIGN
from kvkeep.eviction import DEFAULT_POLICY, POLICIES
from kvkeep.eviction.policy import Use
from kvkeep.store.jobs import Ended, Filled, Loaded, Released
from kvkeep.store.metrics.stats import Tally
from kvkeep.store.planning.manager import Manager
from kvkeep.tiers.disk.victims import Victims
from kvkeep.tiers.record import Header

PAGES = 4
LAYOUT = Layout((Group(Full(), 1, (ALIGN // PAGES,)),))
SHAPES = {"16 chunks a turn": (16, 0), "1 chunk a turn": (1, 0), "1 chunk, half of it shared": (1, PAGES // 2)}


def prompts(chunks, turn, shared):
    """Conversations of up to four turns, until `chunks` chunks have been new. All start with `shared` equal pages."""
    rng, waiting = random.Random(0), [b""] * 500
    for _ in range(chunks // turn):
        at = rng.randrange(len(waiting))
        earlier = waiting[at] or bytes(4 * shared)
        tokens = earlier + rng.randbytes(4 * PAGES * turn - len(earlier) % (4 * PAGES))
        waiting[at] = tokens if len(tokens) < 16 * PAGES * turn and rng.random() < 0.4 else b""
        yield Keys(LAYOUT, "model", memoryview(tokens + bytes(4)).cast("I"))


def in_ram(policy, chunks):
    manager, tally = (
        Manager(ram=chunks * ALIGN, policy=POLICIES[policy], tiers=(), timeout=2, chunk_tokens=PAGES),
        Tally(),
    )

    def serve(keys):
        if hit := manager.lookup(keys)[0].tokens:
            yield
            job = manager.load(keys, [Span(0, 0, range(hit))])[0].id
            manager.receive(Loaded(job, ((0, range(hit)),), True, tally))
        yield
        job = manager.save(keys, [Span(0, 0, range(len(keys) - 1))])[0].id
        for result in (Filled(job, True), Released(job), Ended(job, tally)):
            manager.receive(result)
        yield

    return serve


class NoIndex:
    """Stands in for SQLite, whose work holds no lock of Python's. It says that every record is there."""

    def __getattr__(self, name):
        return lambda *_: {"clock": 0, "has": True, "size_if_owned": ALIGN, "note": None}.get(name, ())


def on_disk(policy, chunks):
    victims, index = Victims(POLICIES[policy], chunks * ALIGN), NoIndex()

    def serve(keys):
        pages = [tuple(keys.chain[at : at + PAGES]) for at in range(0, len(keys) - 1, PAGES)]
        headers = [Header("0", each, ALIGN) for each in pages]
        use = Use(
            hash(keys.chain[-1]), ALIGN // 2, [each[-1] for each in pages], range(len(pages)), [None] * len(pages)
        )
        victims.note(index, headers, [[None]] * len(pages), use, -1)
        while len(victims) > chunks and victims.choose(index, headers[0].name):
            pass
        yield

    return serve


def walked():
    """The objects that a full collection visits, and the references that it follows from them."""
    for _ in range(3):  # Each one stops tracking another level of nested tuples.
        gc.collect()
    tracked = gc.get_objects()
    return len(tracked) + len(gc.get_referents(*tracked))


def measure(tier, policy, chunks, shape):
    serve = tier(policy, chunks)
    empty, longest = walked(), 0.0
    for keys in prompts(2 * chunks, *shape):
        start = time.thread_time()
        for _ in serve(keys):
            longest, start = max(longest, time.thread_time() - start), time.thread_time()
    return f"longest call {longest * 1e3:4.1f} ms, {walked() - empty:+,} objects and references to walk"


def main(policy=DEFAULT_POLICY, *sizes):
    for name, tier in {"RAM": in_ram, "disk": on_disk}.items():
        for label, shape in SHAPES.items():
            for chunks in map(int, sizes or (100_000, 200_000)):
                if tier is in_ram or not shape[1]:
                    print(f"{name}, {chunks:,} chunks, {label}: {measure(tier, policy, chunks, shape)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
