import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest

from kvkeep.bench import disk, hop, suite
from kvkeep.bench.geometries import GEOMETRIES
from kvkeep.devices.cpu import CpuCopier
from kvkeep.tiers.disk import tier
from tests.support.kernel import CPU, interpret
from tests.support.servers import Valkey, free_port

IN_RAM = ["device_to_ram", "ram_to_device", "both_ways"]
HOPS = [*IN_RAM, "disk_write", "disk_read", "disk_to_device"]


@pytest.fixture
def folder(tmp_path):
    """In place of the one that holds a model."""
    return tmp_path


@pytest.fixture
def bench(kvkeep, monkeypatch):
    monkeypatch.setattr(hop, "_MOST_ROUNDS", 2)
    return lambda *arguments: kvkeep("bench", "--size", "9MiB", "--device", "cpu", *arguments)


def test_the_geometries_are_those_of_their_models():
    token_bytes = {name: layout.groups[0].page_bytes // 16 for name, layout in GEOMETRIES.items()}
    assert token_bytes == {"smollm2-135m": 46_080, "llama-3.1-8b": 131_072, "4k-fragments": 40_960}
    assert set(GEOMETRIES["4k-fragments"].groups[0].segments) == {4096}


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_json_has_every_hop_beside_its_limit_and_nothing_is_left(bench, folder, monkeypatch, geometry):
    monkeypatch.setenv("KVKEEP_TRACE", str(folder / "trace"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    status, out, err = bench("--json", "--geometry", geometry)
    results, separate = json.loads(out)["results"], json.loads(out)["separate_results"]
    assert (status, [result["name"] for result in results]) == (0, HOPS)
    assert (json.loads(out)["copier"], [result["name"] for result in separate]) == ("torch", IN_RAM)
    for result in results + separate:
        assert result["share"] == result["gb_s"] / result["limit_gb_s"] > 0
    assert geometry in err
    assert os.listdir(folder) == []


def test_several_drives_are_measured_together(bench, folder):
    drives = [argument for name in "ab" for argument in ("--disk", str(folder / name))]
    results = json.loads(bench("--json", *drives)[1])["results"]
    assert [result["name"] for result in results] == HOPS
    assert sum("on each of 2 drives" in result["limit"] for result in results) == 2
    assert os.listdir(folder) == []


def test_the_table_shows_a_miss_as_plainly_as_a_win(bench, monkeypatch):
    hops = [hop.Hop("fast", [8, 9, 7], [10, 10, 10], "a copy", 0.8), hop.Hop("slow", [1], [4], "a file", 0.8)]
    monkeypatch.setattr(suite, "measure", lambda *_, **__: hops)
    assert [" ".join(line.split()) for line in bench()[1].splitlines()[1:-1]] == [
        "fast 8.00 7.00-9.00 10.00 80% 80% met a copy",
        "slow 1.00 1.00-1.00 4.00 25% 80% missed a file",
    ]


def test_without_a_disk_only_ram_is_measured(bench):
    _, *rows, copier = bench("--disk", "off")[1].splitlines()
    assert [row.split()[0] for row in rows] == [*IN_RAM, *(f"{name}_separate" for name in IN_RAM)]
    assert copier.startswith("Copier: torch")


@pytest.mark.parametrize(("separate", "allocations"), [(False, 1), (True, 64)])
def test_the_layouts_are_one_allocation_and_one_for_each_segment(separate, allocations):
    work = suite.Workload(GEOMETRIES["llama-3.1-8b"], 1, CPU, "auto", separate=separate)
    assert len({segment.untyped_storage().data_ptr() for segment in work._segments}) == allocations


@pytest.mark.slow
def test_the_kernel_is_measured_and_named_when_it_is_asked_for(bench, monkeypatch):
    work = interpret(monkeypatch)
    monkeypatch.setattr(hop, "_MOST_ROUNDS", 1)
    out = bench("--json", "--disk", "off", "--copier", "kernel", "--geometry", "4k-fragments", "--size", "1MiB")[1]
    assert (json.loads(out)["copier"], work["to_device"]) == ("kernel", 2 * 3)


@pytest.mark.slow
def test_a_pool_is_measured_only_when_the_flag_names_it_and_is_left_as_it_was(bench, monkeypatch):
    with Valkey() as server:
        server.ask("SET", "theirs", "1")
        monkeypatch.setenv("KVKEEP_POOL", server.url)
        for flags, hops in ([], []), (["--pool", server.url], ["pool_write", "pool_read"]):
            results = json.loads(bench("--json", "--disk", "off", *flags)[1])["results"]
            assert [result["name"] for result in results] == IN_RAM + hops
            assert server.ask("KEYS", "*") == [b"theirs"]


def test_a_pool_that_is_down_is_named_at_the_start(bench):
    status, out, err = bench("--pool", f"valkey://:secret@127.0.0.1:{free_port()}")
    assert (status, out) == (2, "")
    assert "cannot measure the pool at valkey://" in err
    assert "secret" not in err


def test_being_terminated_leaves_nothing(bench, folder, monkeypatch):
    monkeypatch.setattr(hop.ThreadSweep, "next_round", lambda _: signal.raise_signal(signal.SIGTERM))
    assert bench()[0] != 0
    assert os.listdir(folder) == []


def test_a_slow_disk_gets_less_data(folder, monkeypatch):
    monkeypatch.setattr(disk.LargeFiles, "write", lambda *_: 0.1)
    assert disk.affordable_size([folder], 1 << 30) == 50_000_000


def test_the_limit_is_that_of_the_best_thread_count():
    sweep = hop.ThreadSweep(lambda threads: 10 - abs(threads - 4), (1, 2, 4, 8, 16))
    for _ in range(4):
        sweep.next_round()
    assert sweep.beside("read", [9], "a file", 0.8) == hop.Hop("read", [9], [10] * 4, "a file, 4 threads", 0.8)


def test_bytes_that_did_not_arrive_are_an_error_and_not_a_figure(bench, monkeypatch):
    to_device = CpuCopier.to_device
    monkeypatch.setattr(CpuCopier, "to_device", lambda self, moves: to_device(self, moves[1:]))
    status, out, err = bench()
    assert (status, out) == (2, "")
    assert "differ from those that were saved" in err


def test_a_failing_disk_is_an_error_and_leaves_nothing(bench, folder, monkeypatch):
    monkeypatch.setattr(tier, "write_all", lambda *_: os.write(-1, b""))
    status, out, err = bench("--json")
    assert (status, out, os.listdir(folder)) == (2, "", [])
    assert "a save did not keep all its pages (io_error)" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--geometry", "gpt"], "not one of smollm2-135m, llama-3.1-8b, 4k-fragments"),
        (["--size", "lots"], "--size: 'lots' is not a size"),
        (["--size", "0"], "less than one page of 2 MiB"),
        (["--size", "1PiB"], "there is memory for passes of at most"),
        (["--device", "abacus"], "no usable device 'abacus'"),
        (["--copier", "kernel"], "copier: the kernel cannot run on cpu"),
        (["--chunk-tokens", "17"], "not a multiple of the page"),
        (["--disk", __file__], "Not a directory"),
    ],
)
def test_a_mistake_is_named(bench, arguments, cause):
    status, out, err = bench(*arguments)
    assert (status, out) == (2, "")
    assert cause in err.splitlines()[-1]


def test_a_disk_with_no_room_is_refused_at_the_start(bench, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    monkeypatch.setattr(suite, "Workload", lambda *_, **__: pytest.fail("it has begun"))
    assert "has 1 MiB free" in bench()[2]


@pytest.mark.slow
@pytest.mark.gpu
def test_an_accelerator_is_measured_beside_a_pinned_copy(kvkeep):
    status, out, _ = kvkeep("bench", "--size", "256MiB", "--json")
    assert (status, json.loads(out)["copier"]) == (0, "kernel")
    assert [(result["limit"], result["target"]) for result in json.loads(out)["results"][:3]] == [
        ("one flat pinned copy", 0.9),
        ("one flat pinned copy", 0.9),
        ("one flat pinned copy, one way", 1.6),
    ]
