"""The parent: it forks the workers, kills them, and harms what they share. It has no thread when it forks."""

import contextlib
import logging
import os
import random
import signal
import sys
import time
from dataclasses import dataclass

from kvkeep import Store, operations
from kvkeep.host.sizes import format_size
from kvkeep.tiers.disk.folder import Folder
from tests.chaos import damage, pools
from tests.chaos.checks import SLACK
from tests.chaos.tally import Tally
from tests.chaos.worker import CAP, CHUNK_TOKENS, PLAIN, SEQUENCES, SHARED_CHUNKS, TIMEOUT, Worker
from tests.support.engine import Engine, sequence
from tests.support.faults import eventually, folder_bytes
from tests.support.servers import Server

MEMORY_GROWTH = 4 << 20
"""What the elder may gain in the last three quarters of the campaign, for each drive with its index."""

_WARM_UP, _SHORT = 12 << 20, 20_000
"""With fewer faults than that, the elder has yet to start some threads and fill some caches after the first quarter."""
_ELDER = 1
_SILENT_SECONDS = 60
_REPORT_SECONDS = 10


class BrokenPromiseError(Exception):
    pass


@dataclass(frozen=True)
class Plan:
    tiers: dict
    """The settings `disk`, `ram_folder` and `key_file`."""
    pool: Server | None
    seed: int
    faults: int
    kills: int
    workers: int
    seconds: float

    @property
    def shares_ram(self):
        return self.tiers["ram_folder"] != "off"

    @property
    def cap(self):
        """Of each drive. It is the least that a folder takes."""
        return max(CAP // len(self.tiers["disk"]), 1 << 20)


class Campaign:
    def __init__(self, plan):
        self.tally = Tally(plan.workers + 1)
        self._plan = plan
        self._folders = [Folder(root) for root in plan.tiers["disk"]]
        self._random = random.Random(plan.seed)
        self._pids = {}
        self._heard = {}
        self._quotas = [
            ("kill", plan.kills, self._kill),
            ("frozen process", plan.kills // 5 + 1, self._freeze),
            ("damaged index", plan.faults // 200 + 1, self._damage_index),
            ("cleared folder", plan.faults // 2000 + 1, self._clear),
            ("read-only folder", plan.faults // 500 + 1, self._make_read_only),
        ]
        if plan.pool:
            self._quotas.append(("frozen pool", plan.faults // 2000 + 1, self._freeze_pool))
            self._quotas.append(("restarted pool", plan.faults // 2000 + 1, self._restart_pool))
        self._needed = set(pools.possible_faults(plan.pool)) - {kind for kind, _, _ in self._quotas}
        """The workers' kinds of fault. Even a short campaign goes on until it has had each."""
        self._damaged_index = None

    def run(self):
        logging.getLogger("kvkeep").addHandler(logging.NullHandler())
        try:
            for row in range(1, self._plan.workers + 1):
                self._fork(row)
            self._inject()
            self.tally.set("stop", 1)
            while self._pids:
                self._look_after_workers()
        finally:
            for pid in self._pids.values():
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        self._check_aftermath()

    def _inject(self):
        """The workers set the pace, and each of the parent's faults keeps up with it."""
        start = reported = time.monotonic()
        while True:
            share = min(self.tally.faults() / self._plan.faults, 1)
            due = [fault for kind, quota, fault in self._quotas if self.tally[kind] < quota * share]
            if share == 1 and not due and all(self.tally[kind] for kind in self._needed):
                return
            self._look_after_workers()
            if due:
                self._random.choice(due)()
            if time.monotonic() > start + self._plan.seconds:
                raise BrokenPromiseError(f"only {self.tally.faults():,} faults in {self._plan.seconds:.0f} s")
            if time.monotonic() > reported + _REPORT_SECONDS:
                reported = time.monotonic()
                memory = format_size(self.tally["last memory"])
                print(
                    f"Faults: {self.tally.faults():,} of {self._plan.faults:,}; the elder has {memory}", file=sys.stderr
                )

    def _fork(self, row):
        seed = self._random.getrandbits(64)
        self._heard[row] = None, time.monotonic()
        if pid := os.fork():
            self._pids[row] = pid
        else:
            self.tally.row = row
            self.tally.set("at work", 0)
            self.tally.set("spared", 0)
            Worker(self._plan, self.tally, seed).live(elder=row == _ELDER)

    def _look_after_workers(self):
        time.sleep(self._random.uniform(0, 0.04))
        for row, pid in list(self._pids.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self._pids[row]
                if status:
                    raise BrokenPromiseError(f"worker {row} ended with status {os.waitstatus_to_exitcode(status)}")
            if (count := self.tally.rows("operations")[row]) != self._heard[row][0]:
                self._heard[row] = count, time.monotonic()
            elif time.monotonic() > self._heard[row][1] + _SILENT_SECONDS:
                raise BrokenPromiseError(f"worker {row} hangs")

    def _kill(self, row=None):
        row = row or self._random.choice([row for row in self._pids if row != _ELDER])
        if self.tally.rows("spared")[row]:
            return
        os.kill(self._pids[row], signal.SIGKILL)
        os.waitpid(self._pids.pop(row), 0)
        self.tally.fault("kill", self.tally.rows("at work")[row])
        self._fork(row)

    def _freeze(self):
        """For longer than any wait of the others' may last. Then it goes on, or is killed."""
        row = self._random.choice([row for row in self._pids if row != _ELDER])
        os.kill(self._pids[row], signal.SIGSTOP)
        time.sleep(TIMEOUT + SLACK + 0.2)
        self.tally.fault("frozen process", self.tally.rows("at work")[row])
        if self._random.random() < 0.5:
            self._kill(row)
        os.kill(self._pids[row], signal.SIGCONT)

    def _damage_index(self):
        """It is met if the index has been built anew by the time of the next damage."""
        if self._damaged_index is not None:
            self.tally.add("met damaged index", not os.fstat(self._damaged_index).st_nlink)
            os.close(self._damaged_index)
            self._damaged_index = None
        index, journal, shared = self._random.choice(self._folders).index_files()[:3]
        harm = self._random.choice([damage.flip, damage.flip, damage.scribble, damage.cut, damage.delete])
        # Running processes map the third file. To cut it would be to pull memory from under them.
        path = self._random.choice([index, index, journal] + [shared] * (harm is damage.delete))
        with contextlib.suppress(FileNotFoundError):
            handle = os.open(index, os.O_PATH)
            if sum(harm(path, self._random) for _ in range(30 if harm is damage.flip else 1)):
                self.tally.add("damaged index")
                self._damaged_index = handle
            else:
                os.close(handle)

    def _clear(self):
        """An operator's commands, beside the engines."""
        operations.status(**self._plan.tiers)
        operations.verify(repair=True, **self._plan.tiers)
        cleared = operations.clear(self._random.choice([None, ""]), **self._plan.tiers)
        self.tally.fault("cleared folder", cleared.chunks)

    def _make_read_only(self):
        root = self._random.choice(self._folders).root
        folders = [root, *(path for path in root.iterdir() if path.is_dir())]
        before = self.tally["denials"]
        self.tally.add("read-only turns")
        try:
            for folder in folders:
                folder.chmod(0o500)
            time.sleep(self._random.uniform(0.02, 0.06))
        finally:
            for folder in folders:
                folder.chmod(0o700)
        self.tally.add("read-only turns")
        self.tally.fault("read-only folder", self.tally["denials"] > before)

    def _freeze_pool(self):
        """For longer than any wait of a request's may last."""
        self._plan.pool.freeze()
        before = self.tally["pool calls"]
        time.sleep(TIMEOUT + SLACK + 0.2)
        self.tally.fault("frozen pool", self.tally["pool calls"] > before)
        self._plan.pool.thaw()

    def _restart_pool(self):
        self._plan.pool.kill()
        before = self.tally["pool calls"]
        self._plan.pool.start()
        self.tally.fault("restarted pool", self.tally["pool calls"] > before)

    def _check_aftermath(self):
        """No fault outlasts the campaign: a new store hits again, within the cap, in a folder with no litter."""
        engine = Engine(PLAIN)
        settings = {**self._plan.tiers, "pool": "off", "chunk_tokens": CHUNK_TOKENS, "timeout": 30}
        if self._plan.shares_ram:
            self._check_shared_ram(engine, settings)
        with Store(ram=0, **settings) as store:
            for tokens in SEQUENCES:
                for _ in range(len(tokens)):  # Each try may only find one more record that was damaged unseen.
                    engine.save(store, tokens)
                    if engine.fetch(store, tokens) == len(tokens) - 1:
                        break
                else:
                    raise BrokenPromiseError("a sequence that is saved again still misses")
        for folder in self._folders:
            own = {*folder.index_files(), *map(folder.record, folder.record_names())}
            files = {str(path) for path in folder.root.rglob("*") if not path.is_dir()}
            for pattern in ("kvkeep-cap", "kvkeep-drives", "kvkeep-erasures", "kvkeep-namespaces/*.json"):
                own.update(map(str, folder.root.glob(pattern)))
            if litter := files - own:
                raise BrokenPromiseError(f"files were left behind: {sorted(litter)}")
            if folder_bytes(folder.root) > self._plan.cap:
                raise BrokenPromiseError(f"a folder holds {folder_bytes(folder.root):,} bytes, over its cap")
        warm, last = self.tally["warm memory"], self.tally["last memory"]
        if last > warm + MEMORY_GROWTH * len(self._folders) + _WARM_UP * (self._plan.faults < _SHORT):
            raise BrokenPromiseError(f"the elder grew from {warm:,} to {last:,} bytes")
        for tier in ("ram", "disk", "pool") if self._plan.pool else ("ram", "disk"):
            if not self.tally[f"from {tier}"]:
                raise BrokenPromiseError(f"no load came from the {tier}, so little was checked")

    def _check_shared_ram(self, engine, settings):
        """No room has leaked if one sequence can take all of it, once the dead have lost their claims."""
        tokens = sequence(SHARED_CHUNKS * CHUNK_TOKENS + 1, 99)

        def fills_it():
            engine.save(store, tokens, hints={"priority": 100})
            return engine.fetch(store, tokens) == len(tokens) - 1

        with Store(ram=f"{SHARED_CHUNKS * 4}KiB", **settings | {"disk": "off"}) as store:
            try:
                eventually(fills_it)
            except AssertionError:
                raise BrokenPromiseError("the shared RAM tier has lost room") from None
