import errno
import fcntl
import json
import os
import sys
from unittest import mock

import pytest

from kvkeep.host import memory
from kvkeep.operations import diagnosis, doctor
from tests.support.kernel import interpret
from tests.support.servers import Valkey


def finding(name, **settings):
    (found,) = [each for each in doctor(**settings) if each.name == name]
    assert bool(found.fix) == (found.level != "ok")
    return found


def test_it_covers_each_area_and_passes_here(kvkeep, store):
    code, out, _ = kvkeep("doctor", "--json")
    names = {each["name"] for each in json.loads(out)["findings"]}
    assert (code, json.loads(out)["ok"]) == (0, True)
    assert names >= {
        "memory",
        "huge pages",
        "pinning",
        "copier",
        "disk",
        "disk space",
        "direct I/O",
        "pool",
        "versions",
    }


def test_a_problem_comes_with_its_fix_and_status_1(kvkeep):
    code, out, _ = kvkeep("doctor", "--ram", "100TiB")
    problem, fix = out.splitlines()[:2]
    assert (code, problem.split()[:2], fix.split()[:4]) == (1, ["problem", "memory"], ["Fix:", "Set", "ram", "to"])
    assert kvkeep("doctor", "--ram", fix.split()[4])[0] == 0


def test_ram_that_leaves_little(monkeypatch):
    monkeypatch.setattr(diagnosis, "available_memory", lambda: 10 << 20)
    assert [finding("memory", ram=f"{size}MiB").level for size in (7, 9, 11)] == ["ok", "warning", "problem"]


@pytest.mark.parametrize(("text", "level"), [("always [madvise] never", "ok"), ("always madvise [never]", "warning")])
def test_huge_pages(monkeypatch, tmp_path, text, level):
    (tmp_path / "enabled").write_text(text)
    monkeypatch.setattr(diagnosis, "_HUGE_PAGES", tmp_path / "enabled")
    assert finding("huge pages").level == level


def test_pinning_is_tried_and_undone(monkeypatch):
    pinner = mock.Mock()
    monkeypatch.setattr(diagnosis, "_has_gpu", lambda: True)
    monkeypatch.setattr(diagnosis, "_cuda_pinner", lambda: pinner)
    assert finding("pinning", copier="torch").level == "ok"
    assert pinner.unpin.call_args_list == pinner.pin.call_args_list != []
    monkeypatch.setattr(memory, "memlock_limit", lambda: 8 << 20)
    pinner.pin.side_effect = OSError("no")
    assert "MEMLOCK" not in str(finding("pinning", copier="torch"))
    pinner.pin.side_effect = [OSError("no"), None]
    assert "ulimit -l" in finding("pinning", copier="torch").fix


@pytest.mark.gpu
def test_pinning_on_an_accelerator():
    assert "CUDA pinned" in finding("pinning").detail
    assert finding("copier").detail.startswith("kernel: ")


def test_the_copier_in_use_is_named(monkeypatch):
    def copier(setting):
        found = finding("copier", copier=setting)
        return found.level, found.detail.partition(":")[0]

    monkeypatch.setattr(diagnosis, "_has_gpu", lambda: False)
    assert [copier("auto"), copier("kernel")] == [("ok", "torch"), ("problem", "copier")]
    interpret(monkeypatch)
    assert [copier("auto"), copier("kernel")] == [("ok", "torch"), ("ok", "kernel")]
    monkeypatch.setitem(sys.modules, "triton", None)
    found = diagnosis._copier("auto", "cuda:0")
    assert (found.level, "Triton cannot be imported" in found.detail) == ("warning", True)


@pytest.mark.parametrize(("kind", "level"), [("ext4", "ok"), ("tmpfs", "warning"), ("nfs4", "problem")])
def test_the_kind_of_file_system(monkeypatch, tmp_path, disk, kind, level):
    (tmp_path / "mounts").write_text(f"a / {kind} rw\n")
    monkeypatch.setattr("kvkeep.host.filesystems._MOUNTS", tmp_path / "mounts")
    found = finding("disk", disk=disk)
    assert (found.level, kind in found.detail) == (level, True)


def test_a_file_in_place_of_the_folder():
    assert finding("disk", disk=__file__).level == "problem"


def test_records_that_others_can_reach(store, disk, monkeypatch):
    monkeypatch.setattr("kvkeep.operations.diagnosis.filesystem", lambda _: "ext4")
    (disk / "kvkeep-records").chmod(0o755)
    assert os.system(finding("disk", disk=disk).fix.removeprefix("Run: ")) == 0
    assert finding("disk", disk=disk).level == "ok"


def test_a_cap_that_the_disk_cannot_hold(store, disk):
    assert finding("disk space", disk=disk).level == "ok"
    smaller = finding("disk space", disk=disk, disk_size="100PiB").fix.split()[3]
    assert finding("disk space", disk=disk, disk_size=smaller).level == "ok"


def test_refused_direct_io(disk, monkeypatch):
    def refuse(fd, *arguments, write=os.pwritev):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no direct I/O")
        return write(fd, *arguments)

    monkeypatch.setattr(os, "pwritev", refuse)
    assert finding("direct I/O", disk=disk).level == "warning"


@pytest.mark.parametrize(
    ("package", "version", "name", "level", "words"),
    [
        ("torch", "2.9.1+cpu", "transformers", "warning", "needs 2.11 or later"),
        ("torch", "2.100.0", "transformers", "ok", "torch 2.100.0"),
        ("torch", None, "transformers", "ok", 'pip install ".[transformers]"'),
        ("vllm", "0.33.1", "vllm", "ok", "0.33.1"),
        ("vllm", "0.36.0+cpu", "vllm", "ok", "0.36.0"),
        ("vllm", "0.330.0", "vllm", "problem", "No module named 'vllm'"),
    ],
)
def test_versions(monkeypatch, package, version, name, level, words):
    installed = diagnosis._installed
    monkeypatch.setattr(diagnosis, "_installed", lambda asked: version if asked == package else installed(asked))
    found = finding(name)
    assert (found.level, words in found.detail) == (level, True)


@pytest.mark.slow
def test_the_pool(kvkeep):
    with Valkey(requirepass="SECRET", maxmemory_policy="noeviction") as server:
        url = server.url.replace("//", "//:SECRET@")
        code, out, _ = kvkeep("doctor", "--pool", url)
        assert (code, "answers" in out, "Fix: Set maxmemory-policy allkeys-lru." in out) == (0, True, True)
        assert "SECRET" not in out
        assert "refuses these settings" in finding("pool", pool=server.url).detail
        server.kill()
        assert "Start the server" in finding("pool", pool=url).fix
