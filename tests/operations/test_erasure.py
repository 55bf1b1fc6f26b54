"""`clear` with a selection, beside running stores."""

import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvkeep import Lease, SettingsError, Store, operations
from kvkeep.core.stamps import tenant_mark
from kvkeep.operations import clearing
from kvkeep.store.housekeeping.notices import Listener
from kvkeep.store.transfer.save import SaveTask
from kvkeep.tiers.disk.tier import DiskTier
from kvkeep.tiers.sealed.key import write_key
from tests.compatibility.test_format_1 import FOLDER
from tests.support.engine import sequence
from tests.support.faults import Stall, eventually, flip, make_newer, records, start_python

pytestmark = pytest.mark.slow

TOKENS, ACME, OTHER = sequence(33), "acme-é-8c1f", "other"
SMALL = {"ram": "1MiB", "chunk_tokens": 16, "timeout": 30}


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    monkeypatch.setattr(clearing, "_CONFIRM_SECONDS", 60)


@pytest.fixture
def clear(kvkeep):
    def run(*arguments, code=0):
        status, out, err = kvkeep("clear", "--yes", "--json", *arguments)
        assert status == code, err
        return json.loads(out)

    return run


@pytest.fixture
def running(disk, engine):
    with Store(disk=disk, **SMALL) as store:
        fill(engine, store)
        yield store


def fill(engine, store):
    for salt in (ACME, OTHER, ""):
        engine.save(store, TOKENS, salt=salt)


def hits(engine, store):
    return [engine.fetch(store, TOKENS, salt=salt) for salt in (ACME, OTHER, "")]


def by_tier(cleared):
    return {tier["tier"]: tier["chunks"] for tier in cleared["tiers"]}


