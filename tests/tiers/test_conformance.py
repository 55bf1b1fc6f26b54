"""The contract of `Tier`, which every tier below RAM keeps."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from kvkeep.core.extents import aligned
from kvkeep.core.keys import digest
from kvkeep.host.memory import allocate
from kvkeep.settings import load_settings
from kvkeep.tiers.base import Pages
from kvkeep.tiers.objects.storage import name_of, path_of
from kvkeep.tiers.record import Header, MissingRecordError, RecordError
from kvkeep.tiers.registry import open_tiers

PAGE = 3000


class Kind(NamedTuple):
    """How to open a tier, and how to reach a record's bytes behind its back. Setting None deletes them."""

    open: object
    get: object
    set: object
    name: object


def on_disk(disk, drives=()):
    def path(name):
        return next(disk.rglob(f"{name.hex()}.safetensors"))

    def set_(name, data):
        path(name).unlink() if data is None else path(name).write_bytes(data)

    return {"disk": [disk / name for name in drives] or disk}, lambda name: path(name).read_bytes(), set_


def in_valkey(url, nodes):
    prefix = os.urandom(4).hex()

    def ask(verb, name, *rest):
        for node in nodes:
            with contextlib.suppress(Exception):  # All but its owner redirect.
                return node.ask(verb, f"{prefix}:1:r:{name.hex()}", *rest)
        raise AssertionError

    def set_(name, data):
        ask("DEL", name) if data is None else ask("SET", name, data)

    return {"disk": "off", "pool": f"{url}?prefix={prefix}"}, partial(ask, "GET"), set_


def in_mooncake(url, client):
    def set_(name, data):
        assert client.remove(f"kvkeep:1:r:{name.hex()}", True) == 0
        assert data is None or client.put(f"kvkeep:1:r:{name.hex()}", data) == 0

    return {"disk": "off", "pool": url}, lambda name: client.get(f"kvkeep:1:r:{name.hex()}"), set_


def as_objects(pool):
    def set_(name, data):
        pool.set(path_of(name), data)

    return {"disk": "off", "pool": pool.url}, lambda name: pool.get(path_of(name)), set_


WITH_POINTERS = [
    "disk",
    "drives",
    "valkey",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("cluster", "mooncake")),
]
with_pointers = pytest.mark.parametrize("kind", WITH_POINTERS, indirect=True)
"""These find a record by any of its pages. The others need its last, and `test_object_search.py` covers that."""


@pytest.fixture
def drives(disk):
    """The parent of three."""
    return disk


@pytest.fixture(params=[*WITH_POINTERS, "folder", pytest.param("s3", marks=pytest.mark.slow)])
def kind(request):
    place, has_pointers = request.getfixturevalue(request.param), request.param not in ("folder", "s3")
    with contextlib.ExitStack() as stack:
        if not has_pointers:
            settings, get, set_ = as_objects(place)
        elif request.param == "disk":
            settings, get, set_ = on_disk(place)
        elif request.param == "drives":
            settings, get, set_ = on_disk(place, "abc")
        elif request.param == "mooncake":
            settings, get, set_ = in_mooncake(place.url, stack.enter_context(contextlib.closing(place.client())))
        else:
            settings, get, set_ = in_valkey(place.url, getattr(place, "nodes", [place]))

        def open_():
            (tier,) = open_tiers(load_settings(timeout=30, **settings))
            return stack.enter_context(contextlib.closing(tier))

        yield Kind(open_, get, set_, lambda of: of.name if has_pointers else name_of(of.part, of.keys[-1]))


def chain(count, seed="a"):
    return tuple(digest(seed, str(at)) for at in range(count))


def content(header):
    return np.random.default_rng(list(header.name)).integers(0, 256, header.size, np.uint8)


def keep(tier, keys, part="0", page=PAGE):
    header = Header(part, keys, page * len(keys), "a model")
    payload = allocate(aligned(header.size))
    payload[: header.size] = content(header)
    (score,) = tier.refresh([header])
    assert score is None or tier.write(header, payload, score).kept
    return header


def located(tier, keys, part="0"):
    (pieces,) = tier.locate([Pages(part, keys)])
    return pieces


def found(tier, keys, part="0"):
    """Of several drives, a name is followed by its drive's number."""
    return [(run.start, run.stop, ref and ref.name[:16], first) for run, ref, first in located(tier, keys, part)]


def read(tier, ref):
    return tier.read(ref, allocate(aligned(ref.size)))


