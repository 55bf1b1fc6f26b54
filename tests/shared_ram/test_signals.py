"""Freeze a process at a line of the tier's code, use the tier beside it, and then kill it or let it go on.

To try every line: python -m tests.shared_ram.test_signals /dev/shm/kvkeep-signals 1
"""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from unittest import mock

import pytest

from kvkeep import Store
from kvkeep.tiers.shared_ram import contents
from kvkeep.tiers.shared_ram.file import TierFile
from kvkeep.tiers.shared_ram.locks import IndexHeldError, Locks
from tests.chaos.checks import Surprises
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import run_python, start_python

ROOM = 8
OLD, NEW = sequence(65, 1), sequence(97, 2)


def opened(folder):
    settings = {"ram": f"{ROOM * 4}KiB", "disk": "off", "chunk_tokens": 16, "policy": "lru", "timeout": 600}
    return Store(ram_folder=folder, **settings)


def victim(folder, stop_at):
    """Hit, replace a tail, evict and erase. It stops at line `stop_at` of the tier, in the order of first runs."""
    seen, engine = set(), Engine(FULL, 64)

    def trace(frame, event, _):
        if "shared_ram" not in (path := frame.f_code.co_filename) or path == __file__:
            return None
        if event == "line" and (path, frame.f_lineno) not in seen:
            seen.add((path, frame.f_lineno))
            if len(seen) == stop_at:
                os.kill(os.getpid(), signal.SIGSTOP)
        return trace

    threading.settrace(trace)
    sys.settrace(trace)
    with opened(folder) as store:
        engine.fetch(store, OLD)
        engine.save(store, OLD[:40])
        for tokens in (NEW[:24], NEW, sequence(33, 3)):
            engine.save(store, tokens, salt="victim")
            engine.fetch(store, tokens, salt="victim")
        contents.erase(folder, lambda stamp, _: stamp == engine.keys([], salt="victim").stamp)


def fork_victim(folder, stop_at):
    if pid := os.fork():
        return pid
    try:
        victim(folder, stop_at)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def try_line(folder, number, wakes):
    """Returns False once `number` is past the last line."""
    engine = Engine(FULL, 64)
    contents.clear(folder)
    with opened(folder) as store:
        engine.save(store, OLD, hints={"priority": 60})
    pid = fork_victim(folder, number)
    if not os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
        assert status == 0
        return False
    try:
        with opened(folder) as store:
            start = time.monotonic()
            assert engine.fetch(store, OLD) == 64
            engine.fetch(store, NEW, salt="victim")
            engine.save(store, sequence(65, 4))
            assert time.monotonic() < start + 60, "it waited for the frozen process"
            os.kill(pid, signal.SIGCONT if wakes else signal.SIGKILL)
            status, pid = os.waitpid(pid, 0)[1], None
            assert status == (0 if wakes else signal.SIGKILL)
            engine.fetch(store, sequence(65, 4))
            engine.fetch(store, NEW, salt="victim")
            with mock.patch("time.time", lambda now=time.time: now() + 10):  # Its loans have lapsed by then.
                engine.save(store, whole := sequence(ROOM * 16 + 1, 5), hints={"priority": 100})
            assert engine.fetch(store, whole) == ROOM * 16, "room has leaked"
            assert store.stats().ram_bytes == ROOM * 4096
    finally:
        if pid:
            os.kill(pid, signal.SIGKILL)
    return True


def main(folder, step):
    def fail(message):
        print(message, file=sys.stderr, flush=True)
        os._exit(1)

    logging.getLogger("kvkeep").addHandler(Surprises(fail))
    number = 1
    try:
        while all(try_line(folder, number, wakes) for wakes in (False, True)):
            number += step
    finally:
        print(number)
    contents.clear(folder)


@pytest.mark.slow
def test_a_process_that_is_frozen_or_killed_blocks_nobody_and_leaks_no_room(ram_folder):
    code = "import sys, pathlib; from tests.shared_ram.test_signals import main; main(pathlib.Path(sys.argv[1]), 47)"
    assert int(run_python(code, ram_folder)[0]) > 400


@pytest.mark.parametrize("moment", ["after locking", "before unlocking"])
def test_a_process_that_freezes_just_as_it_locks_or_unlocks_the_index_is_named(ram_folder, moment):
    code = """
        import fcntl, os, pathlib, signal, struct, sys
        from kvkeep.tiers.shared_ram.file import TierFile
        from kvkeep.tiers.shared_ram.locks import Locks

        def freezing(fd, command, lock, call=fcntl.fcntl):
            if sys.argv[2] == "before unlocking" and struct.unpack_from("h", lock)[0] == fcntl.F_UNLCK:
                os.kill(os.getpid(), signal.SIGSTOP)
            call(fd, command, lock)
            if sys.argv[2] == "after locking":
                os.kill(os.getpid(), signal.SIGSTOP)

        fcntl.fcntl = freezing
        with Locks(TierFile.open(pathlib.Path(sys.argv[1]))).index(0):
            pass
    """
    file = TierFile.open_or_create(ram_folder, 1 << 20)
    with start_python(code, ram_folder, moment) as process, contextlib.closing(Locks(file)) as locks:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            assert contents.survey(ram_folder).frozen_holder == process.pid
            with pytest.raises(IndexHeldError, match=f"process {process.pid} holds"), locks.index(600):
                pass
        finally:
            process.kill()


def test_a_forked_child_keeps_none_of_its_parents_locks(ram_folder):
    code = """
        import os, sys, threading
        from tests.shared_ram.test_signals import *
        from tests.support.faults import eventually
        store, engine, copying = opened(sys.argv[1]), Engine(FULL, 64), threading.Event()
        engine.device.to_host = lambda moves: (copying.set(), time.sleep(600))
        engine.start_save(store, sequence(ROOM * 16))
        copying.wait()
        reader, writer = os.pipe()
        if os.fork():
            os._exit(0)
        os.close(writer)
        os.read(reader, 1)
        with opened(sys.argv[1]) as own:
            eventually(lambda: Engine(FULL).save(own, NEW) or Engine(FULL).fetch(own, NEW))
        print("hit", flush=True)
        os._exit(0)
    """
    assert run_python(code, ram_folder)[0] == "hit\n"


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
