"""The disk's queue holds a bounded number of bytes, and nobody waits while there is room."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvkeep.tiers.disk.direct import Depth

MIB = 1 << 20


def test_one_large_transfer_that_ends_lets_in_all_the_small_ones_that_fit():
    depth, together, entered = Depth(), threading.Barrier(8, timeout=30), threading.Event()

    def transfer():
        with depth.slot(8 * MIB):
            entered.set()
            together.wait()

    with ThreadPoolExecutor(8) as pool:
        with depth.slot(500 * MIB):
            transfers = [pool.submit(transfer) for _ in range(8)]
            assert not entered.wait(0.1)
        for future in transfers:
            future.result()


def test_a_transfer_that_fails_gives_its_room_back():
    depth = Depth()
    with pytest.raises(OSError, match="broken"), depth.slot(64 * MIB):
        raise OSError("broken")
    with contextlib.ExitStack() as inside:
        for _ in range(8):
            inside.enter_context(depth.slot(8 * MIB))
