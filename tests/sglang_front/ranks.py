"""Functions for `Engine.call`, which runs them in each rank's scheduler between two steps."""

import contextlib
import functools
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.runtime_context import get_parallel

from kvkeep.devices.torch import TorchDevice, TorchFence
from tests.support.kernel import count_work

_to_device, _reached, _over = TorchDevice.to_device, threading.Event(), threading.Event()
_caught_up, _overlap = threading.Event(), contextlib.ExitStack()
_counter = functools.cache(lambda: count_work(pytest.MonkeyPatch()))


def linker(scheduler):
    return scheduler.tree_cache.linker.cache_linker


def stats(scheduler):
    return linker(scheduler)._store.stats()


def is_settled(scheduler):
    return scheduler.is_fully_idle() and not (scheduler.tree_cache.linker and stats(scheduler).jobs)


def evict(scheduler):
    """Empty the device's cache, as other traffic would. A flush would move kvkeep to a new namespace."""
    scheduler.tree_cache.evict(EvictParams(num_tokens=1 << 30))
    return scheduler.tree_cache.full_evictable_size()


def free_tokens(scheduler):
    return scheduler.token_to_kv_pool_allocator.available_size()


def waiting(scheduler):
    return len(scheduler.waiting_queue)


def groups(scheduler):
    return len(linker(scheduler).pools)


def count_launches(_):
    """Those of the copy kernel, from the first call on."""
    return _counter()


def shorten_hits(scheduler, tokens, rank):
    """As if one rank had lost the rest."""
    if rank == get_parallel().tp_rank:
        store = linker(scheduler)._store
        store.lookup = lambda *arguments, lookup=store.lookup, **options: min(lookup(*arguments, **options), tokens)


def spoil_loads(_, how, rank=None):
    """Make copies to the device `stall`, `fail`, or bring `zeros` for one group. None mends them."""
    if rank not in (None, get_parallel().tp_rank):
        return

    def spoilt(device, moves):
        if how == "fail":
            raise OSError("a copy has failed")
        if how == "stall":
            _reached.set()
            _over.wait(60)
        else:
            group = int(how.removeprefix("zeros "))
            moves = [move._replace(chunk=move.chunk * (move.placement.group != group)) for move in moves]
        _to_device(device, moves)

    TorchDevice.to_device = spoilt if how else _to_device
    _reached.clear()
    _over.clear() if how else _over.set()


class LateEvent:
    """An event on a stream whose work ends only with `catch_up`."""

    device = SimpleNamespace(index=None)

    def query(self):
        return _caught_up.is_set()

    def synchronize(self):
        _reached.set()
        _caught_up.wait(60)


def run_ahead(scheduler):
    """As under overlap scheduling: the scheduler's own stream is idle, and a pass is still on the forward stream."""
    ours, idle = linker(scheduler), SimpleNamespace(query=lambda: True, device=LateEvent.device, synchronize=int)
    _reached.clear()
    _caught_up.clear()
    device = ours._pools.device
    _overlap.enter_context(mock.patch.object(ours, "forward_stream", SimpleNamespace(record_event=LateEvent)))
    _overlap.enter_context(mock.patch.object(device, "fence", return_value=TorchFence(device, [idle])))


def catch_up(_):
    _caught_up.set()
    _overlap.close()


def is_stalled(_):
    return _reached.is_set()
