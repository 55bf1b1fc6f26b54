import contextlib
import ctypes
import gc
import os
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvkeep import Store
from kvkeep.host.memory import HostMemory, Pinning
from kvkeep.host.reserve import Reserve
from tests.support.engine import LARGE, Engine, sequence
from tests.support.faults import Stall, run_python

MIB = 1 << 20


class LimitedPinner:
    def __init__(self, per_call=None, total=None):
        self.per_call, self.total, self.pinned = per_call, total, {}

    def pin(self, address, size):
        if (self.per_call and size > self.per_call) or (self.total is not None and self.size() + size > self.total):
            raise OSError("refused")
        self.pinned[address] = size

    def unpin(self, address, size):
        assert self.pinned.pop(address) == size

    def size(self):
        return sum(self.pinned.values())


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_ram_is_committed_as_it_is_used():
    engine, before = Engine(LARGE), resident()
    with Store(ram="1TiB", disk="off") as store:
        engine.save(store, sequence(256))
        assert engine.fetch(store, sequence(256)) == 252
        assert resident() - before < 128 * MIB


@pytest.mark.parametrize(
    ("limits", "pinned", "warnings"),
    [({}, 16, 0), ({"per_call": 4 * MIB}, 16, 0), ({"total": 7 * MIB}, 6, 1), ({"total": 0}, 0, 1)],
)
def test_memory_is_pinned_in_pieces_as_far_as_allowed(caplog, limits, pinned, warnings):
    pinner = LimitedPinner(**limits)
    engine = Engine(LARGE, pinner=pinner)
    with Store(ram="16MiB", disk="off") as store:
        for seed in range(4):
            engine.save(store, sequence(256, seed))
            assert engine.fetch(store, sequence(256, seed)) == 252
        store.wait_for_pinning()
        assert pinner.size() == pinned * MIB
    assert pinner.size() == 0
    assert caplog.text.count("pageable") == warnings


def test_memory_is_faulted_in_before_the_driver_is_asked_to_pin_it():
    class Pinner(LimitedPinner):
        def pin(self, address, size):
            flags = np.zeros(size // 4096, np.uint8)
            ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), flags.ctypes)
            shares.append((flags & 1).mean())
            super().pin(address, size)

    shares, memory = [], HostMemory(40 * MIB, Pinning())
    memory.view(0, MIB, Pinner())
    memory.reserve(33 * MIB, Pinner())
    memory.settle()
    memory.close()
    assert shares == [1, 1]


def test_no_copy_waits_for_pinning_and_closing_ends_it(monkeypatch):
    engine = Engine(LARGE, pinner=(pinner := LimitedPinner()))
    with Store(ram="1GiB", disk="off") as store, Stall(monkeypatch, LimitedPinner, "pin") as stall:
        engine.save(store, sequence(256))
        assert stall.reached.wait(60)
        assert (engine.fetch(store, sequence(256)), pinner.size()) == (252, 0)
    assert pinner.size() == 0
    assert "kvkeep-pin" not in {thread.name for thread in threading.enumerate()}


@pytest.mark.parametrize("is_allowed", [True, False])
def test_memory_is_first_touched_near_the_device(is_allowed):
    class Pinner(LimitedPinner):
        def nearest_cpus(self):
            return {max(ours), 9999} if is_allowed else {9999}

        def pin(self, address, size):
            seen.append(os.sched_getaffinity(0))
            super().pin(address, size)

    ours, seen, memory = os.sched_getaffinity(0), [], HostMemory(4 * MIB, Pinning())
    memory.reserve(MIB, Pinner())
    memory.settle()
    memory.close()
    assert (seen, os.sched_getaffinity(0)) == ([{max(ours)} if is_allowed else ours], ours)


def test_pinning_leaves_the_driver_alone_most_of_the_time_but_only_while_there_are_copies(monkeypatch):
    now, pinning = [100.0], Pinning()
    monkeypatch.setattr("kvkeep.host.memory.time", SimpleNamespace(monotonic=lambda: now[0]))
    assert pinning.pause_after(0.002) == 0
    with contextlib.closing(HostMemory(MIB, pinning)) as memory:
        memory.view(0, MIB, LimitedPinner())
    assert 0.002 / (0.002 + pinning.pause_after(0.002)) < 0.02
    assert pinning.pause_after(60) == 1
    now[0] += 1
    assert pinning.pause_after(0.002) == 0


def test_memory_stays_mapped_for_as_long_as_it_is_pinned():
    memory = HostMemory(4 * MIB, Pinning())
    mapping, owner = weakref.ref(memory.view(0, MIB, LimitedPinner()).base), weakref.ref(memory)
    memory.settle()
    del memory
    gc.collect()
    assert mapping() is not None
    owner().close()
    assert mapping() is None


@pytest.mark.parametrize(
    ("limit", "total", "is_cause"),
    [
        (8 * MIB, 8 * MIB, True),
        (64 << 10, 64 << 10, True),
        (0, 0, True),
        (None, 8 * MIB, False),
        (8 * MIB, 40 * MIB, False),
        (48 * MIB, 8 * MIB, False),
        (64 << 10, 0, False),
    ],
)
def test_the_memlock_limit_is_blamed_only_where_pinning_stopped_at_it(monkeypatch, caplog, limit, total, is_cause):
    monkeypatch.setattr("kvkeep.host.memory.memlock_limit", lambda: limit)
    with contextlib.closing(HostMemory(64 * MIB, Pinning())) as memory:
        memory.reserve(64 * MIB, pinner := LimitedPinner(total=total))
        memory.settle()
    assert ("refused more" in caplog.text, "MEMLOCK" in caplog.text, pinner.pinned) == (True, is_cause, {})


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0, 8 * MIB])
def test_it_runs_under_a_real_memlock_limit_and_says_so_once(limit):
    code = """
        import ctypes, os, resource, sys
        from kvkeep import Store
        from tests.support.engine import LARGE, Engine, sequence

        class Mlock:
            libc = ctypes.CDLL(None, use_errno=True)
            def pin(self, address, size):
                if self.libc.mlock(ctypes.c_void_p(address), ctypes.c_size_t(size)):
                    raise OSError(os.strerror(ctypes.get_errno()))
            def unpin(self, address, size):
                self.libc.munlock(ctypes.c_void_p(address), ctypes.c_size_t(size))

        engine = Engine(LARGE, pinner=Mlock())
        with Store(ram="64MiB", disk="off") as store:
            limit = min(int(sys.argv[1]), resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] % 2**64)
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
            if os.geteuid() == 0:
                os.seteuid(65534)  # The limit does not bind root.
            for seed in range(10):
                engine.save(store, sequence(256, seed))
                print(engine.fetch(store, sequence(256, seed)))
            store.wait_for_pinning()
    """
    out, err = run_python(code, limit)
    assert out.split() == ["252"] * 10
    assert len(err.splitlines()) == 1
    assert "RLIMIT_MEMLOCK" in err


def test_the_reserve_lends_memory_again_only_when_every_view_is_gone():
    reserve = Reserve(4 * MIB)
    reserve.warm(4 * MIB)
    lent = reserve.take(3 * MIB)
    lent[:] = 7
    address, views = lent.ctypes.data, [lent[5:9], torch.from_numpy(lent).view(torch.int32)[9:]]
    del lent
    while views:
        reserve.take(3 * MIB)[:] = 0
        assert np.asarray(views.pop()).all()
    assert reserve.take(3 * MIB).ctypes.data == address
    reserve.close()
