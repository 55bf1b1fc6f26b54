"""The torch path with many batches in flight: on CPU tensors behind late streams, and on an accelerator."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvkeep.core.placement import Placement
from kvkeep.devices import accelerator, cuda
from kvkeep.devices.accelerator import IndexCopier
from kvkeep.devices.banks import stack
from kvkeep.devices.base import Move
from kvkeep.host.memory import HostMemory, Pinning
from tests.support.kernel import pin_without_cuda

SEGMENTS, CHUNKS, SLOTS = 6, 24, 4


class Rig:
    """The chunks lie side by side in host memory, which is pinned where that can be, and two of them are a batch."""

    def __init__(self, device, fragment):
        self.page_bytes = SEGMENTS * fragment
        self.pool = torch.randint(0, 256, (SEGMENTS, CHUNKS * SLOTS, fragment), dtype=torch.uint8).to(device)
        self.written = self.pool.cpu().numpy().copy()
        self.copier = IndexCopier(stack(list(self.pool)), self.page_bytes)
        self.memory = HostMemory(self.pool.numel(), Pinning())
        pinner = cuda.CudaPinner(self.pool.device) if self.pool.is_cuda else None
        self.chunks = self.memory.view(0, self.pool.numel(), pinner).reshape(CHUNKS, -1)
        self.memory.settle()
        self.numbers = np.random.default_rng(0).permutation(CHUNKS * SLOTS).reshape(CHUNKS, SLOTS)
        self.moves = [
            Move(chunk, Placement(0, range(SLOTS), tuple(pages.tolist())))
            for chunk, pages in zip(self.chunks, self.numbers, strict=True)
        ]

    def chunks_are_right(self):
        return np.array_equal(self.chunks, self.written[:, self.numbers].swapaxes(0, 1).reshape(CHUNKS, -1))

    def wipe_pool(self):
        assert not self.pool.zero_().any()  # Reading it waits for the device, as a fence would.

    def pool_is_right(self):
        return np.array_equal(self.pool.cpu(), self.written)


@pytest.fixture(params=["cpu", pytest.param("accelerator", marks=pytest.mark.gpu)])
def rig(request, monkeypatch):
    rig = Rig("cpu", 64) if request.param == "cpu" else Rig(torch.accelerator.current_accelerator(), 160 << 10)
    monkeypatch.setattr(accelerator, "STAGING_BYTES", 2 * SLOTS * rig.page_bytes)
    yield rig
    rig.memory.close()


@pytest.mark.parametrize("threads", [1, 4])
def test_batches_in_flight_keep_their_own_bytes(rig, threads):
    shares = [rig.moves[at::threads] for at in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(rig.copier.to_host, shares))
        assert rig.chunks_are_right()
        rig.wipe_pool()
        list(pool.map(rig.copier.to_device, shares))
    assert rig.pool_is_right()


def test_both_directions_run_at_once(rig):
    early, late = rig.moves[: CHUNKS // 2], rig.moves[CHUNKS // 2 :]
    rig.copier.to_host(early)
    rig.pool[:, rig.numbers[: CHUNKS // 2].ravel().tolist()] = 0
    assert not rig.pool_is_right()
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(rig.copier.to_device, early)
        rig.copier.to_host(late)
        loading.result()
    assert rig.chunks_are_right()
    assert rig.pool_is_right()


def test_a_chunk_that_is_larger_than_staging_goes_alone(rig, monkeypatch):
    monkeypatch.setattr(accelerator, "STAGING_BYTES", 8)
    rig.copier.to_host(rig.moves)
    assert rig.chunks_are_right()


def test_a_first_call_in_inference_mode_does_not_spoil_the_staging(rig):
    with torch.inference_mode():
        rig.copier.to_host(rig.moves[:1])
    rig.copier.to_host(rig.moves)
    assert rig.chunks_are_right()


def test_deterministic_mode_loads_with_no_indexed_write(rig, monkeypatch):
    rig.copier.to_host(rig.moves)
    rig.wipe_pool()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        patch.setattr(torch.Tensor, "__setitem__", None)
        rig.copier.to_device(rig.moves)
    assert rig.pool_is_right()


def test_twin_with_one_staging_for_both_lanes_chunks_are_mixed_up(monkeypatch):
    rig, shared = Rig("cpu", 64), torch.empty(1 << 16, dtype=torch.uint8)
    monkeypatch.setattr(accelerator, "STAGING_BYTES", 8)
    monkeypatch.setattr(accelerator.Lanes, "_run_step", lambda _, step, batch, *__: step(batch, shared))
    rig.copier.to_host(rig.moves)
    assert not rig.chunks_are_right()


def test_adjacent_chunks_share_a_dma_up_to_the_edge_of_a_registration(monkeypatch):
    rig, sizes = Rig("cpu", 64), []
    size = rig.chunks[0].size

    def dma_slices(address, length):
        parts = list(cuda.dma_slices(address, length))
        sizes.extend(part.stop - part.start for part in parts)
        return parts

    monkeypatch.setattr(accelerator, "dma_slices", dma_slices)
    pin_without_cuda(monkeypatch)
    for start, length in ((0, 20 * size + 8), (20 * size + 8, 4 * size - 8)):
        cuda.CudaPinner(None).pin(rig.chunks.ctypes.data + start, length)
    rig.copier.to_host([*rig.moves[3:], *rig.moves[:3]])
    assert sizes == [17 * size + 8, 4 * size - 8, 3 * size]
    assert rig.chunks_are_right()


@pytest.mark.gpu
def test_a_copy_neither_waits_for_the_models_stream_nor_changes_it():
    rig = Rig(torch.accelerator.current_accelerator(), 4096)
    rig.copier.to_host(rig.moves)  # The first launch of a kernel may wait for the whole device.
    rig.chunks[:] = 0
    work, ours = torch.ones(8192, 8192, device=rig.pool.device), torch.accelerator.current_stream()
    for _ in range(100):
        work = work @ work
    rig.copier.to_host(rig.moves)
    assert not ours.query()
    assert torch.accelerator.current_stream() == ours
    assert rig.chunks_are_right()
    rig.memory.close()
