"""A longer record replaces a short tail while another store uses it. The pages never leave, so they must hit."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from kvkeep import Store
from tests.support.engine import FULL, Engine, sequence

POOLS = ["valkey", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cluster", "mooncake"))]


class Pair(NamedTuple):
    writer: Store
    reader: Store
    tokens: list

    @property
    def tier(self):
        """The reader's."""
        return self.reader._worker.resources.tiers[0].tier

    def grow(self, length):
        Engine(FULL).save(self.writer, self.tokens[:length])

    def fetch(self):
        return Engine(FULL).fetch(self.reader, self.tokens[:9])


@pytest.fixture
def pair(request):
    """Two stores that share a tail of 8 tokens."""
    place = request.getfixturevalue(request.param)
    if request.param == "disk":
        where = {"disk": place}
    else:
        where = {"disk": "off", "pool": f"{place.url}?prefix={os.urandom(4).hex()}"}
    with contextlib.ExitStack() as stack:
        stores = [stack.enter_context(Store(ram=0, chunk_tokens=256, timeout=30, **where)) for _ in range(2)]
        pair = Pair(*stores, sequence(256))
        pair.grow(8)
        yield pair


@pytest.mark.parametrize("pair", ["disk", *POOLS], indirect=True)
def test_a_load_follows_a_tail_that_grows_just_before_each_read(pair, monkeypatch):
    read, lengths = pair.tier.read, [12, 16, 20]

    def grow_and_read(*args):
        if lengths:
            pair.grow(lengths.pop(0))
        return read(*args)

    monkeypatch.setattr(pair.tier, "read", grow_and_read)
    assert (pair.fetch(), lengths, pair.reader.stats().faults) == (8, [], {})


@pytest.mark.parametrize("pair", POOLS, indirect=True)
def test_a_tail_whose_room_is_reused_during_its_read_is_followed_and_is_no_damage(pair, monkeypatch):
    get_into, lengths = pair.tier.backend.get_into, [12]

    def read_and_grow(name, buffer):
        size = get_into(name, buffer)
        if lengths:
            pair.grow(lengths.pop())
            buffer[size // 2 : size] = 0xFF
        return size

    monkeypatch.setattr(pair.tier.backend, "get_into", read_and_grow)
    assert (pair.fetch(), lengths, pair.reader.stats().faults) == (8, [], {})


@pytest.mark.parametrize("pair", POOLS, indirect=True)
def test_a_lookup_follows_a_tail_that_grows_between_its_round_trips(pair, monkeypatch):
    backend, lengths = pair.tier.backend, [12, 16]
    has = backend.has

    def grow_and_ask(names):
        if lengths:
            pair.grow(lengths.pop(0))
        return has(names)

    monkeypatch.setattr(backend, "has", grow_and_ask)
    assert (pair.reader.lookup(Engine(FULL).keys(pair.tokens[:9])), lengths) == (8, [])


@pytest.mark.parametrize("pair", ["disk", *POOLS], indirect=True)
def test_every_fetch_hits_while_a_reply_is_saved_page_by_page(pair, monkeypatch):
    """The bounds on trying again are lifted, so that a busy machine cannot reach them."""
    monkeypatch.setattr("kvkeep.tiers.remote.tier._LOOKUP_TRIES", 64)
    monkeypatch.setattr("kvkeep.tiers.remote.mooncake._REWRITE_WAITS", [0.002] * 5000)
    with ThreadPoolExecutor(1) as thread:
        growing, hits = thread.submit(lambda: [pair.grow(length) for length in range(12, 257, 4)]), set()
        while not growing.done():
            hits.add(pair.fetch())
        growing.result()
    assert (hits, pair.reader.stats().faults) == ({8}, {})


@pytest.mark.slow
@pytest.mark.parametrize("pair", ["mooncake"], indirect=True)
@pytest.mark.parametrize(("asks", "hit"), [(2, 8), (10**9, 0)])
def test_a_pointer_that_is_being_set_is_awaited_but_not_for_ever(pair, monkeypatch, asks, hit):
    call, hidden = pair.tier.backend._call, iter(range(asks))
    monkeypatch.setattr(
        pair.tier.backend, "_call", lambda *args: call(*args) if next(hidden, None) is None else [-703] * len(args[1])
    )
    assert (pair.fetch(), pair.reader.stats().faults) == (hit, {})
