"""Faults that reach the index and the cap as well as the records."""

import contextlib
import errno
import os
import sqlite3
from unittest.mock import Mock

import pytest

from kvkeep import Store
from kvkeep.operations.removal import remove_index
from kvkeep.tiers.disk import folder_manager, recovery
from kvkeep.tiers.disk.database import Database, StandIn
from kvkeep.tiers.disk.folder import Folder
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import eventually, records, run_python

TOKENS = sequence(65)


def filled(disk):
    with Store(disk=disk, disk_size="4MiB", ram=0, chunk_tokens=16) as store:
        Engine(FULL).save(store, TOKENS)


@pytest.mark.parametrize(
    "nonsense",
    [
        "UPDATE pointers SET slot = -1",
        "UPDATE pointers SET slot = 'one'",
        "UPDATE pointers SET slot = (slot + 1) % 4",
        "DELETE FROM pointers WHERE slot = 3",
        "UPDATE records SET size = 1 << 62",
        "UPDATE records SET pages = 0",
        "UPDATE records SET name = id",
        "UPDATE records SET name = CAST(x'ff' AS TEXT) || id",
        "INSERT INTO claims (name, size) VALUES (7, 7)",
    ],
)
def test_an_index_that_answers_with_nonsense_heals(disk, nonsense):
    """SQLite has no checksums, so a flipped bit can give a value any type and size."""
    filled(disk)
    with contextlib.closing(sqlite3.connect(disk / "kvkeep-index-1.sqlite")) as index, index:
        index.execute(nonsense)
    engine = Engine(FULL)
    with Store(disk=disk, ram=0, chunk_tokens=16) as store:
        eventually(lambda: engine.fetch(store, TOKENS) == 64 or engine.save(store, TOKENS))
        assert "error" not in store.stats().faults


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [
        (b"used + new.size", b"used * new.size"),
        (b"used + new.size", b"used / new.size"),
        (b"used - old.size", b"used / old.size"),
        (b"pointers WHERE record = old.id", b"pointers WHERE record < old.id"),
        (b"labels WHERE record = old.id", b"labels WHERE record < old.id"),
    ],
)
def test_an_index_whose_schema_is_damaged_but_still_parses_is_rebuilt(disk, sound, damaged):
    filled(disk)
    index = Folder(disk).index
    assert sound in index.read_bytes()
    index.write_bytes(index.read_bytes().replace(sound, damaged))
    engine = Engine(FULL)
    with Store(disk=disk, ram=0, chunk_tokens=16) as store:
        eventually(lambda: engine.fetch(store, TOKENS) == 64)
        engine.save(store, other := sequence(65, 1))
        assert (engine.fetch(store, TOKENS), engine.fetch(store, other)) == (64, 64)
    assert damaged not in index.read_bytes()


def test_a_new_record_inherits_no_pointers_from_one_whose_id_is_damaged(disk):
    filled(disk)
    with contextlib.closing(sqlite3.connect(Folder(disk).index)) as index, index:
        index.execute("UPDATE records SET id = 0 WHERE id = (SELECT max(id) FROM records)")
    engine = Engine(FULL)
    with Store(disk=disk, ram=0, chunk_tokens=16) as store:
        for tokens in (sequence(65, 1), TOKENS):
            eventually(lambda tokens=tokens: engine.fetch(store, tokens) == 64 or engine.save(store, tokens))
        assert "error" not in store.stats().faults


def test_an_index_with_a_later_versions_table_is_kept(disk):
    filled(disk)
    with contextlib.closing(sqlite3.connect(Folder(disk).index)) as index:
        index.executescript("CREATE TABLE later (id); PRAGMA user_version = 3")
    with Store(disk=disk, ram=0, chunk_tokens=16) as store:
        assert Engine(FULL).fetch(store, TOKENS) == 64
    assert b"CREATE TABLE later" in Folder(disk).index.read_bytes()


def test_an_index_whose_pointers_are_out_of_order_heals(disk):
    """SQLite reports nothing. It takes the fourth prompt's pointers, and then searches for them in the wrong place."""
    engine, prompts = Engine(FULL), [sequence(17, seed) for seed in range(6, 10)]
    with Store(disk=disk, disk_size="4MiB", ram=0, chunk_tokens=16) as store:
        for tokens in prompts[:2]:
            engine.save(store, tokens)
    with contextlib.closing(sqlite3.connect(disk / "kvkeep-index-1.sqlite")) as index:
        (page,) = index.execute("SELECT rootpage FROM sqlite_master WHERE name = 'pointers'").fetchone()
    with open(disk / "kvkeep-index-1.sqlite", "r+b") as index:
        # Byte 14 of a page has the offset of its fourth row. This one leads to free space, which reads as NULLs.
        os.pwrite(index.fileno(), (3000).to_bytes(2), (page - 1) * 4096 + 14)
    with Store(disk=disk, ram=0, chunk_tokens=16) as store:
        for tokens in prompts:
            eventually(lambda tokens=tokens: engine.fetch(store, tokens) == 16 or engine.save(store, tokens))
        assert "error" not in store.stats().faults


