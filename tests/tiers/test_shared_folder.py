"""The pool in a shared folder: its URLs, its files' modes, many writers, and a mount that fails."""

import errno
import os
import stat

import pytest

from kvkeep import SettingsError, operations
from kvkeep.settings import load_settings
from kvkeep.tiers.objects import folder as module
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import Stall, eventually, start_python
from tests.support.object_pools import open_store

TOKENS = sequence(65)


@pytest.fixture
def engine():
    return Engine(FULL)


def hits_return(engine, store):
    eventually(lambda: engine.save(store, TOKENS) or engine.fetch(store, TOKENS) == 64)


def pool_levels(url, **settings):
    return [each.level for each in operations.doctor(pool=url, **settings) if each.name == "pool"]


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("file:///mnt/kv/", "/mnt/kv"),
        ("FILE://localhost/mnt/kv", "/mnt/kv"),
        ("file:///mnt/a b/ü#1@x", "/mnt/a b/ü#1@x"),
        ("file:///mnt/a%20b%3F", "/mnt/a b?"),
    ],
)
def test_urls_as_people_type_them(text, path):
    url = load_settings(pool=text).pool
    assert url.path == load_settings(pool=str(url)).pool.path == path


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file://mnt/kv", "three slashes"),
        ("file://~/kv", "three slashes"),
        ("file:///", "below the root"),
        ("file:///a%00", "control characters"),
        ("file:///kv?ttl=7d", "no options"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause(text, cause):
    with pytest.raises(SettingsError, match=cause):
        load_settings(pool=text)


def test_a_file_in_the_folders_place_fails_the_start_and_the_doctor(folder):
    folder.path.write_text("mine")
    with pytest.raises(SettingsError, match="Not a directory"):
        open_store(folder.url)
    assert pool_levels(folder.url) == ["problem"]


def test_the_doctor_leaves_nothing(folder):
    assert (pool_levels(folder.url), folder.path.exists()) == (["ok"], False)


@pytest.mark.parametrize(("given", "modes"), [(None, {0o700, 0o600}), (0o755, {0o700, 0o600}), (0o775, {0o770, 0o660})])
def test_records_are_private_unless_the_folder_is_a_groups(folder, engine, given, modes):
    if given:
        folder.path.mkdir()
        folder.path.chmod(given)
    umask = os.umask(0o002 if given is None else 0o022)
    try:
        for seed in range(2):  # The second store finds the folder that the first has made.
            with open_store(folder.url) as store:
                engine.save(store, sequence(65, seed))
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o777 for path in folder.path.rglob("*")} == modes


def test_a_folder_that_is_removed_under_an_engine_is_made_again(folder, engine):
    with open_store(folder.url) as store:
        engine.save(store, TOKENS)
        folder.path.rename(folder.path.with_name("moved"))
        assert engine.fetch(store, TOKENS) == 0
        engine.save(store, TOKENS)
        assert engine.fetch(store, TOKENS) == 64


@pytest.mark.parametrize("stranger", ["empty", "fifo", "text"])
def test_what_is_no_record_is_a_miss_and_is_replaced(folder, engine, stranger):
    with open_store(folder.url) as store:
        engine.save(store, TOKENS)
        for path in folder.paths():
            folder.set(path, None)
            os.mkfifo(folder.root / path) if stranger == "fifo" else folder.set(path, b"text" * (stranger == "text"))
        assert engine.fetch(store, TOKENS) == 0
        engine.save(store, TOKENS)
        assert engine.fetch(store, TOKENS) == 64


def test_a_header_of_several_blocks_is_read(folder):
    engine = Engine(FULL, 512)
    with open_store(folder.url, chunk_tokens=1024) as store:
        engine.save(store, sequence(1025))
        assert engine.fetch(store, sequence(1025)) == 1024


def fail_with(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_stale_handle_is_a_record_that_has_gone(folder, engine, monkeypatch):
    with open_store(folder.url) as store:
        engine.save(store, TOKENS)
        monkeypatch.setattr(module, "read_into", fail_with(errno.ESTALE))
        assert engine.fetch(store, TOKENS) == 0
        assert set(store.stats().faults) == {"missing"}


def test_a_full_file_system_is_left_with_no_part_of_a_record(folder, engine, monkeypatch):
    with open_store(folder.url) as store:
        with monkeypatch.context() as patch:
            patch.setattr(module, "write_all", fail_with(errno.ENOSPC))
            engine.save(store, TOKENS)
        assert folder.paths() == []
        hits_return(engine, store)


@pytest.mark.slow
@pytest.mark.usefixtures("short_pauses")
def test_a_frozen_mount_costs_one_deadline_and_then_nothing(folder, engine, monkeypatch):
    with open_store(folder.url, timeout=0.5) as store:
        hits_return(engine, store)
        with Stall(monkeypatch, os, "pread"):
            assert [engine.fetch(store, TOKENS) for _ in range(5)] == [0] * 5
            assert store.stats().faults["rested"] >= 4
        hits_return(engine, store)


@pytest.mark.slow
def test_a_mount_that_is_frozen_at_the_start_holds_up_no_store_and_no_doctor(folder, engine, monkeypatch, caplog):
    monkeypatch.setattr("kvkeep.tiers.remote.opening._MIN_PATIENCE", 0.1)
    with Stall(monkeypatch, module, "nearest_existing"):
        assert pool_levels(folder.url, timeout=0.1) == ["problem"]
        store = open_store(folder.url, timeout=0.3)
        assert engine.fetch(store, TOKENS) == 0
        assert "does not answer" in caplog.text
    with store:
        hits_return(engine, store)


@pytest.mark.slow
def test_hosts_write_the_same_records_at_once_and_one_is_killed(folder, engine):
    code = """
        import itertools, sys
        from tests.support.engine import FULL, Engine, sequence
        from tests.support.object_pools import open_store

        engine = Engine(FULL)
        with open_store(sys.argv[1]) as store:
            print(flush=True)
            for seed in range(40) if sys.argv[2] == "ends" else itertools.count():
                engine.save(store, sequence(65, seed))
                assert engine.fetch(store, sequence(65, seed)) == 64
            assert not store.stats().faults
    """
    with (
        start_python(code, folder.url, "ends") as first,
        start_python(code, folder.url, "ends") as second,
        start_python(code, folder.url, "is killed") as victim,
    ):
        first.stdout.readline()
        victim.stdout.readline()
        eventually(lambda: len(folder.paths()) > 20)
        victim.kill()
        assert [(process.stderr.read(), process.wait()) for process in (first, second)] == [("", 0)] * 2
    with open_store(folder.url) as store:
        assert {engine.fetch(store, sequence(65, seed)) for seed in range(40)} == {64}