def stored(*folders):
    return b"".join(path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("has_key", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_tenant_goes_from_every_tier_and_the_others_stay(clear, engine, tmp_path, ram_folder, is_shared, has_key):
    write_key(key := tmp_path / "key")
    drives, pool = [tmp_path / "a", tmp_path / "b"], (tmp_path / "pool").as_uri()
    local = {"key_file": key if has_key else "off", "ram_folder": ram_folder if is_shared else "off"}
    flags = ["--salt", ACME, "--pool", pool, *(f"--disk={drive}" for drive in drives)]
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in local.items()]
    settings = {"disk": drives, "pool": pool, **local, **SMALL}
    with Store(**settings) as first, Store(**settings) as second:
        fill(engine, first)
        fill(engine, second)
        assert ACME.encode() not in (before := stored(tmp_path, ram_folder))
        assert (tenant_mark(ACME).encode() in before) != has_key
        counts = {"ram": 2} if is_shared else {}
        assert by_tier(clear(*flags, "--dry-run")) == counts | {"disk": 2, "pool": 2}
        assert hits(engine, first) == [32, 32, 32]
        assert by_tier(clear(*flags)) == counts | {"disk": 2, "pool": 2}
        assert hits(engine, first) == hits(engine, second) == [0, 32, 32]
        assert (set(second.stats().hit_tokens), second.stats().ram_bytes) == ({"ram"}, 4 * 4096)
        assert tenant_mark(ACME).encode() not in stored(tmp_path, ram_folder)
        assert len(records(tmp_path)) == 8
        engine.save(first, TOKENS, salt=ACME)
        assert hits(engine, second) == [32, 32, 32]


@pytest.mark.parametrize("is_shared", [False, True])
def test_what_a_prefetch_has_brought_into_ram_goes_too(clear, running, engine, disk, ram_folder, is_shared):
    with Store(disk=disk, ram_folder=ram_folder if is_shared else "off", **SMALL) as store:
        store.prefetcher.add(keys := engine.keys(TOKENS, salt=ACME))
        eventually(lambda: store.prefetcher.hit(keys) == 32)
        assert store.stats().ram_bytes == 2 * 4096
        clear("--salt", ACME)
        store.prefetcher.end(keys)
        assert (hits(engine, store), store.stats().ram_bytes, store.stats().leases) == ([0, 32, 32], 0, 0)


def test_engines_erase_in_their_shared_ram_even_if_clear_is_not_told_of_it(clear, engine, disk, ram_folder):
    with Store(disk=disk, ram_folder=ram_folder, **SMALL) as store:
        fill(engine, store)
        assert by_tier(clear("--salt", ACME)) == {"disk": 2}
        assert hits(engine, store) == [0, 32, 32]


def test_shared_ram_needs_no_disk(kvkeep, clear, engine, ram_folder):
    flags = "--disk=off", f"--ram-folder={ram_folder}"
    with Store(disk="off", ram_folder=ram_folder, **SMALL) as store:
        fill(engine, store)
        found = json.loads(kvkeep("status", "--json", *flags)[1])
        assert (found["ram"]["chunks"], [each["ram_bytes"] for each in found["namespaces"]]) == (6, [6 * 4096])
        assert by_tier(clear("--salt", ACME, "--salt", OTHER, *flags)) == {"ram": 4}
        assert hits(engine, store) == [0, 0, 32]
        assert by_tier(clear(*flags)) == {"ram": 2}
        assert hits(engine, store) == [0, 0, 0]


def test_a_pool_is_cleared_only_if_it_is_named(kvkeep, clear, engine, valkey, monkeypatch):
    monkeypatch.setenv("KVKEEP_POOL", valkey.url)
    with Store(disk="off", **SMALL | {"ram": 0}) as store:
        fill(engine, store)
        assert "The pool is left as it is" in kvkeep("clear", "--salt", ACME)[1]
        assert (clear()["chunks"], operations.clear(pool=valkey.url).chunks, hits(engine, store)) == (0, 0, [32] * 3)
        assert by_tier(clear("--salt", ACME, "--pool", valkey.url, "--disk", "off")) == {"pool": 2}
        assert hits(engine, store) == [0, 32, 32]
        assert clear("--older-than", "1h", "--pool", valkey.url)["chunks"] == 0
        assert operations.clear(older_than=0, pool=valkey.url).chunks == 4


def test_a_pool_that_cannot_be_reached_is_an_error_after_the_rest_is_done(kvkeep, running, engine, tmp_path):
    code, _, err = kvkeep("clear", "--yes", "--salt", ACME, "--pool", (tmp_path / "none").as_uri())
    assert (code, "cannot be cleared" in err, "cleared of 2 chunks" in err) == (2, True, True)
    assert hits(engine, running) == [0, 32, 32]


def test_without_their_key_records_stay_and_that_is_a_failure(kvkeep, clear, engine, disk, ram_folder, tmp_path):
    write_key(key := tmp_path / "key")
    for key_file in ("off", key):
        with Store(disk=disk, ram_folder=ram_folder, key_file=key_file, **SMALL) as store:
            fill(engine, store)
    found = clear("--salt", ACME, "--dry-run", "--ram-folder", ram_folder, code=1)
    assert (found["chunks"], found["other_key"]) == (4, 12)
    assert "--key-file" in kvkeep("clear", "--salt", ACME, "--dry-run")[1]
    assert clear("--salt", ACME, "--key-file", key)["chunks"] == 4


def test_records_of_the_first_release_are_counted_and_can_be_removed(kvkeep, clear, engine, disk):
    shutil.copytree(FOLDER, disk)
    with Store(disk=disk, **SMALL) as store:
        fill(engine, store)
        assert operations.status(disk=disk).unmarked == 8
        code, out, _ = kvkeep("clear", "--yes", "--salt", "tenant")
        assert (code, "8 chunks from the first release" in out, "clear --unmarked" in out) == (0, True, True)
        assert (clear("--unmarked")["chunks"], len(records(disk)), hits(engine, store)) == (8, 6, [32] * 3)


def test_a_damaged_record_could_be_anyones_and_a_newer_one_is_reported(clear, running, disk):
    damaged, newer = [path for path in records(disk) if tenant_mark(OTHER).encode() in path.read_bytes()]
    flip(damaged, 8)
    make_newer(newer)
    found = clear("--salt", ACME)
    assert (found["chunks"], found["newer_format"], newer.exists()) == (3, 1, True)


def test_a_namespace_is_named_by_the_start_of_its_id(clear, running, engine, disk):
    (old,) = operations.status(disk=disk).namespaces
    engine.save(running, TOKENS, namespace="new", salt=ACME)
    assert clear("--namespace", old.id[:6].upper(), "--salt", ACME)["chunks"] == 2
    assert hits(engine, running) == [0, 32, 32]
    assert clear("--namespace", old.id)["chunks"] == 4
    assert (hits(engine, running), engine.fetch(running, TOKENS, namespace="new", salt=ACME)) == ([0, 0, 0], 32)
    assert len(list((disk / "kvkeep-namespaces").iterdir())) == 1


def test_age_counts_from_the_save_even_if_a_record_is_used_or_copied(clear, engine, disk, monkeypatch):
    with Store(disk=disk, **SMALL) as store:
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time: now() - 8 * 86400)
            engine.save(store, TOKENS, salt=ACME)
        fill(engine, store)
        assert min(path.stat().st_mtime for path in records(disk)) > time.time() - 3600
        assert [clear("--older-than", age)["chunks"] for age in ("9d", "7d")] == [0, 2]
        assert hits(engine, store) == [0, 32, 32]


def test_a_request_that_is_running_does_not_put_its_kv_back(clear, running, engine):
    request = engine.compute(sequence(65), salt=ACME)
    assert running.lookup(request.keys) == 32
    clear("--salt", ACME)
    running.save(request.keys, request.spans, fence=engine.device.fence(), lease=Lease())
    assert (running.flush(), running.stats().dropped_saves, hits(engine, running)) == (True, {"erased": 1}, [0, 32, 32])


