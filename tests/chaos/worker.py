"""One engine's process: it looks up, loads, checks and saves, and sets traps for itself on the way."""

import contextlib
import faulthandler
import logging
import os
import random
import resource
import sys
import traceback
from operator import add
from unittest import mock

from kvkeep import Full, Group, Layout, SettingsError, Store
from kvkeep.core.placement import cells
from kvkeep.settings import load_settings
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.record import Header
from kvkeep.tiers.sealed.cipher import Cipher
from kvkeep.tiers.sealed.key import load_secret
from tests.chaos import checks, pools
from tests.chaos.damage import TO_RECORDS
from tests.chaos.system_calls import SystemCalls, obey_file_modes
from tests.support.engine import HYBRID, sequence

CAP = 2 << 20
CHUNK_TOKENS = 16
SHARED_CHUNKS = 8
"""So few that the workers keep taking each other's room."""
TIMEOUT = 0.1
PLAIN = Layout((Group(Full(), 8, (1536, 512)),))
"""Its chunks have no padding, so every flip of a payload is a wrong byte unless it is caught."""

SEQUENCES = [
    (sequence(fork) + sequence(96, branch))[:length]
    for fork in (0, 10, 32)
    for branch in range(1, 13)
    for length in (41, 65, 89)
]
"""They share prefixes of several alignments, and together they exceed the cap."""

_SCALED = {
    # With their usual pauses, the tiers would rest through most of the faults.
    "tiers.health._FIRST_REST": 0.002,
    "tiers.health._LONGEST_REST": 0.02,
    "tiers.remote.monitor._CHECK_SECONDS": 0.1,
    # At their usual size, the policy's memories would take half of the campaign to fill, and hide a leak.
    "eviction.history._CAPACITIES": 2,
    "eviction.ranking._OPEN_REQUESTS": 64,
}
_ROUNDS_A_STORE = 150
_ROOMY = 1 << 20
_TRAPS = {"full disk": 25, "I/O error": 40, "short transfer": 25, "lost write": 10}
_STALLS = 0.025


class RefusingPinner:
    def __init__(self, tally, random):
        self._tally, self._random = tally, random

    def pin(self, address, size):
        if self._random.random() < 0.6:
            self._tally.fault("failed pinning", True)
            raise OSError("cannot pin")

    def unpin(self, address, size):
        pass