@pytest.mark.parametrize("kind", [Database, StandIn])
def test_no_index_comes_to_share_the_memory_of_a_deleted_one(disk, kind):
    """SQLite would cut that file short under the processes that map it, and they would die of SIGBUS."""
    with Store(disk=disk, disk_size="4MiB", ram=0, chunk_tokens=16) as store:
        Engine(FULL).save(store, TOKENS)
        index, _, memory = (folder := Folder(disk)).index_files()[:3]
        old = os.stat(memory)
        os.unlink(index)
        with contextlib.closing(kind(folder, 4 << 20, 5)) as database:
            database.drop_if_overwritten()
            with database.reading():
                pass
            assert not os.path.exists(index) or not os.path.samestat(old, os.stat(memory))


def test_an_index_that_says_it_is_read_only_is_rebuilt(disk):
    filled(disk)
    with open(disk / "kvkeep-index-1.sqlite", "r+b") as index:
        os.pwrite(index.fileno(), b"\x06", 18)
    with Store(disk=disk, ram=0) as store:
        Engine(FULL).save(store, sequence(17, 1))
        assert Engine(FULL).fetch(store, sequence(17, 1)) == 16


@pytest.mark.parametrize("text", ["41", "4194", "-4194304\n", "0\n", "\xff"])
def test_a_damaged_cap_evicts_nothing(disk, text):
    filled(disk)
    (disk / "kvkeep-cap").write_text(text)
    with Store(disk=disk, ram=0) as store:
        assert Engine(FULL).fetch(store, TOKENS) == 64


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_record_whose_format_digit_is_damaged_does_not_stay_for_ever(disk, rebuilt):
    filled(disk)
    path = records(disk)[0]
    path.write_bytes(path.read_bytes().replace(b'"format":"1"', b'"format":"3"'))
    if rebuilt:
        (disk / "kvkeep-index-1.sqlite").unlink()
    with Store(disk=disk, ram=0) as store:
        Engine(FULL).load(store, TOKENS, 64)
    assert not path.exists()


@pytest.mark.slow
def test_requests_go_on_when_not_even_the_index_can_grow_and_saving_resumes(disk):
    code = """
        import resource, sys
        from kvkeep import Store
        from tests.support.engine import FULL, Engine, sequence
        from tests.support.faults import eventually

        engine, room = Engine(FULL), resource.getrlimit(resource.RLIMIT_FSIZE)
        with Store(disk=sys.argv[1], ram=0, chunk_tokens=16) as store:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, room[1]))
            for seed in range(1, 6):
                engine.save(store, sequence(65, seed))
                print(engine.fetch(store, sequence(65, seed)), engine.fetch(store, sequence(65)))
            resource.setrlimit(resource.RLIMIT_FSIZE, room)
            eventually(lambda: engine.save(store, sequence(65, 1)) or engine.fetch(store, sequence(65, 1)) == 64)
    """
    filled(disk)
    assert run_python(code, disk)[0] == "0 64\n" * 5


def listed(disk):
    with contextlib.closing(sqlite3.connect(disk / "kvkeep-index-1.sqlite")) as index:
        return index.execute("SELECT count(*) FROM records").fetchone()[0]


def test_an_empty_index_that_another_process_left_is_filled_by_a_running_store(disk):
    filled(disk)
    with Store(disk=disk, ram=0, chunk_tokens=16) as store:
        remove_index(Folder(disk))
        with contextlib.closing(Database(Folder(disk), 4 << 20, 2)) as other, other.reading():
            pass  # As a process that looks one prompt up, and is killed.
        Engine(FULL).save(store, sequence(17, 1))
    assert listed(disk) == len(records(disk)) == 5


def test_an_index_that_is_removed_while_it_is_rebuilt_is_rebuilt_again(disk, monkeypatch):
    filled(disk)

    def interrupted(folder, database):
        monkeypatch.setattr(folder_manager, "reconcile", recovery.reconcile)
        recovery.reconcile(folder, database)
        remove_index(folder)

    monkeypatch.setattr(folder_manager, "reconcile", interrupted)
    with Store(disk=disk, ram=0, chunk_tokens=16) as store:
        Engine(FULL).save(store, sequence(17, 1))
    assert listed(disk) == len(records(disk)) == 5


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE, errno.ENOMEM])
def test_a_rebuild_that_runs_out_of_descriptors_or_memory_removes_no_record(disk, monkeypatch, code):
    filled(disk)
    remove_index(Folder(disk))
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "read_header", Mock(side_effect=OSError(code, os.strerror(code))))
        Store(disk=disk, ram=0).close()
    with Store(disk=disk, ram=0) as store:
        assert Engine(FULL).fetch(store, TOKENS) == 64
