"""What every device must do. "staged" runs the torch path's batching and indexing on CPU tensors, "kernel" runs the
copy kernel on them, and "jax-staged" runs JAX's batching on CPU devices.
"""

import numpy as np
import pytest
import torch

from kvkeep import Full, Group, JaxDevice, Layout, Span, TorchDevice
from kvkeep.core.placement import place
from kvkeep.core.stages import stage_segments
from kvkeep.devices import accelerator
from kvkeep.devices.base import Move
from kvkeep.devices.simulated import SimulatedDevice
from tests.support import jax_engine
from tests.support.kernel import interpret

PAGES = 12
ACCELERATORS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("accelerator", "accelerator-torch")]

SHAPES = {
    "separate": lambda new: [new(PAGES, 2, 4, 8) for _ in range(3)],
    "stacked": lambda new: list(new(4, PAGES, 4, 8)),
    "interleaved": lambda new: list(new(PAGES, 3, 2, 8).transpose(0, 1)),
    "head-major": lambda new: list(new(3, 2, PAGES, 4, 8).transpose(1, 2)),
    "padded": lambda new: [new(PAGES, 23)[:, 1:20]],
    "transposed": lambda new: [new(PAGES, 3, 5).transpose(1, 2)],
    "uneven": lambda new: [(whole := new(5, PAGES, 8))[3], whole[0], whole[1], whole[4], new(PAGES, 3), new(PAGES)],
}


def page_bytes(tensor):
    return tensor.cpu().contiguous().view(PAGES, -1).view(torch.uint8).numpy().copy()


def on_jax(tensors, layout, where):
    """JAX has no strides, so the arrays have the tensors' shapes and bytes only."""
    dtype = str(tensors[0].dtype).removeprefix("torch.")
    arrays = [jax_engine.array(page_bytes(tensor), tensor.shape, dtype, where) for tensor in tensors]
    kv = {0: arrays}
    device = JaxDevice(layout, kv.__getitem__, kv.__setitem__, staging="1MiB")
    return device, lambda: [jax_engine.page_bytes(array) for array in kv[0]]


@pytest.fixture(
    params=[
        "simulated",
        "cpu",
        "staged",
        "kernel",
        *ACCELERATORS,
        pytest.param("jax", marks=[pytest.mark.jax, pytest.mark.slow]),
        pytest.param("jax-staged", marks=[pytest.mark.jax, pytest.mark.slow]),
        pytest.param("jax-gpu", marks=[pytest.mark.jax, pytest.mark.gpu]),
    ]
)
def make(request, monkeypatch):
    """Gives a device with random contents, and a function that reads each segment as [page, byte]."""
    where = torch.accelerator.current_accelerator() if request.param.startswith("accelerator") else "cpu"
    monkeypatch.setattr(accelerator, "STAGING_BYTES", 2048)
    if request.param == "staged":
        monkeypatch.setattr("kvkeep.devices.copiers.CpuCopier", accelerator.IndexCopier)
    if request.param == "kernel":
        interpret(monkeypatch)
    copier = {"kernel": "kernel", "accelerator-torch": "torch"}.get(request.param)
    if request.param == "jax-staged":
        jax_engine.as_on_an_accelerator(monkeypatch)

    def build(shape, dtype):
        def new(*size):
            raw = torch.randint(0, 256, (*size, dtype.itemsize), dtype=torch.uint8)  # NaNs must survive too.
            return raw.to(where).view(dtype)[..., 0]

        tensors = SHAPES[shape](new)
        sizes = [page_bytes(tensor).shape[1] for tensor in tensors]
        layout = Layout((Group(Full(), 4, sizes),))
        if request.param.startswith("jax"):
            return on_jax(tensors, layout, jax_engine.devices("gpu" if request.param == "jax-gpu" else "cpu")[0])
        if request.param != "simulated":
            return TorchDevice(layout, {0: tensors}, copier=copier), lambda: [page_bytes(tensor) for tensor in tensors]
        device = SimulatedDevice(layout, PAGES)
        device.pages[0][:] = np.hstack([page_bytes(tensor) for tensor in tensors])
        return device, lambda: np.hsplit(device.pages[0].copy(), np.cumsum(sizes)[:-1])

    return build


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("numbers", [range(2, 10), [7, 0, 11, 3, 4, 9, 1, 5]], ids=["run", "scattered"])
@pytest.mark.slow
def test_chunks_are_layer_major_and_loads_touch_only_their_pages(make, shape, dtype, numbers):
    source, read_source = make(shape, dtype)
    runs = [range(3), range(3, 6), range(6, 8)]
    chunks = [np.zeros(len(run) * source.layout.groups[0].page_bytes, np.uint8) for run in runs]
    assert source.fence().wait(10)
    source.to_host([Move(chunk, place(run, Span(0, 0, numbers))) for chunk, run in zip(chunks, runs, strict=True)])
    for chunk, run in zip(chunks, runs, strict=True):
        pages = list(numbers[run.start : run.stop])
        assert chunk.tobytes() == b"".join(segment[pages].tobytes() for segment in read_source())

    target, read_target = make(shape, dtype)
    expected, span = read_target(), Span(0, 1, numbers[2:])  # It starts and ends inside a chunk.
    for ours, theirs in zip(expected, read_source(), strict=True):
        ours[list(span.pages)] = theirs[list(numbers[1:7])]
    assert target.fence().wait(10)
    target.to_device([Move(chunk, place(run, span)) for chunk, run in zip(chunks, runs, strict=True)])
    assert [segment.tobytes() for segment in read_target()] == [segment.tobytes() for segment in expected]


def test_filling_some_slots_leaves_the_others(make):
    device, read = make("stacked", torch.float32)
    chunk = np.full(3 * device.layout.groups[0].page_bytes, 9, np.uint8)
    assert device.fence().wait(10)
    device.to_host([Move(chunk, place(range(3), Span(0, 1, [5])))])
    slots = chunk.reshape(4, 3, -1)
    assert (slots[:, [0, 2]] == 9).all()
    assert (slots[:, 1] == np.stack(read())[:, 5]).all()


@pytest.mark.parametrize("make", ["simulated", "cpu", "staged", "kernel", *ACCELERATORS], indirect=True)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_stage_of_a_layered_load_fills_only_its_segments(make, shape):
    source, read_source = make(shape, torch.bfloat16)
    target, read_target = make(shape, torch.bfloat16)
    group, span, expected = source.layout.groups[0], Span(0, 1, [7, 0, 3]), read_target()
    moves = [Move(np.zeros(2 * group.page_bytes, np.uint8), place(run, span)) for run in (range(2), range(2, 4))]
    assert source.fence().wait(10)
    source.to_host(moves)
    for stage in range(3):
        assert target.fence().wait(10)
        target.to_segments(moves, [segments := stage_segments(group, stage, 3)])
        for segment in segments:
            expected[segment][[7, 0, 3]] = read_source()[segment][[7, 0, 3]]
        assert [segment.tobytes() for segment in read_target()] == [segment.tobytes() for segment in expected]
