"""The `copier` setting, and how the kernel starts or gives way."""

import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from kvkeep import Full, Group, Keys, Layout, Lease, PagedCache, SettingsError, Span, Store, TorchDevice
from kvkeep.devices import copiers, cuda
from kvkeep.devices.kernel import lanes, startup
from kvkeep.host.memory import HostMemory, Pinning
from tests.support.faults import records
from tests.support.kernel import CPU, MODES, count_work, force_mode, interpret, pin_without_cuda

LAYOUT = Layout((Group(Full(), 16, (256, 256, 48)),))
GPU = torch.device("cuda", 0)


def pages(where="cpu"):
    generator = torch.Generator().manual_seed(0)
    sizes = LAYOUT.groups[0].segments
    return [torch.randint(0, 256, (16, size), dtype=torch.uint8, generator=generator).to(where) for size in sizes]


def round_trip(store, device, tensors, name="model"):
    keys = Keys(LAYOUT, name, range(6 * 16 + 1))
    store.save(keys, [Span(0, 0, [5, 3, 1, 0, 2, 4])], fence=device.fence(), lease=Lease())
    assert store.flush()
    load = store.load(keys, [Span(0, 0, range(8, 14))], fence=device.fence(), lease=Lease())
    assert (store.wait(load), load.complete) == (True, True)
    return lambda: all(torch.equal(tensor[8:14], tensor[[5, 3, 1, 0, 2, 4]]) for tensor in tensors)


@pytest.mark.parametrize(
    ("on_store", "on_device", "variable", "uses_kernel"),
    [
        (None, None, None, False),
        ("kernel", None, None, True),
        (None, " Kernel", None, True),
        (None, None, "kernel", True),
        ("torch", "kernel", "kernel", False),
    ],
)
def test_the_stores_setting_beats_the_devices(monkeypatch, on_store, on_device, variable, uses_kernel):
    work = interpret(monkeypatch)
    monkeypatch.setenv("KVKEEP_COPIER", variable or "")
    device = TorchDevice(LAYOUT, {0: (tensors := pages())}, copier=on_device)
    with Store(ram="1MiB", disk="off", copier=on_store) as store:
        assert round_trip(store, device, tensors)()
    assert (work["to_host"], work["to_device"]) == (uses_kernel, uses_kernel)


def test_records_are_the_same_on_every_path(monkeypatch, tmp_path):
    monkeypatch.setattr("kvkeep.store.transfer.save.time", SimpleNamespace(time=lambda: 1e9, monotonic=time.monotonic))
    folders = []
    for copier, mode in [("torch", "staged"), *(("kernel", mode) for mode in MODES)]:
        interpret(monkeypatch, mode)
        with Store(ram=0, disk=(folder := tmp_path / copier / mode), chunk_tokens=64, copier=copier) as store:
            assert round_trip(store, TorchDevice(LAYOUT, {0: (tensors := pages())}), tensors)()
        folders.append({path.name: path.read_bytes() for path in records(folder)})
    assert len(folders[0]) == 2
    assert folders[0] == folders[1] == folders[2]


@pytest.mark.parametrize(
    "start",
    [
        lambda: Store(disk="off", copier="kernel"),
        lambda: TorchDevice(LAYOUT, {0: pages()}, copier="kernel"),
        lambda: PagedCache(LAYOUT, "model", device_size="1MiB", disk="off", copier="kernel"),
    ],
)
@pytest.mark.parametrize("cause", ["TRITON_INTERPRET=1", "Triton cannot be imported"])
def test_kernel_fails_at_the_start_where_it_cannot_run(monkeypatch, start, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if cause != "TRITON_INTERPRET=1":
        monkeypatch.setitem(sys.modules, "triton", None)
    threads = set(threading.enumerate())
    with pytest.raises(SettingsError, match=f"^copier: the kernel cannot run on cpu: .*{cause}.* Example: auto$"):
        start()
    assert set(threading.enumerate()) <= threads


def test_a_mistake_in_a_devices_copier_is_named():
    with pytest.raises(SettingsError, match="copier: 'triton' is not one of auto, kernel, torch"):
        TorchDevice(LAYOUT, {0: pages()}, copier="triton")


def _no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)


def _interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def _capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


def _no_compiler(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find\nC compiler")

    monkeypatch.setattr(startup, "open_lanes", fail)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (_no_triton, "Triton cannot be imported"),
        (_interpreter, "takes only CPU tensors"),
        (_capture, "while a graph is being captured"),
        (_no_compiler, "RuntimeError: Failed to find C compiler"),
    ],
)
def test_auto_says_once_why_a_gpu_goes_without_the_kernel(monkeypatch, caplog, fault, cause):
    monkeypatch.setattr(copiers, "_kernels", {})
    monkeypatch.setattr(copiers, "_said", set())
    fault(monkeypatch)
    paths = [copiers.choose_path(GPU, setting) for setting in ("torch", "auto", "auto")]
    assert [(path.name, cause in path.detail) for path in paths] == [("torch", False), ("torch", True), ("torch", True)]
    assert [cause in record.message for record in caplog.records] == [True]
    with pytest.raises(SettingsError, match=cause):
        copiers.choose_path(GPU, "kernel")


