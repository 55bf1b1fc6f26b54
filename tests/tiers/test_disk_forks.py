"""A child that opens its own store keeps the cap, whenever the fork came."""

import pytest

from tests.support.faults import run_python

PROGRAM = """
    import multiprocessing, sys, threading, time, warnings
    from kvkeep import Store
    from kvkeep.tiers.disk import forks
    from kvkeep.tiers.disk.index import Index
    from tests.support.engine import LARGE, Engine, sequence
    from tests.support.faults import folder_bytes

    warnings.simplefilter("ignore", DeprecationWarning)
    disk, moment = sys.argv[1:]
    opened = lambda: Store(disk=disk, disk_size="4MiB", ram=0, chunk_tokens=16, timeout=30)
    engine, claim, reached, go_on = Engine(LARGE), Index.claim, threading.Event(), threading.Event()

    def child(pipe):
        Index.claim, engine = claim, Engine(LARGE)
        with opened() as own:
            pipe.send(engine.fetch(own, sequence(65)))
            while seed := pipe.recv():
                engine.save(own, sequence(65, seed))
                pipe.send(engine.fetch(own, sequence(65, seed)))

    parent = opened()
    engine.save(parent, sequence(65))
    if moment != "idle":
        Index.claim = lambda *arguments: (reached.set(), go_on.wait(), claim(*arguments))
        engine.start_save(parent, sequence(17, 1))
        reached.wait()
        if moment == "stuck in a transaction":
            forks._FORK_SECONDS = 0
        else:
            threading.Timer(0.05, go_on.set).start()
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=child, args=(theirs,), daemon=True)
    worker.start()
    go_on.set()
    assert ours.recv() == 64
    assert engine.fetch(parent, sequence(65)) == 64
    parent.close()
    with opened() as other:
        for seed in range(100, 112, 2):
            ours.send(seed)
            assert ours.recv() == engine.fetch(other, sequence(65, seed)) == 64
            engine.save(other, sequence(65, seed + 1))
            assert folder_bytes(disk) <= 4 << 20
    ours.send(None)
    worker.join()
    print(worker.exitcode)
"""


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["idle", "in a transaction", "stuck in a transaction"])
def test_parent_and_child_share_one_cap_and_their_records(disk, moment):
    assert run_python(PROGRAM, disk, moment)[0] == "0\n"
