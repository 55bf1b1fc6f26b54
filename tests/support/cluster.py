"""A manager and one worker for each rank, with no threads: the test chooses which task or message comes next."""

import pickle
import random
from collections import deque
from unittest import mock

from kvkeep import Lease
from kvkeep.eviction import DEFAULT_POLICY, POLICIES
from kvkeep.host.threads import ThreadPool
from kvkeep.settings import load_settings
from kvkeep.store.jobs import Found, Loaded, LookupJob, Released
from kvkeep.store.planning.manager import Manager
from kvkeep.store.transfer.resources import Replica, Resources
from kvkeep.store.transfer.worker import Worker
from kvkeep.tiers.disk.opening import open_disk


class _ManualPool:
    def __init__(self, count):
        self.count = self._size = count
        self.tasks = []
        self.submit = self.tasks.append

    share = ThreadPool.share

    def close(self, deadline):
        return True


class Cluster:
    """Jobs and results are pickled on their way, as between processes. `disks` has a folder for each rank."""

    def __init__(self, engine, *, ram, disks=(), shards=(), seed=0, chunk_tokens=16, disk_size="64MiB"):
        self.engine = engine
        self._random = random.Random(seed)
        ranks = len(engine.devices)
        self._pools = [[] for _ in range(ranks)]
        self._leases = {}
        self._mail = [deque() for _ in range(ranks)]
        self.manager = Manager(
            ram=ram,
            policy=POLICIES[DEFAULT_POLICY],
            tiers=["disk"] * bool(disks),
            timeout=600,
            chunk_tokens=chunk_tokens,
            ranks=ranks,
        )
        self.workers = []
        for rank, (pools, mail) in enumerate(zip(self._pools, self._mail, strict=True)):
            tiers = [open_disk(load_settings(disk=disks[rank], disk_size=disk_size))] if disks else []

            def new_pool(_, count, pools=pools, resident=False):
                pools.append(_ManualPool(count))
                return pools[-1]

            with (
                mock.patch("kvkeep.store.transfer.resources.ThreadPool", new_pool),
                mock.patch("kvkeep.store.transfer.worker._NOTE_SECONDS", 0),
            ):
                resources = Resources(ram, tiers, 600, shards[rank] if shards else {}, Replica())
                self.workers.append(Worker(resources, mail.append))

    def start_save(self, tokens):
        request = self.engine.compute(tokens)
        request.ticket, job = self.manager.save(request.keys, request.spans)
        self._dispatch(job, request.lease)
        return request

    def start_lookup(self, tokens):
        ticket, job = self.manager.lookup(self.engine.keys(tokens))
        self._dispatch(job, Lease())
        return ticket

    def start_load(self, tokens, length, held=0):
        request = self.engine.prepare_load(tokens, length, held)
        request.ticket, job = self.manager.load(request.keys, request.spans)
        self._dispatch(job, request.lease)
        return request

    def start_prefetch(self, tokens, held=0, **options):
        keys = self.engine.keys(tokens, **options)
        assert self.manager.prefetches.add(keys, held)
        self.send_prefetches()
        return keys

    def send_prefetches(self):
        for order in self.manager.prefetches.plan():
            for worker in self.workers:
                worker.prefetch(pickle.loads(pickle.dumps(order)))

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
        ranks = range(len(self.workers)) if ranks is None else ranks
        choices = [
            (pool.tasks, at) for r in ranks for pool in self._pools[r] for at in range(min(pool.count, len(pool.tasks)))
        ]
        choices += [(self._mail[rank], None) for rank in ranks if self._mail[rank]]
        if not choices:
            return False
        source, at = self._random.choice(choices)
        if at is None:
            result = pickle.loads(pickle.dumps(source.popleft()))
            if self.manager.receive(result) and isinstance(result, Found | Loaded | Released):
                self._leases.pop(result.job, Lease()).release()
            self.send_prefetches()
        else:
            source.pop(at)()
        return True

    def settle(self, ranks=None):
        while self.step(ranks):
            pass

    def _dispatch(self, job, lease):
        if job is None:
            lease.release()
        else:
            self._leases[job.id], message = lease, pickle.dumps(job)
            for worker, device in zip(self.workers, self.engine.devices, strict=True):
                job = pickle.loads(message)
                if isinstance(job, LookupJob):
                    worker.look_up(job)
                else:
                    worker.copy(job, device.fence())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.settle()
        for worker in self.workers:
            worker.close()
