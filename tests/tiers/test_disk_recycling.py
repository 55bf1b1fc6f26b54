"""A full folder writes new records over evicted ones, unless anybody could tell."""

import errno
import fcntl
import os
import signal

import pytest

from kvkeep import Store, operations
from kvkeep.tiers.disk import tier
from kvkeep.tiers.disk.folder import Folder, take_over
from tests.support.engine import LARGE, Engine, sequence
from tests.support.faults import folder_bytes, records

CAP = 4 << 20
OLD = b"old" * 100


@pytest.fixture
def record(tmp_path):
    (path := tmp_path / "record").write_bytes(OLD)
    path.chmod(0o600)
    return path


@pytest.fixture
def leases(record):
    with record.open("r+b") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError:
            return False
    return True


def take(record, size=None):
    return take_over(str(record), str(record.with_name("partial")), size or len(OLD))


def test_a_file_of_the_right_size_is_taken_over_and_locked(record, leases):
    inode, fd = record.stat().st_ino, take(record)
    assert not record.exists()
    assert (fd is not None) == leases
    if leases:
        with record.with_name("partial").open("rb") as other, pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert os.fstat(fd).st_ino == inode
        os.close(fd)


def test_a_file_that_is_being_read_keeps_its_bytes(record):
    with record.open("rb") as reader:
        assert take(record) is None
        assert (reader.read(), os.listdir(record.parent)) == (OLD, [])


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_link_never_leads_to_another_file_being_overwritten(record, link):
    link(record, other := record.with_name("other"))
    assert take(other) is None
    assert (record.read_bytes(), os.listdir(record.parent)) == (OLD, ["record"])


@pytest.mark.parametrize("flaw", ["size", "readable by others", "gone"])
def test_a_file_that_does_not_fit_is_deleted(record, flaw):
    record.chmod(0o644 if flaw == "readable by others" else 0o600)
    if flaw == "gone":
        record.unlink()
    assert take(record, 4096 if flaw == "size" else None) is None
    assert os.listdir(record.parent) == []


def test_a_full_folder_reuses_its_files_and_serves_the_new_bytes(disk, leases, monkeypatch):
    engine, sizes, write_all = Engine(LARGE), [], tier.write_all
    with Store(disk=disk, disk_size=CAP, ram=0, chunk_tokens=16) as store:
        for seed in range(6):
            engine.save(store, sequence(65, seed))
        monkeypatch.setattr(
            tier, "write_all", lambda fd, data: sizes.append(os.fstat(fd).st_size) or write_all(fd, data)
        )
        engine.save(store, sequence(65, 6))
        assert (engine.fetch(store, sequence(65, 6)), store.stats().faults) == (64, {})
        assert any(sizes) == leases
        assert folder_bytes(disk) <= CAP


def test_a_failed_write_over_a_victim_leaves_neither(disk, monkeypatch):
    def fail(fd, buffers):
        os.write(fd, buffers[0])
        raise OSError(errno.EIO, "broken")

    engine = Engine(LARGE)
    with Store(disk=disk, disk_size=CAP, ram=0, chunk_tokens=16) as store:
        for seed in range(6):
            engine.save(store, sequence(65, seed))
        before = {path: path.read_bytes() for path in records(disk)}
        monkeypatch.setattr(tier, "write_all", fail)
        engine.save(store, sequence(17, 6))
        assert {path: path.read_bytes() for path in records(disk)}.items() < before.items()
        assert not list(disk.rglob("*.part"))


def test_the_next_write_removes_a_file_that_a_killed_process_took_over_but_never_claimed(disk):
    with Store(disk=disk, ram=0) as store:
        (litter := disk / "kvkeep-incoming" / f"{'0' * 32}.part").write_bytes(OLD)
        Engine(LARGE).save(store, sequence(17))
        assert not litter.exists()


def test_the_commands_pass_over_a_file_that_is_being_taken_over(disk, leases):
    (folder := Folder(disk)).create()
    with open(folder.partial(bytes(16)), "wb") as file:
        if leases:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            os.link(file.name, folder.record(bytes(16)))  # As a scan sees it that found it before the rename.
        else:
            fcntl.flock(file, fcntl.LOCK_EX)
        assert operations.verify(disk=disk, repair=True).damage == []
        operations.clear(disk=disk)
        assert folder.partial_names() == {bytes(16)}