@pytest.mark.parametrize("page", [1, PAGE, 3 << 20])
def test_another_user_of_the_tier_reads_back_the_exact_record(kind, page):
    header, tier = keep(kind.open(), chain(3), page=page), kind.open()
    ((_, ref, _),) = located(tier, header.keys)
    assert (ref.name[:16], ref.size) == (kind.name(header)[:16], aligned(header.size) + 4096)
    read_header, chunk = read(tier, ref)
    assert read_header == header
    assert np.array_equal(chunk, content(header))


@with_pointers
def test_locate_answers_for_several_runs_with_their_holes(kind):
    tier, keys = kind.open(), chain(12)
    first, last = keep(tier, keys[:4]), keep(tier, keys[8:])
    assert found(tier, keys) == [(0, 4, first.name, 0), (4, 8, None, 4), (8, 12, last.name, 8)]
    assert found(tier, keys[2:9]) == [(0, 2, first.name, -2), (2, 6, None, 2), (6, 7, last.name, 6)]
    covers = tier.locate([Pages("0", keys[:4]), Pages("1", keys[:4]), Pages("0", keys[10:])])
    assert [[ref and ref.name[:16] for _, ref, _ in pieces] for pieces in covers] == [[first.name], [None], [last.name]]
    assert tier.locate([]) == tier.refresh([]) == []


@with_pointers
def test_refresh_asks_only_for_what_is_not_all_there(kind):
    tier, keys = kind.open(), chain(8)
    keep(tier, keys[:4])
    wanted = [Header("0", run, PAGE * len(run)) for run in (keys[:4], keys[1:3], keys[:5], keys[4:])]
    assert [score is not None for score in tier.refresh(wanted)] == [False, False, True, True]


@with_pointers
def test_a_longer_record_replaces_a_short_tail_but_not_a_branch(kind):
    tier, keys = kind.open(), chain(4)
    tail = keep(tier, keys[:2])
    ((_, short, _),) = located(tier, tail.keys)
    whole, branch = keep(tier, keys), keep(tier, keys[:2] + chain(2, "b"))
    assert found(tier, whole.keys) == [(0, 4, whole.name, 0)]
    assert found(tier, branch.keys) == [(0, 4, branch.name, 0)]
    with pytest.raises(MissingRecordError):
        read(tier, short)


DAMAGE = {
    "gone": lambda data, other: None,
    "flipped": lambda data, other: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
    "cut": lambda data, other: data[:-4096],
    "stub": lambda data, other: b"x",
    "swapped": lambda data, other: other,
    "foreign": lambda data, other: b"\xff" * (1 << 20),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_record_fails_one_read_and_can_be_written_again(kind, damage):
    tier = kind.open()
    header, other = keep(tier, chain(4)), keep(tier, chain(4, "b"))
    ((_, ref, _),) = located(tier, header.keys)
    name = kind.name(header)
    kind.set(name, DAMAGE[damage](kind.get(name), kind.get(kind.name(other))))
    with pytest.raises(RecordError) as caught:
        read(tier, ref)
    may_have_grown = damage == "foreign" and name != header.name  # A longer record takes a shorter one's name there.
    assert caught.value.kind == ("missing" if damage == "gone" or may_have_grown else "damaged")
    if may_have_grown and (ref_now := located(tier, header.keys)[0].record):
        with pytest.raises(RecordError, match="damaged"):
            read(tier, ref_now)
    assert found(tier, header.keys) == [(0, 4, None, 0)]
    keep(tier, header.keys)
    assert np.array_equal(read(tier, ref)[1], content(header))


def test_threads_and_users_may_write_and_read_the_same_records_at_once(kind):
    tiers = kind.open(), kind.open()

    def work(number):
        tier = tiers[number % 2]
        header = keep(tier, chain(4, str(number // 4)), page=50_000)
        return [np.array_equal(read(tier, ref)[1], content(header)) for _, ref, _ in located(tier, header.keys) if ref]

    with ThreadPoolExecutor(4) as threads:
        assert all(all(same) for same in threads.map(work, range(32)))
        assert all(same == [True] for same in threads.map(work, range(32)))


def test_many_threads_may_read_one_record_at_once(kind):
    tier = kind.open()
    header = keep(tier, chain(4), page=200_000)
    ((_, ref, _),) = located(tier, header.keys)
    with ThreadPoolExecutor(8) as threads:
        assert all(np.array_equal(chunk, content(header)) for _, chunk in threads.map(partial(read, tier), [ref] * 32))