@pytest.mark.parametrize("step", ["refresh", "write"])
def test_nor_does_a_save_in_flight(engine, disk, monkeypatch, step):
    with Store(disk=disk, **SMALL) as store, ThreadPoolExecutor(1) as other:
        with Stall(monkeypatch, DiskTier, step) as writing:
            engine.start_save(store, TOKENS, salt=ACME)
            assert writing.reached.wait(60)
            with Stall(monkeypatch, SaveTask, "stop") as stopping:
                cleared = other.submit(operations.clear, salt=ACME, disk=disk)
                assert stopping.reached.wait(60)
        assert (cleared.result().confirmed, store.flush()) == (True, True)
        assert (records(disk), engine.fetch(store, TOKENS, salt=ACME)) == ([], 0)


def test_a_drive_that_hangs_keeps_no_engine_from_hearing_through_another(engine, tmp_path, monkeypatch):
    with Store(disk=[tmp_path / "a", tmp_path / "b"], **SMALL) as store:
        fill(engine, store)
        with Stall(monkeypatch, store._housekeeper._listeners[0], "_is_ready") as hang:
            (tmp_path / "a" / "kvkeep-erasures").unlink()
            assert hang.reached.wait(60)
            assert operations.clear(salt=ACME, disk=tmp_path / "b").confirmed
            assert store.stats().ram_bytes == 4 * 4096


def test_an_engine_hears_in_a_folder_that_was_deleted_and_made_again(clear, running, engine, disk):
    shutil.rmtree(disk)
    fill(engine, running)
    eventually((disk / "kvkeep-erasures").exists)
    running._housekeeper._wait_for_round()
    clear("--salt", ACME)
    assert hits(engine, running) == [0, 32, 32]


def test_a_line_that_is_no_notice_is_passed_over(disk):
    disk.mkdir()
    listener, heard = Listener(disk, lambda: True), []
    listener.poll(heard.append)
    (disk / "kvkeep-erasures").write_bytes(b'\xff\n[1, 2]\n{"a": 1}\n[null, nu\n[null, null, ["ab"], 7]\n[null')
    listener.poll(heard.append)
    listener.close()
    assert heard == [(None, None, {"ab"}, 7)]


@pytest.mark.slow
def test_a_frozen_engine_is_reported_and_forgets_when_it_wakes(kvkeep, disk, monkeypatch):
    code = """
        import os, signal, sys
        from kvkeep import Store
        from tests.support.engine import FULL, Engine, sequence
        from tests.support.faults import eventually
        with Store(disk=sys.argv[1], ram="1MiB", timeout=30) as store:
            Engine(FULL).save(store, sequence(33), salt="acme")
            os.kill(os.getpid(), signal.SIGSTOP)
            eventually(lambda: not Engine(FULL).fetch(store, sequence(33), salt="acme"))
    """
    monkeypatch.setattr(clearing, "_CONFIRM_SECONDS", 0.1)
    monkeypatch.setattr("kvkeep.operations.removal._LOCK_SECONDS", 0.1)
    with start_python(code, disk) as engine:
        os.waitpid(engine.pid, os.WUNTRACED)
        status, out, _ = kvkeep("clear", "--salt", "acme", "--yes")
        engine.send_signal(signal.SIGCONT)
        assert (status, "has not confirmed" in out, engine.wait(), records(disk)) == (1, True, 0, [])
    assert kvkeep("clear", "--salt", "acme", "--yes")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--salt", ""], "salt: it must be text"),
        (["--salt", ACME, "--unmarked"], "name no tenant"),
        (["--namespace", ""], "is not an id"),
        (["--namespace", "org/big"], "is not an id"),
        (["--older-than", "soon"], "is not a duration"),
        (["--older-than", "-1"], "zero or more"),
        (["--older-than", "nan"], "zero or more"),
        (["--salt", ACME, "--key-file", "/none"], "cannot be read"),
        (["--salt", ACME, "--disk", "off"], "no folder"),
    ],
)
def test_a_mistake_is_one_line_and_loses_nothing(kvkeep, running, engine, arguments, cause):
    code, out, err = kvkeep("clear", "--yes", *arguments)
    assert (code, out, len(err.splitlines()), cause in err, ACME in err) == (2, "", 1, True, False)
    assert running.stats().ram_bytes == 6 * 4096


def test_a_refusal_and_a_mistyped_salt_lose_nothing(kvkeep, running, disk):
    asked = []
    assert not operations.clear(salt=ACME, confirm=lambda *question: asked.append(question), disk=disk).chunks
    assert "white space" in kvkeep("clear", "--yes", "--salt", f"{ACME}\r")[1]
    with pytest.raises(SettingsError, match="must be text"):
        operations.clear(salt=7, disk=disk)
    assert (asked, len(records(disk)), running.stats().ram_bytes) == ([(str(disk), 2)], 6, 6 * 4096)
