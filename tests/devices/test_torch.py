import pytest
import torch

from kvkeep import Full, Group, Keys, Layout, Lease, Span, Store, TorchDevice, UnsupportedError
from kvkeep.devices import cuda
from kvkeep.devices.banks import stack
from kvkeep.host.memory import HostMemory, Pinning
from tests.support.kernel import pin_without_cuda

MIB = 1 << 20
LAYOUT = Layout((Group(Full(), 4, (1 << 16,) * 8),))
DEVICES = ["cpu", pytest.param("accelerator", marks=pytest.mark.gpu)]


def pool(where):
    device = torch.accelerator.current_accelerator() if where == "accelerator" else where
    return torch.zeros(8, 256, 1 << 14, device=device)


def test_evenly_spaced_layers_move_as_one():
    whole = torch.zeros(6, 4, 8)
    banks = stack([*whole[:3], whole[5], torch.zeros(4, 8)])
    assert [(len(bank.data), bank.before, bank.size) for bank in banks] == [(3, 0, 96), (1, 96, 32), (1, 128, 32)]


def test_a_device_that_cannot_be_fenced_is_refused():
    with pytest.raises(UnsupportedError, match="meta has no streams and events"):
        TorchDevice(LAYOUT, {0: list(pool("meta"))})


def test_tensors_must_match_the_layout():
    with pytest.raises(ValueError, match="segments"):
        TorchDevice(LAYOUT, {0: [torch.zeros(4, 8)]})


def test_a_dma_never_crosses_the_edge_of_a_registration(monkeypatch):
    pin_without_cuda(monkeypatch)
    for start in (8 * MIB, 4 * MIB):
        cuda.CudaPinner(None).pin(start, 4 * MIB)

    def cuts(start, size):
        return [(part.start // MIB, part.stop // MIB) for part in cuda.dma_slices(start * MIB, size * MIB)]

    assert cuts(4, 4) == [(0, 4)]
    assert cuts(3, 14) == [(0, 1), (1, 5), (5, 9), (9, 11), (11, 13), (13, 14)]  # The rest may be pinned at any moment.


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("ram", ["1GiB", 0])
@pytest.mark.parametrize("copier", ["auto", "torch"])
def test_a_round_trip_waits_for_the_work_before_its_fences(where, ram, copier, disk):
    def keep_busy():
        work = torch.ones(4096, 4096, device=pages.device)
        for _ in range(0 if where == "cpu" else 50):
            work = work @ work

    with torch.inference_mode(), Store(ram=ram, disk=disk, copier=copier) as store:
        pages = pool(where)
        device, keys = TorchDevice(LAYOUT, {0: list(pages)}), Keys(LAYOUT, "model", range(401))
        written = torch.rand_like(pages[:, :100])
        keep_busy()
        pages[:, :100] = written
        store.save(keys, [Span(0, 0, range(100))], fence=device.fence(), lease=Lease())
        assert store.flush()
        assert store.lookup(keys) == 400
        targets = list(range(255, 155, -1))
        keep_busy()
        pages.zero_()
        load = store.load(keys, [Span(0, 0, targets)], fence=device.fence(), lease=Lease())
        assert store.wait(load)
        assert load.complete
        assert torch.equal(pages[:, targets], written)


@pytest.mark.gpu
def test_host_memory_is_really_pinned_and_a_refusal_leaves_the_gpu_usable():
    pinner = TorchDevice(LAYOUT, {0: list(pool("accelerator"))}).pinner
    if pinner is None:
        pytest.skip("only CUDA memory is pinned")
    memory = HostMemory(64 << 20, Pinning())
    view = memory.view(0, 4096, pinner)
    memory.settle()
    assert torch.from_numpy(view).is_pinned()
    with pytest.raises(OSError, match="cudaHostRegister"):
        pinner.pin(view.ctypes.data, 4096)
    assert torch.ones(4, device="cuda").sum() == 4
    memory.close()
    assert not torch.from_numpy(view).is_pinned()
