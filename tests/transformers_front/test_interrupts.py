"""Ctrl-C at any point of opening or closing leaves the object usable or closed, and leaks no thread."""

import inspect
import signal
import sys
import threading
from itertools import count

import pytest

import kvkeep
from tests.support.engine import FULL
from tests.support.models import text, tiny

pytestmark = pytest.mark.usefixtures("ctrl_c")

OWNERS = ("transformers/attachment.py", "engine/engine.py", "paged/cache.py", "host/reserve.py")
PROMPT = text(20)


def interrupted(action, point):
    """Run `action` with a SIGINT at one point of the owners' code. Returns False if it has fewer points than that.

    The points are those at which Python looks for signals: the start of a function, and the return from a builtin.
    """
    points = count()

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # It may be closing, when Python looks for no signal.
        frames = {"call": (frame, frame.f_back), "c_return": (frame,)}.get(event, ())
        if any(each.f_code.co_filename.endswith(OWNERS) for each in frames) and next(points) == point:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(points) <= point, "the interrupt was swallowed"
    return False


class Attached:
    def __init__(self, disk):
        self.model, self.disk = tiny(num_hidden_layers=1), disk

    def open(self):
        return kvkeep.attach(self.model, ram="1MiB", disk=self.disk)

    def works(self, kept):
        requests = kept.stats().lookups
        self.model.generate(PROMPT, max_new_tokens=1)
        if is_attached := "generate" in vars(self.model):
            assert (kept.last.reason, kept.stats().lookups) == (None, requests + 1)
        return is_attached

    def is_restored(self):
        return not (vars(self.model).keys() & {"generate", "_prefill"} or self.model._forward_hooks)


class Served(Attached):
    def open(self):
        return kvkeep.Engine(self.model, device_size="64KiB", ram="1MiB", disk=self.disk)

    def works(self, engine):
        try:
            engine.generate(PROMPT, 1)
        except RuntimeError as error:
            if "is closed" not in str(error):
                raise
            assert not engine.pending
            return False
        engine.submit(PROMPT[0], 9)
        engine.step()
        return True


class Paged(Attached):
    def open(self):
        return kvkeep.PagedCache(FULL, "model", device_size="64KiB", ram="1MiB", disk=self.disk)

    def works(self, cache):
        try:
            sequence = cache.open()
        except RuntimeError as error:
            if "is closed" not in str(error):
                raise
            return False
        sequence.resize(9)
        sequence.advance(9)
        sequence.commit(range(9))
        cache.check()
        return True


@pytest.fixture(params=[Attached, Served, Paged])
def front(request, disk):
    """Its first opening leaves the probe's verdict on the disk, which spares the others a probe."""
    front = request.param(disk)
    front.open().close()
    return front


@pytest.mark.slow
def test_an_interrupted_opening_leaves_nothing_behind(front):
    threads, opened = set(threading.enumerate()), []
    for point in count():
        if not interrupted(lambda: opened.append(front.open()), point):
            break
        assert front.is_restored(), point
        assert set(threading.enumerate()) <= threads, point
    with opened[0] as thing:
        assert point > 10
        assert front.works(thing)


@pytest.mark.slow
def test_an_interrupted_close_leaves_it_usable_or_closed(front):
    threads = set(threading.enumerate())
    for point in count():
        thing = front.open()
        assert front.works(thing)
        was_interrupted = interrupted(thing.close, point)
        if front.works(thing):
            thing.close()
        assert front.is_restored(), point
        assert set(threading.enumerate()) <= threads, point
        thing.close()
        if not was_interrupted:
            break
    assert point > 5