class Worker:
    def __init__(self, plan, tally, seed):
        self._plan, self._tally = plan, tally
        self._random = random.Random(seed)
        self._folders = [Folder(root) for root in plan.tiers["disk"]]
        secret = load_secret(load_settings(**plan.tiers))
        self._as_stored = Cipher(secret).blind if secret else lambda header: header

    def live(self, *, elder):
        """Work until told to stop, and exit. The elder is never killed and keeps one store, so that leaks add up."""
        try:
            self._prepare()
            before = tuple(map(add, checks.holdings(), pools.library_holdings(self._plan.pool)))
            held = checks.held()
            while not self._tally["stop"]:
                self._use_a_store(elder)
                released = self._watch.soon(lambda: checks.holds_at_most(before), pools.lingering(self._plan.pool))
                assert released, (
                    f"threads and descriptors are {checks.holdings()}, over {before}: {checks.held() - held}"
                )
        except BaseException:
            self._fail(traceback.format_exc())
        os._exit(0)

    def _prepare(self):
        faulthandler.enable(sys.__stderr__)
        obey_file_modes()
        for target, value in _SCALED.items():
            mock.patch(f"kvkeep.{target}", value).start()
        self._pool = pools.access(self._plan.pool, self._tally, self._random)
        self._asked = pools.watch(self._tally, self._pool.tier)
        logging.getLogger("kvkeep").addHandler(checks.Surprises(self._fail))
        self._calls = SystemCalls(self._tally, self._random)
        self._watch = checks.Stopwatch(self._tally, self._fail)
        pinner = RefusingPinner(self._tally, self._random)
        self._engines = [checks.WaryEngine(layout, self._random.randrange(1000), pinner) for layout in (PLAIN, HYBRID)]

    def _fail(self, message):
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.getrlimit(resource.RLIMIT_FSIZE)[1],) * 2)
        print(f"Worker {self._tally.row}: {message}", file=sys.stderr, flush=True)
        if "deadline" in message:
            faulthandler.dump_traceback()
        os._exit(1)

    def _use_a_store(self, elder):
        if (store := self._open(elder)) is None:
            return
        self._tally.add("stores")
        self._harms_pool = store.settings.disk == "off"
        rounds = float("inf") if elder else self._random.randrange(_ROUNDS_A_STORE)
        while rounds > 0 and not self._tally["stop"]:
            engine, tokens = self._random.choices(self._engines, [9, 1])[0], self._random.choice(SEQUENCES)
            for _ in range(self._random.randrange(1, 16)):
                self._round(store, engine, tokens)
                rounds -= 1
            if elder and not self._tally["warm memory"] and self._tally.faults() >= self._plan.faults / 4:
                self._tally.set("warm memory", checks.resident_bytes())
            if elder and self._random.random() < 0.02:
                self._tally.set("last memory", checks.resident_bytes())
        idle = self._watch.soon(lambda: not store.stats().jobs and not store.stats().leases)
        assert idle, f"an idle store has jobs or leases: {store.stats()}"
        assert all(engine.is_idle() for engine in self._engines), "an idle store holds device pages"
        if elder:
            self._tally.set("last memory", checks.resident_bytes())
        with self._watch.within(7 * TIMEOUT + 4, "close"):  # Each of the index's two connections may be busy for 2 s.
            store.close()
        self._pool.hang_up()

    def _open(self, elder):
        ram = "16KiB" if elder else self._random.choice([0] * (2 if self._plan.shares_ram else 6) + ["24KiB", _ROOMY])
        if ram and self._plan.shares_ram:
            ram = f"{SHARED_CHUNKS * 4}KiB"
        disk, pool = self._plan.tiers["disk"], self._pool.url
        if self._plan.pool and not elder:
            disk, pool = self._random.choices([(disk, "off"), (disk, pool), ("off", pool)], [6, 1, 2])[0]
        turns = self._tally["read-only turns"]
        try:
            tiers = self._plan.tiers | {"ram": ram, "disk": disk, "pool": pool, "disk_size": self._plan.cap}
            return Store(chunk_tokens=CHUNK_TOKENS, timeout=TIMEOUT, **tiers)
        except SettingsError:
            if turns % 2 == 0 and turns == self._tally["read-only turns"]:
                raise
            self._tally.add("denials")  # A folder that is read-only at the start is refused, as documented.
            return None

    def _round(self, store, engine, tokens):
        """One request. A save is not always waited for, so it may run on into the next."""
        for kind in self._random.choices(list(_TRAPS), _TRAPS.values(), k=self._random.choice([0, 1, 2, 3, 5])):
            self._calls.arm(kind)
        if self._random.random() < _STALLS:
            self._calls.arm(self._random.choice(["stalled write", "stalled read"]))
        self._pool.arm()
        self._tally.set("at work", 1)
        with self._calls.size_limit() if self._random.random() < 0.02 else contextlib.nullcontext():
            with self._watch.within(TIMEOUT, "a lookup"):
                length = store.lookup(engine.keys(tokens))
            assert length < len(tokens), "a hit leaves no token to compute"
            if length:
                self._load(store, engine, tokens, length)
            self._save(store, engine, tokens)
        self._calls.disarm()

    def _load(self, store, engine, tokens, length):
        in_ram = store.settings.ram == _ROOMY and self._random.random() < 0.9  # Damage would seldom be met.
        harmed = {} if in_ram else self._harm(engine.keys(tokens), length)
        self._calls.opened.clear()
        self._asked.clear()
        held = self._random.choice([0, 0, 0, 8, 24])
        request = engine.start_load(store, tokens, length, held if held < length else 0)
        self._finish(store, request.ticket, "a load")
        assert request.lease.released, "a load has ended and kept its lease"
        wrong = engine.wrong_pages(request)
        assert not wrong, f"wrong bytes in the pages {wrong}"
        engine.release(request)
        for name, kind in harmed.items():
            is_met = name in self._asked if self._harms_pool else self._was_opened(name)
            self._tally.fault(kind, is_met)
        self._tally.add("loads")
        for tier in request.ticket.tiers:
            self._tally.add(f"from {tier}")
        for group, present in zip(engine.layout.groups, request.ticket.present, strict=True):
            self._tally.add("checked bytes", group.page_bytes * int(present.sum()))

    def _save(self, store, engine, tokens):
        request = engine.start_save(store, tokens)
        self._finish(store, request.ticket, "a save")
        if self._random.random() < 0.9:
            with self._watch.within(request.ticket.seconds, "a flush"):
                store.flush()

    def _finish(self, store, ticket, what):
        with self._watch.within(ticket.seconds, what):
            if self._random.random() < 0.06 and not store.wait(ticket, self._random.choice([0, 0.0003, 0.001])):
                store.cancel(ticket)
                self._tally.fault("abort", True)
            while not store.wait(ticket):  # The stopwatch decides what is too long.
                pass

    def _harm(self, keys, length):
        """Damage records between a lookup and its load. Returns what happened to each."""
        headers = [
            self._as_stored(Header(str(index), tuple(keys.pages(index, cell)), 0))
            for index, group in enumerate(keys.layout.groups)
            for run in group.needed(length)
            for cell in cells(run, group.cell_pages(CHUNK_TOKENS))
        ]
        names = [self._pool.name(header) if self._harms_pool else header.name for header in headers]
        harmed = {}
        for name in self._random.sample(names, min(self._random.randrange(7), len(names))):
            other, kind = self._random.choice(names), self._random.choice(["flipped file", *TO_RECORDS])
            if self._harms_pool:
                if self._pool.harm(name, other):
                    harmed[name] = "damaged pool value"
            elif TO_RECORDS[kind](self._path(name), self._random, self._path(other)):
                harmed[name] = kind
        return harmed

    def _path(self, name):
        """On the drive that has the record, if any has."""
        paths = [folder.record(name) for folder in self._folders]
        return next(filter(os.path.exists, paths), paths[0])

    def _was_opened(self, name):
        return any(folder.record(name) in self._calls.opened for folder in self._folders)
