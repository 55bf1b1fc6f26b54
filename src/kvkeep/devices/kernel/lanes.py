"""Where the kernel runs: a lane is a stream with its own staging and tables, on a GPU or in Triton's interpreter."""

import ctypes
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

from kvkeep.devices import cuda
from kvkeep.devices.kernel.program import SIGNATURE, copy_pages
from kvkeep.devices.kernel.tables import CAPACITY, WIDE, Tables
from kvkeep.devices.streams import record

STAGING_BYTES = 32 << 20
"""Device memory for one staged batch."""
TILE, WARPS = 1024, 4
"""Words that a program moves at a time, and the warps that share them."""


def open_lanes(device: torch.device, count: int) -> list["Lane"]:
    """On a GPU, this compiles the kernel and allocates all the device memory that it will ever use."""
    if device.type == "cpu":
        return [InterpretedLane(device) for _ in range(count)]
    with torch.cuda.device(device):
        kernels = {word: compile_kernel(word) for word in (WIDE, 1)}
        return [GpuLane(device, kernels) for _ in range(count)]


def compile_kernel(word: int, target: object = None) -> Any:
    """The kernel for words of this size, built for the current GPU or for one of Triton's targets."""
    constants = {"WORD": word, "TILE": TILE}
    source = ASTSource(triton.JITFunction(copy_pages), SIGNATURE | dict.fromkeys(constants, "constexpr"), constants)
    # There are no floats to fuse, and Triton warns if that is left open.
    return triton.compile(source, target, {"num_warps": WARPS, "enable_fp_fusion": False})


class Lane:
    """Work runs in the order of the calls, so a batch can reuse the buffers of the one before it with no wait."""

    def __init__(self, device: torch.device) -> None:
        self._staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)
        self._tables = torch.empty(CAPACITY, dtype=torch.int64, device=device)
        self.staging, self.staging_bytes = self._staging.data_ptr(), STAGING_BYTES

    def launch(self, tables: Tables, base: int, to_chunks: bool, most_programs: int) -> None:
        """Upload the tables, and run the kernel over them. Keep them until the lane has finished."""
        address, length = tables.numbers.buffer_info()
        self.dma(self._tables.data_ptr(), address, length * tables.numbers.itemsize)
        tiles = -(-tables.words // TILE)
        programs = min(tables.rows * tables.pieces * tiles, most_programs)
        self._run(tables.word, programs, (self._tables, tables.rows, tables.pieces, tiles, base, int(to_chunks)))

    def selected(self) -> AbstractContextManager[object]:
        """Make all other calls inside this block."""
        return nullcontext()

    def dma(self, target: int, source: int, size: int) -> None:
        raise NotImplementedError

    def mark(self) -> Any:
        """An event whose `synchronize` waits for the work issued so far, or None if that has ended."""

    def _run(self, word: int, programs: int, arguments: tuple[object, ...]) -> None:
        raise NotImplementedError


class GpuLane(Lane):
    """It holds the compiled kernels, so no launch can start the compiler."""

    def __init__(self, device: torch.device, kernels: Mapping[int, Any]) -> None:
        super().__init__(device)
        self._index = device.index
        self._kernels = kernels
        # At the usual priority, each launch would queue behind all that is left of one of the model's kernels.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._handle = self._stream.cuda_stream
        self._stream.wait_stream(torch.cuda.current_stream(device))  # The buffers' last owner may still be running.

    def selected(self) -> AbstractContextManager[object]:
        return torch.accelerator.device_index(self._index)

    def dma(self, target: int, source: int, size: int) -> None:
        cuda.copy_async(target, source, size, self._handle)

    def mark(self) -> torch.Event:
        return record(self._stream)

    def _run(self, word: int, programs: int, arguments: tuple[object, ...]) -> None:
        self._kernels[word][programs, 1, 1](*arguments, word, TILE, stream=self._handle)


class InterpretedLane(Lane):
    """Runs the kernel's source on CPU tensors. It is for tests, and hundreds of times slower than a plain copy."""

    _interpreter = threading.Lock()
    """It keeps its state in globals."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._kernel = triton.jit(copy_pages)

    def dma(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def _run(self, word: int, programs: int, arguments: tuple[object, ...]) -> None:
        with self._interpreter:
            self._kernel[(programs,)](*arguments, word, TILE)
