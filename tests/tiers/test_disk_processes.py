"""Real processes on one folder, and real kills."""

import os
import random
import signal
import time
from pathlib import Path

import pytest

from kvkeep import Store
from tests.support.engine import LARGE, Engine, sequence
from tests.support.faults import folder_bytes, records, run_python, start_python

pytestmark = pytest.mark.slow

CAP = 8 << 20
WRITER = """
    import sys
    from kvkeep import Store
    from tests.support.engine import LARGE, Engine, sequence

    engine = Engine(LARGE)
    with Store(disk=sys.argv[1], disk_size="8MiB", ram=0, chunk_tokens=16) as store:
        for seed in range(int(sys.argv[2]), int(sys.argv[3])):
            engine.save(store, sequence(65, seed))
            engine.fetch(store, sequence(65, seed))
            print(seed)
        assert set(store.stats().faults) <= {"missing"}, store.stats()
"""


def assert_tidy(disk):
    """With no writer left, there are only records, and all of them count toward the cap."""
    with Store(disk=disk, ram=0, chunk_tokens=16) as store:
        assert not list((disk / "kvkeep-incoming").iterdir())
        before = set(records(disk))
        Engine(LARGE).save(store, sequence(800, 10**6))
    assert before.isdisjoint(records(disk))
    assert folder_bytes(disk) <= CAP
    assert {path.name for path in disk.iterdir()} == {
        f"kvkeep-{n}" for n in ("cap", "index-1.sqlite", "records", "incoming", "namespaces", "erasures")
    }


def test_store_kill_restart_five_times(disk):
    chance = random.Random(0)
    for life in range(5):
        with start_python(WRITER, disk, life * 10_000, (life + 1) * 10_000, PYTHONUNBUFFERED="1") as writer:
            for _ in range(10):
                last = writer.stdout.readline()
            assert "/dev/shm" not in Path(f"/proc/{writer.pid}/maps").read_text(), "a kill would leave that behind"
            time.sleep(chance.random() * 0.03)  # So that the kill lands anywhere in a write.
            writer.send_signal(signal.SIGKILL)
            last = int((last + writer.stdout.read()).split()[-1])
        assert folder_bytes(disk) <= CAP
        with Store(disk=disk, ram=0) as store:
            assert Engine(LARGE).fetch(store, sequence(65, last)) == 64
    assert_tidy(disk)


@pytest.mark.parametrize("moment", ["Index.claim", "tier.write_all", "Index.within", "Index.remove", "tier.take_over"])
def test_a_kill_at_each_step_of_a_write_leaves_nothing_behind(disk, moment):
    run_python(WRITER, disk, 0, 10)
    killer = f"""
    import os
    from kvkeep.tiers.disk import tier
    from kvkeep.tiers.disk.index import Index
    def die_after(*args, call={moment}):
        call(*args)
        os.kill(os.getpid(), 9)
    {moment} = die_after
    """
    with start_python(killer + WRITER, disk, 10, 20) as writer:
        assert writer.wait() == -signal.SIGKILL
    with Store(disk=disk, ram=0) as store:
        assert Engine(LARGE).fetch(store, sequence(65, 9)) == 64
    assert_tidy(disk)


def test_one_cap_holds_for_processes_that_write_at_once(disk):
    writers = [start_python(WRITER, disk, first, first + 60) for first in (0, 0, 1000)]
    peak = 0
    while any(writer.poll() is None for writer in writers):
        running = [writer for writer in writers if writer.poll() is None]
        for writer in running:  # A sum taken while files come and go could count a record and its replacement.
            os.kill(writer.pid, signal.SIGSTOP)
        for writer in running:
            os.waitid(os.P_PID, writer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        peak = max(peak, folder_bytes(disk))
        for writer in running:
            writer.send_signal(signal.SIGCONT)
        time.sleep(0.02)  # The interval between samples.
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [("", 0)] * 3
    assert CAP * 0.8 < peak <= CAP
    assert_tidy(disk)


def test_a_real_limit_on_file_size_loses_only_those_saves(disk):
    code = """
        import resource, sys
        from kvkeep import Store
        from tests.support.engine import LARGE, Engine, sequence
        from tests.support.faults import eventually

        engine, tokens = Engine(LARGE), sequence(129)
        with Store(disk=sys.argv[1], ram=0, chunk_tokens=128) as store:
            _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, hard))
            engine.save(store, tokens)
            assert engine.fetch(store, tokens) == 0
            resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
            eventually(lambda: engine.save(store, tokens) or engine.fetch(store, tokens) == 128)
    """
    assert "File too large" in run_python(code, disk)[1]


def test_a_normal_exit_flushes_and_the_hash_seed_does_not_matter(disk):
    code = """
        import sys
        from kvkeep import Store
        from tests.support.engine import LARGE, Engine, sequence

        engine, store = Engine(LARGE), Store(disk=sys.argv[1])
        print(engine.fetch(store, sequence(900), salt="tenant"))
        engine.start_save(store, sequence(900), salt="tenant")
    """
    assert [run_python(code, disk, PYTHONHASHSEED=seed) for seed in "12"] == [("0\n", ""), ("896\n", "")]
