"""A fault of the disk is a miss, and it passes."""

import errno
import fcntl
import os

import pytest

from kvkeep import Store
from kvkeep.tiers.disk import tier
from tests.support.engine import LARGE, Engine, sequence
from tests.support.faults import Stall, eventually, flip, records

TOKENS = sequence(65)
TRANSFERS = {"preadv": os.preadv, "pwritev": os.pwritev}


@pytest.fixture
def engine():
    return Engine(LARGE)


@pytest.fixture
def store(disk):
    with Store(disk=disk, ram=0, chunk_tokens=16) as store:
        yield store


def swap(path, other):
    path.write_bytes(other.read_bytes())


def make_pipe(path, _):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "deleted": ("missing", lambda path, _: path.unlink()),
    "cut short": ("damaged", lambda path, _: os.truncate(path, 10_000)),
    "emptied": ("damaged", lambda path, _: os.truncate(path, 0)),
    "payload flipped": ("damaged", lambda path, _: flip(path, -5)),
    "header flipped": ("damaged", lambda path, _: flip(path, 200)),
    "swapped": ("damaged", swap),
    "a pipe": ("damaged", make_pipe),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_between_lookup_and_load_fails_once_and_heals(disk, store, engine, caplog, damage):
    kind, harm = DAMAGE[damage]
    engine.save(store, TOKENS[:48])
    before = records(disk)
    engine.save(store, TOKENS)
    (last,) = set(records(disk)) - set(before)
    assert store.lookup(engine.keys(TOKENS)) == 64
    harm(last, before[0])

    load = engine.load(store, TOKENS, 64)
    assert (load.complete, load.present[0].sum()) == (False, 12)
    assert engine.fetch(store, TOKENS) == 48
    engine.save(store, TOKENS)
    assert engine.fetch(store, TOKENS) == 64
    assert store.stats().faults == {kind: 1}
    assert caplog.text.count("damaged record") == (kind == "damaged")


def test_a_pointer_to_the_wrong_pages_is_a_miss(store, engine, monkeypatch):
    engine.save(store, TOKENS)
    ours, other = engine.keys(TOKENS).chain, sequence(65, 1)
    alias, locate = dict(zip(engine.keys(other).chain, ours, strict=True)), tier.DiskTier.locate

    def misled(self, runs):
        return locate(self, [run._replace(keys=[alias[key] for key in run.keys]) for run in runs])

    monkeypatch.setattr(tier.DiskTier, "locate", misled)
    assert not engine.load(store, other, 64).present[0].any()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
def test_a_write_that_fails_halfway_is_never_visible_and_saving_resumes(disk, store, engine, monkeypatch, caplog, code):
    def fail(fd, buffers):
        os.write(fd, buffers[0])
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(tier, "write_all", fail)
        for _ in range(5):
            engine.save(store, TOKENS)
            assert engine.fetch(store, TOKENS) == 0
    assert records(disk) == list(disk.rglob("*.part")) == []
    assert store.stats().dropped_saves.total() == 5
    assert caplog.text.count(os.strerror(code)) == 1
    eventually(lambda: engine.save(store, TOKENS) or engine.fetch(store, TOKENS) == 64)


def test_hits_go_on_while_the_disk_is_full(store, engine, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    engine.save(store, TOKENS)
    monkeypatch.setattr(tier, "write_all", full)
    for seed in range(1, 6):
        engine.save(store, sequence(65, seed))
        assert engine.fetch(store, TOKENS) == 64


def test_transfers_are_direct(store, engine, monkeypatch, tmp_path):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
        expected = {os.O_DIRECT}
    except OSError:
        expected = {0}
    flags = set()
    for name, original in TRANSFERS.items():

        def spy(fd, *args, call=original):
            moved = call(fd, *args)
            flags.add(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)
            return moved

        monkeypatch.setattr(os, name, spy)
    engine.save(store, TOKENS)
    assert engine.fetch(store, TOKENS) == 64
    assert flags == expected


def test_short_transfers_and_refused_direct_io_still_work(store, engine, monkeypatch):
    for name, original in TRANSFERS.items():

        def reluctant(fd, buffers, offset, call=original):
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
                raise OSError(errno.EINVAL, "no direct I/O")
            return call(fd, [buffers[0][:3001]], offset)

        monkeypatch.setattr(os, name, reluctant)
    engine.save(store, TOKENS)
    assert engine.fetch(store, TOKENS) == 64


def test_a_stalled_write_costs_the_same_prefix_a_bounded_wait(disk, engine, monkeypatch):
    with Store(disk=disk, ram=0, chunk_tokens=16, timeout=30) as store:
        engine.save(store, sequence(33, 1))
    with Store(disk=disk, ram=0, chunk_tokens=16, timeout=0.4) as store:
        stall = Stall(monkeypatch, tier, "write_all")
        with stall:
            request = engine.start_save(store, sequence(400))
            assert stall.reached.wait(30)
            assert engine.fetch(store, sequence(400)) == 0
            eventually(lambda: engine.fetch(store, sequence(33, 1)) == 32)
            assert store.wait(request.ticket, 30)  # The deadline frees the pages, though the disk is still stuck.
            assert store.flush()
            assert store.stats().dropped_saves == {"timeout": 1}


def test_a_stalled_write_does_not_delay_a_hit_from_ram(disk, engine, monkeypatch):
    with Store(disk=disk, timeout=30) as store, Stall(monkeypatch, tier, "write_all") as stall:
        engine.start_save(store, TOKENS)
        assert stall.reached.wait(30)
        assert engine.fetch(store, TOKENS) == 64


def test_a_stalled_read_is_one_miss_then_a_rest_then_hits_again(disk, engine, monkeypatch):
    with Store(disk=disk, ram=0, chunk_tokens=16, timeout=0.4) as store:
        engine.save(store, TOKENS)
        with Stall(monkeypatch, tier, "read_into"):
            assert not engine.load(store, TOKENS, 64).complete
            assert engine.fetch(store, TOKENS) == 0
            assert store.stats().faults == {"timeout": 1, "rested": 1}
        eventually(lambda: engine.fetch(store, TOKENS) == 64)


def test_a_stalled_lookup_still_finds_what_ram_has(disk, engine, monkeypatch):
    with Store(disk=disk, timeout=0.4) as store:
        engine.save(store, TOKENS[:32])
        with Stall(monkeypatch, tier.DiskTier, "locate"):
            assert engine.fetch(store, TOKENS) == 32
            assert store.stats().faults == {"timeout": 1}
