"""The copy kernel's bytes and its batches: in Triton's interpreter, and on a GPU."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

from kvkeep import Full, Group, Keys, Layout, Lease, Span, Store, TorchDevice
from kvkeep.core.placement import cells, place
from kvkeep.devices import copiers, cuda
from kvkeep.devices.banks import segment_bytes
from kvkeep.devices.base import Move
from kvkeep.devices.kernel import copier, lanes, tables
from kvkeep.devices.simulated import SimulatedStream, Timeline
from kvkeep.host.memory import HostMemory, Pinning, allocate
from tests.support.kernel import CPU, MODES, force_mode, interpret, pin_without_cuda

GUARD, MIB = 64, 1 << 20


class Rig:
    def __init__(self, monkeypatch, where, mode):
        self.mode, self.where = mode, CPU if where == "cpu" else torch.device("cuda", 0)
        self.work = interpret(monkeypatch, mode) if where == "cpu" else force_mode(monkeypatch, self.where, mode)
        self.channels = copiers._kernels[self.where]
        self.memories = []

    def host(self, size):
        """Random bytes, pinned where that can be."""
        self.memories.append(memory := HostMemory(size, Pinning()))
        view = memory.view(0, size, copiers.pinner_for(self.where))
        memory.settle()
        view[:] = np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)
        return view

    def device(self, tensors, copier="kernel"):
        device = TorchDevice(layout_of(tensors), {0: tensors}, copier=copier)
        assert device.fence().wait(60)
        return device


def layout_of(tensors):
    return Layout((Group(Full(), 16, [segment_bytes(tensor) for tensor in tensors]),))


@pytest.fixture(
    params=[*product(["cpu"], MODES), *(pytest.param(("gpu", m), marks=pytest.mark.gpu) for m in MODES)], ids="-".join
)
def rig(request, monkeypatch):
    rig = Rig(monkeypatch, *request.param)
    yield rig
    for memory in rig.memories:
        memory.close()


def random_segments(rng, pages, unit):
    """Some blocks of random bytes, and a function that views segments in copies of them. All else in them is guard."""
    blocks, views = [], []
    for _ in range(rng.integers(1, 4)):
        shape = [rng.integers(1, 4), pages, *rng.integers(1, 4, rng.integers(0, 3)), unit * rng.integers(1, 40)]
        strides, extent = [0] * (len(shape) - 1) + [1], shape[-1]
        for dimension in rng.permutation(len(shape) - 1):
            strides[dimension] = extent + unit * rng.choice([0, 0, 1, 5])
            extent = strides[dimension] * shape[dimension]
        blocks.append(rng.integers(0, 256, extent + 2 * GUARD, np.uint8))
        views.append((shape, strides, GUARD))
    return blocks, lambda copies: [
        s for block, view in zip(copies, views, strict=True) for s in block.as_strided(*view)
    ]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_random_layouts_move_as_on_the_torch_path_and_nothing_else_changes(rig, seed, monkeypatch):
    rng, pages, unit = np.random.default_rng(seed), 14, [16, 16, 2, 1][seed % 4]
    blocks, view = random_segments(rng, pages, unit)
    ours, theirs = [torch.tensor(block, device=rig.where) for block in blocks], [torch.tensor(b) for b in blocks]
    devices = rig.device(view(ours)), rig.device(view(theirs), "torch")
    group = devices[0].layout.groups[0]
    if seed % 3 == 0:
        for channel in rig.channels:  # Batches then end in the middle of chunks, segments and pages.
            monkeypatch.setattr(channel, "staging_bytes", 16 * (group.page_bytes // 20 + 1))
    runs = cells(range(7), rng.integers(1, 6))
    starts = np.cumsum([GUARD, *(len(run) * group.page_bytes + GUARD * rng.integers(2) for run in runs)])
    hosts = [host := rig.host(int(starts[-1]) + GUARD), host.copy()]

    def both(method, *arguments):
        span = Span(0, first := rng.integers(3), rng.permutation(pages)[: rng.integers(1, 8 - first)])
        for device, host in zip(devices, hosts, strict=True):
            chunks = [host[start:][: len(run) * group.page_bytes] for start, run in zip(starts, runs, strict=False)]
            getattr(device, method)(
                [Move(c, place(run, span)) for c, run in zip(chunks, runs, strict=True)], *arguments
            )
        assert np.array_equal(*hosts)
        assert all(torch.equal(block.cpu(), expected) for block, expected in zip(ours, theirs, strict=True))

    both("to_host")
    both("to_device")
    both(
        "to_segments", [range(first := rng.integers(len(group.segments)), rng.integers(first, len(group.segments)) + 1)]
    )
    assert rig.work[rig.mode if unit == 16 else "staged"] >= 1
    assert rig.mode == "direct" or not rig.work["direct"]


def test_pages_beyond_4_gib(rig):
    size, last = 1 << 12, (5 << 30) >> 12
    if rig.where == CPU:
        pool = torch.from_numpy(allocate((last + 1) * size)).view(-1, size)
    else:
        pool = torch.zeros(last + 1, size, dtype=torch.uint8, device=rig.where)
    device, chunk, wrapped = rig.device([pool]), rig.host(2 * size), last - ((4 << 30) >> 12)
    pages, expected = [last, (2 << 30) >> 12], chunk.copy()
    device.to_device(moves := [Move(chunk, place(range(2), Span(0, 0, pages)))])
    assert np.array_equal(pool[pages].cpu().ravel(), expected)
    assert not pool[wrapped].any()
    chunk[:] = 0
    device.to_host(moves)
    assert np.array_equal(chunk, expected)


def test_tables_that_overflow_take_more_launches(rig, monkeypatch):
    monkeypatch.setattr(tables, "_MOST_ROWS", 4)
    monkeypatch.setattr(copier, "ROOM_FOR_PIECES", 20)
    pool = torch.zeros(6, 8, 32, dtype=torch.uint8, device=rig.where)
    chunks, span = rig.host(pool.numel()).reshape(4, -1), Span(0, 0, range(8))
    rig.device(list(pool)).to_device([Move(c, place(r, span)) for c, r in zip(chunks, cells(span.run, 2), strict=True)])
    assert np.array_equal(pool.cpu().view(6, 4, -1).transpose(0, 1).reshape(4, -1), chunks)
    assert rig.work[rig.mode] == 2 * 2


@pytest.mark.parametrize("page", [-1, 8])
def test_a_page_that_does_not_exist_is_refused_before_any_launch(rig, page):
    device = rig.device([torch.zeros(8, 16, dtype=torch.uint8, device=rig.where)])
    with pytest.raises(IndexError, match="there are 8 pages"):
        device.to_device([Move(rig.host(16), place(range(1), Span(0, 0, [page])))])
    assert not rig.work


def test_memory_that_is_not_wholly_pinned_is_staged(rig):
    """The second chunk lies across two registrations, the third half in one, and the fourth in none."""
    memory, size, pinner = allocate(6 * MIB), 8192, copiers.pinner_for(rig.where)
    chunks = [memory[start : start + size] for start in (0, 2 * MIB - 4096, 4 * MIB - 4096, 5 * MIB)]
    pool = torch.randint(1, 256, (4, size), dtype=torch.uint8, device=rig.where)
    with contextlib.ExitStack() as stack:
        for address in (memory.ctypes.data, memory.ctypes.data + 2 * MIB) if pinner else ():
            pinner.pin(address, 2 * MIB)
            stack.callback(pinner.unpin, address, 2 * MIB)
        device = rig.device([pool])
        moves = [Move(chunk, place(range(at, at + 1), Span(0, 0, range(4)))) for at, chunk in enumerate(chunks)]
        for move, mode in zip(moves, [rig.mode, rig.mode, "staged", "staged"], strict=True):
            rig.work.clear()
            device.to_host([move])
            assert (rig.work[mode], rig.work["to_host"]) == (1, 1)
    assert np.array_equal(chunks, pool.cpu())
    rig.work.clear()
    device.to_host(moves)
    assert not rig.work["direct"]


def test_direct_mode_uses_the_address_that_cuda_gives(monkeypatch):
    work = interpret(monkeypatch, "direct")
    host, seen_by_the_gpu = allocate(4096), allocate(4096)
    pin_without_cuda(monkeypatch, lambda address: seen_by_the_gpu.ctypes.data)
    cuda.CudaPinner(CPU).pin(host.ctypes.data, 4096)
    pool = torch.full((1, 64), 7, dtype=torch.uint8)
    TorchDevice(layout_of([pool]), {0: [pool]}, copier="kernel").to_host(
        [Move(host[128:192], place(range(1), Span(0, 0, [0])))]
    )
    assert (work["direct"], host.any(), np.flatnonzero(seen_by_the_gpu).tolist()) == (1, False, list(range(128, 192)))
    assert cuda.mapped_slices(host.ctypes.data, 64, torch.device("cuda", 1)) is None


def test_threads_and_directions_keep_their_own_bytes(rig, monkeypatch):
    size, count = (256, 16) if rig.where == CPU else (MIB, 128)
    for channel in rig.channels:
        monkeypatch.setattr(channel, "staging_bytes", 4 * size)
    pool = torch.randint(0, 256, (2, 2 * count, size), dtype=torch.uint8, device=rig.where)
    device, chunks = rig.device(list(pool)), rig.host(pool.numel()).reshape(2 * count, -1)
    expected = np.concatenate([pool[:, :count].transpose(0, 1).reshape(count, -1).cpu(), chunks[count:]])
    moves = [Move(chunk, place(range(at, at + 1), Span(0, at, [at]))) for at, chunk in enumerate(chunks)]
    with ThreadPoolExecutor(8) as threads:
        saves = [threads.submit(device.to_host, moves[at:count:4]) for at in range(4)]
        for future in saves + [threads.submit(device.to_device, moves[count + at :: 4]) for at in range(4)]:
            future.result()
    assert np.array_equal(chunks, expected)
    assert np.array_equal(pool.transpose(0, 1).reshape(2 * count, -1).cpu(), expected)


@pytest.fixture
def late(monkeypatch):
    """A staged copy of eight batches, on lanes that run late and in a random order."""
    interpret(monkeypatch)
    timeline, streams, channel = Timeline(), {}, copiers._kernels[CPU].to_host

    def stream(lane):
        return streams.setdefault(lane, SimulatedStream(timeline))

    class Mark:
        def __init__(self, lane):
            self.synchronize = partial(stream(lane).block_until, stream(lane).mark())

    for name in ("dma", "_run"):
        original = getattr(lanes.InterpretedLane, name)
        monkeypatch.setattr(lanes.InterpretedLane, name, lambda *a, f=original: stream(a[0]).issue(partial(f, *a)))
    monkeypatch.setattr(lanes.InterpretedLane, "mark", lambda lane: Mark(lane))
    monkeypatch.setattr(channel, "staging_bytes", 64)
    pool, chunks = torch.randint(1, 256, (8, 64), dtype=torch.uint8), np.zeros((8, 64), np.uint8)
    device = TorchDevice(layout_of([pool]), {0: [pool]}, copier="kernel")

    def save(pages):
        device.to_host([Move(chunk, place(range(at, at + 1), Span(0, 0, pages))) for at, chunk in enumerate(chunks)])

    return save, lambda: (chunks == pool.numpy()).all(axis=1).tolist()


def test_every_batch_has_arrived_when_a_call_returns_or_raises(late):
    save, arrived = late
    with pytest.raises(IndexError):
        save([0, 1, 2, 3, 4, 99, 6, 7])
    assert arrived() == [True] * 5 + [False] * 3
    save(range(8))
    assert all(arrived())


def test_twin_without_the_final_wait_batches_are_still_in_flight(late, monkeypatch):
    save, arrived = late
    monkeypatch.setattr(lanes.InterpretedLane, "mark", lambda _: None)
    save(range(8))
    assert not all(arrived())


@pytest.mark.slow
def test_launches_and_dmas_of_a_long_hit_do_not_grow_with_the_layers(rig):
    """32,000 tokens, with the same bytes in each case, and an allocation for each segment."""
    counts, page_bytes = [], 1024 if rig.where == CPU else 256 << 10
    for segments in (2, 16, 64):
        tensors = [
            torch.randint(0, 256, (4000, page_bytes // segments), dtype=torch.uint8, device=rig.where)
            for _ in range(segments)
        ]
        device, keys = rig.device(tensors), Keys(layout_of(tensors), "model", range(32_001))
        with Store(ram="1GiB", disk="off", timeout=60) as store:
            store.save(keys, [Span(0, 0, range(2000))], fence=device.using("torch").fence(), lease=Lease())
            assert store.flush()
            store.wait_for_pinning()
            rig.work.clear()
            load = store.load(keys, [Span(0, 0, range(2000, 4000))], fence=device.fence(), lease=Lease())
            assert (store.wait(load), load.complete) == (True, True)
        assert all(torch.equal(tensor[:2000], tensor[2000:]) for tensor in tensors)
        counts.append((rig.work["to_device"], rig.work["dmas"]))
    assert counts[0] == counts[1] == counts[2]
    if rig.where == CPU:
        assert counts[0] == (1, int(rig.mode == "staged"))


@pytest.mark.parametrize("chip", [80, 90, 100, "gfx942"])
def test_it_compiles_for_each_chip_and_aligned_layouts_get_16_byte_accesses(chip):
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("hip", chip, 64) if chip == "gfx942" else GPUTarget("cuda", chip, 32)
    narrow, wide = (lanes.compile_kernel(word, target) for word in (1, 16))
    if chip == "gfx942":
        code, pattern, widest = wide.asm["amdgcn"], r"(?:global|flat|buffer)_{}_(\w+)", {"dwordx4"}
        stores, loads = (re.findall(pattern.format(kind), code) for kind in ("store", "load"))
    else:
        code, pattern, widest = wide.asm["ptx"], r"\b{}\.global\.(\S+)", {"v2.b64", "v4.b32"}
        stores, loads = (re.findall(pattern.format(kind), code) for kind in ("st", "ld"))
    assert stores
    assert set(stores) <= widest
    assert sum(load in widest for load in loads) >= len(stores)
    assert (wide.metadata.shared, narrow.metadata.shared) == (0, 0)  # So that it fits beside the model's kernels.


@pytest.mark.parametrize(("view", "word"), [(np.s_[:, :32], 16), (np.s_[:, 8:40], 1), (np.s_[:, :24], 1)])
def test_only_aligned_layouts_take_the_wide_kernel(view, word):
    from kvkeep.devices.banks import stack

    assert tables.Rows(stack([torch.zeros(4, 64, dtype=torch.uint8)[view]])).word == word
