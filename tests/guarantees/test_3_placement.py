"""One function maps a page to its place in a chunk, so a load may start and end anywhere."""

import pytest

from kvkeep import Store
from kvkeep.core.placement import place
from tests.support.engine import FULL, Engine, sequence

TOKENS = sequence(48)


@pytest.fixture(params=["ram", "disk"])
def store(request, disk):
    with Store(chunk_tokens=16, **({"disk": "off"} if request.param == "ram" else {"ram": 0, "disk": disk})) as store:
        yield store


def load_every_range(store):
    engine = Engine(FULL)
    engine.save(store, TOKENS)
    for length in range(4, 49, 4):
        for held in range(0, length, 4):
            assert engine.load(store, TOKENS, length, held).complete


def test_a_load_may_start_and_end_on_any_page(store):
    load_every_range(store)


def test_twin_a_load_that_takes_a_chunk_from_its_start_is_caught(store, monkeypatch):
    def from_the_start(chunk, span):
        placement = place(chunk, span)
        return placement._replace(slots=range(len(placement.slots)))

    monkeypatch.setattr("kvkeep.core.placement.place", from_the_start)
    monkeypatch.setattr("kvkeep.store.transfer.load.place", from_the_start)
    # From RAM the bytes are wrong. From disk, the keys in the record's header also give it away.
    with pytest.raises(AssertionError, match="wrong bytes" if store.settings.disk == "off" else "complete"):
        load_every_range(store)