@pytest.mark.parametrize("broken", ["to_chunks", "to_pages", "single bytes", "direct"])
def test_a_kernel_that_moves_wrong_bytes_is_never_used(monkeypatch, broken):
    def launch(lane, tables, base, to_chunks, programs, original=lanes.Lane.launch):
        cases = {
            "to_chunks": to_chunks,
            "to_pages": not to_chunks,
            "single bytes": tables.word == 1,
            "direct": not base,
        }
        original(lane, tables._replace(words=0) if cases[broken] else tables, base, to_chunks, programs)

    monkeypatch.setattr(lanes.Lane, "launch", launch)
    with pytest.raises(SettingsError, match="bytes changed on a round trip"):
        interpret(monkeypatch, "direct")


@pytest.fixture
def start_on_card(monkeypatch):
    """Starts the kernel on a card whose launches take the given seconds. Gives its modes, and whether it was timed."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    pin_without_cuda(monkeypatch)
    monkeypatch.setattr(startup, "_SEGMENTS", 1)
    monkeypatch.setattr(startup, "_SEGMENT_BYTES", 64)
    monkeypatch.setattr(startup, "_TIMED_PAGES", 4)
    work = count_work(monkeypatch)

    def start(uuid, seconds):
        card, readings = SimpleNamespace(name="card", uuid=uuid), []

        def clock():
            readings.append(work.copy())
            taken = readings[-1] - readings[-2] if len(readings) % 2 == 0 else {}
            return sum(cost for labels, cost in seconds.items() if set(labels.split()) <= set(taken))

        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(startup, "time", SimpleNamespace(perf_counter=clock))
        return [channel.mode for channel in startup.start(CPU, cuda.CudaPinner(CPU))], bool(readings)

    return start


def test_each_direction_gets_its_faster_mode_and_a_card_is_measured_once(start_on_card, tmp_path):
    mixed = {"staged": 2, "direct to_host": 3, "direct to_device": 1}
    assert start_on_card("a", mixed) == (["staged", "direct"], True)
    assert start_on_card("b", {"staged": 2, "direct": 1}) == (["direct", "direct"], True)
    assert start_on_card("a", {"staged": 1, "direct": 2}) == (["staged", "direct"], False)
    for path in (tmp_path / "cache/kvkeep-gpu").iterdir():
        path.write_bytes(b'["direct", "\xff')
    assert start_on_card("b", mixed) == (["staged", "direct"], True)
    assert not cuda._registrations


def test_a_card_is_measured_though_the_result_cannot_be_kept(start_on_card, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    for _ in range(2):
        assert start_on_card("a", {"staged": 2, "direct": 1}) == (["direct", "direct"], True)


def test_where_nothing_can_be_pinned_all_is_staged_and_nothing_is_remembered(start_on_card, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError("refused")

    monkeypatch.setattr(cuda, "_call", refuse)
    assert start_on_card("a", {"staged": 2, "direct": 1}) == (["staged", "staged"], False)
    assert not (tmp_path / "cache").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_serving_compiles_nothing_allocates_nothing_and_waits_for_no_other_stream(monkeypatch, disk, mode):
    import triton

    device, work = TorchDevice(LAYOUT, {0: (tensors := pages(GPU))}), force_mode(monkeypatch, GPU, mode)
    monkeypatch.setattr(triton, "compile", None)
    with Store(ram="64MiB", disk=disk) as store:
        round_trip(store, device, tensors, "first")
        store.wait_for_pinning()
        other = torch.cuda.Stream()
        with torch.cuda.stream(other):
            torch.cuda._sleep(4_000_000_000)
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        is_right = round_trip(store, device, tensors)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        assert not other.query()
    assert (is_right(), work[mode] >= 2) == (True, True)


@pytest.mark.gpu
def test_pinning_does_not_break_a_graph_that_is_being_captured():
    counter, graph, memory = torch.zeros(1, device=GPU), torch.cuda.CUDAGraph(), HostMemory(64 << 20, Pinning())
    with torch.cuda.graph(graph):
        counter += 1
        view = memory.view(0, 64 << 20, cuda.CudaPinner(GPU))
        memory.settle()
        counter += 1
    graph.replay()
    assert (counter.item(), torch.from_numpy(view).is_pinned()) == (2, True)
    memory.close()


@pytest.mark.gpu
def test_a_fence_ends_its_wait_at_the_deadline_or_with_the_work():
    device = TorchDevice(LAYOUT, {0: pages(GPU)})
    torch.cuda._sleep(2_000_000_000)
    fence = device.fence()
    assert [fence.wait(seconds) for seconds in (0, 0.001, 60, 0)] == [False, False, True, True]


def test_the_nearest_processors_are_those_that_the_system_names(monkeypatch, tmp_path):
    card = SimpleNamespace(pci_domain_id=0, pci_bus_id=0x9B, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(cuda, "_PCI_DEVICES", tmp_path)
    assert cuda.CudaPinner(GPU).nearest_cpus() == set()
    (tmp_path / "0000:9b:00.0").mkdir()
    (tmp_path / "0000:9b:00.0/local_cpus").write_text("00000003,0000000c\n")
    assert cuda.CudaPinner(GPU).nearest_cpus() == {2, 3, 32, 33}
