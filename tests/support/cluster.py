"""A decider and one mover for each rank, with no threads: the test chooses which task or message comes next."""

import pickle
import random
from collections import deque
from unittest import mock

from kvkeep.eviction import DEFAULT_POLICY, POLICIES
from kvkeep.settings import load_settings
from kvkeep.store.decider import Decider
from kvkeep.store.jobs import LookupJob
from kvkeep.store.mover import Mover
from kvkeep.tiers.disk.opening import open_disk


class _ManualWorkers:
    def __init__(self, count):
        self.count = count
        self.tasks = []
        self.submit = self.tasks.append

    def close(self, deadline):
        return True


class Cluster:
    """Jobs and results are pickled on their way, as between processes. `disks` has a folder for each rank."""

    def __init__(self, engine, *, ram, disks=(), shards=(), seed=0, chunk_tokens=16, disk_size="64MiB"):
        self.engine = engine
        self._random = random.Random(seed)
        ranks = len(engine.devices)
        self._pools = [[] for _ in range(ranks)]
        self._mail = [deque() for _ in range(ranks)]
        self.decider = Decider(
            ram=ram,
            policy=POLICIES[DEFAULT_POLICY],
            lower_tiers=bool(disks),
            timeout=600,
            chunk_tokens=chunk_tokens,
            ranks=ranks,
        )
        self.movers = []
        for rank, (pools, mail) in enumerate(zip(self._pools, self._mail, strict=True)):
            tiers = [open_disk(load_settings(disk=disks[rank], disk_size=disk_size))] if disks else []

            def workers(_, count, pools=pools):
                pools.append(_ManualWorkers(count))
                return pools[-1]

            with mock.patch("kvkeep.store.rank.Workers", workers), mock.patch("kvkeep.store.mover._NOTE_SECONDS", 0):
                shard = shards[rank] if shards else None
                self.movers.append(Mover(ram=ram, tiers=tiers, timeout=600, report=mail.append, shards=shard))

    def start_save(self, tokens):
        request = self.engine.compute(tokens)
        request.ticket = self.decider.save(request.keys, request.spans, request.lease)
        self._dispatch()
        return request

    def start_lookup(self, tokens):
        ticket = self.decider.lookup(self.engine.keys(tokens))
        self._dispatch()
        return ticket

    def start_load(self, tokens, length, held=0):
        request = self.engine.prepare_load(tokens, length, held)
        request.ticket = self.decider.load(request.keys, request.spans, request.lease)
        self._dispatch()
        return request

    def lookup(self, tokens):
        ticket = self.start_lookup(tokens)
        self.settle()
        return ticket.tokens

    def save(self, tokens):
        self.start_save(tokens)
        self.settle()

    def load(self, tokens, length, held=0):
        request = self.start_load(tokens, length, held)
        self.settle()
        return request

    def step(self, ranks=None):
        """Run one task, or deliver one result. Returns whether there was any."""
        ranks = range(len(self.movers)) if ranks is None else ranks
        choices = [
            (pool.tasks, at) for r in ranks for pool in self._pools[r] for at in range(min(pool.count, len(pool.tasks)))
        ]
        choices += [(self._mail[rank], None) for rank in ranks if self._mail[rank]]
        if not choices:
            return False
        source, at = self._random.choice(choices)
        if at is None:
            self.decider.receive(pickle.loads(pickle.dumps(source.popleft())))
        else:
            source.pop(at)()
        return True

    def settle(self, ranks=None):
        while self.step(ranks):
            pass

    def _dispatch(self):
        while self.decider.outbox:
            message = pickle.dumps(self.decider.outbox.popleft())
            for mover, device in zip(self.movers, self.engine.devices, strict=True):
                job = pickle.loads(message)
                if isinstance(job, LookupJob):
                    mover.look_up(job)
                else:
                    mover.copy(job, device.fence())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.settle()
        for mover in self.movers:
            mover.close()
