"""Get the kernel ready on a device: compile it, check a round trip of bytes, and choose each direction's mode."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import platformdirs
import torch
from pydantic import TypeAdapter

from kvkeep.core.digests import digest
from kvkeep.core.placement import Span, cells, place
from kvkeep.devices.banks import stack
from kvkeep.devices.base import Move
from kvkeep.devices.kernel.channel import Channel, Channels, Mode
from kvkeep.devices.kernel.copier import KernelCopier
from kvkeep.devices.kernel.lanes import open_lanes
from kvkeep.host.memory import Bytes, Pinner, allocate, fault_in

log = logging.getLogger("kvkeep")

_LANES = 2
_SEGMENTS, _SEGMENT_BYTES, _CHUNK_PAGES = 64, 32 << 10, 4
_TIMED_PAGES, _ROUNDS = 64, 5
"""The modes are timed on 128 MiB of pages like Llama 3.1 8B's."""
_DIRECT_LEAD = 1.05
"""Direct mode keeps processors from the model for as long as a copy lasts, so it has to be faster by this factor."""
_METHOD = "1"
"""Raise it with any change to the kernel's speed or to the measurement, so that cards are measured again."""

_Modes = TypeAdapter(tuple[Mode, Mode])


def start(device: torch.device, pinner: Pinner | None) -> Channels:
    """Raises whatever keeps the kernel from working there."""
    lanes = open_lanes(device, 2 * _LANES)
    channels = Channels(Channel(lanes[:_LANES], to_host=True), Channel(lanes[_LANES:], to_host=False))
    for segment_bytes in (4096, 37):
        _check(channels, device, segment_bytes, allocate(1 << 20))
    modes: tuple[Mode, Mode] = "staged", "staged"
    if pinner is not None:
        with contextlib.suppress(MemoryError, torch.OutOfMemoryError):  # With no memory to measure in, all is staged.
            channels.to_host.mode = channels.to_device.mode = "direct"
            with _pinned(1 << 20, pinner) as memory:
                _check(channels, device, 4096, memory)
            modes = _modes(channels, device, pinner)
    channels.to_host.mode, channels.to_device.mode = modes
    return channels


def _check(channels: Channels, device: torch.device, segment_bytes: int, memory: Bytes) -> None:
    """Pages must arrive in their places in a chunk, and come back to other pages with nothing else changed."""
    expected = np.random.default_rng(0).integers(0, 256, (2, 6, segment_bytes), np.uint8)
    pool = torch.tensor(expected, device=device)
    copier = KernelCopier(stack(list(pool)), 2 * segment_bytes, channels)
    chunk, sources, targets = memory[: 4 * segment_bytes], [4, 1], [0, 3]
    chunk[:] = 0
    _settle(device)
    copier.to_host([Move(chunk, place(range(2), Span(0, 0, sources)))])
    copier.to_device([Move(chunk, place(range(2), Span(0, 0, targets)))])
    expected[:, targets] = expected[:, sources]
    if chunk.tobytes() != expected[:, sources].tobytes() or not np.array_equal(pool.cpu(), expected):
        raise RuntimeError(f"bytes changed on a round trip in {channels.to_host.mode} mode")


def _modes(channels: Channels, device: torch.device, pinner: Pinner) -> tuple[Mode, Mode]:
    """The faster mode of each direction. A card is measured once, and the result is kept in the user's cache folder."""
    card = torch.cuda.get_device_properties(device)
    path = platformdirs.user_cache_path("kvkeep-gpu") / f"{digest(_METHOD, card.name, str(card.uuid))[:16].hex()}.json"
    with contextlib.suppress(OSError, ValueError):
        return _Modes.validate_json(path.read_bytes())
    modes = _measure(channels, device, pinner)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_Modes.dump_json(modes))
        Path(file.name).replace(path)
    return modes


def _measure(channels: Channels, device: torch.device, pinner: Pinner) -> tuple[Mode, Mode]:
    pool = torch.empty(_SEGMENTS, _TIMED_PAGES, _SEGMENT_BYTES, dtype=torch.uint8, device=device)
    _settle(device)
    copier = KernelCopier(stack(list(pool)), _SEGMENTS * _SEGMENT_BYTES, channels)
    span = Span(0, 0, np.random.default_rng(0).permutation(_TIMED_PAGES).tolist())
    runs = cells(span.run, _CHUNK_PAGES)
    with _pinned(pool.numel(), pinner) as memory:
        moves = [Move(chunk, place(run, span)) for chunk, run in zip(np.split(memory, len(runs)), runs, strict=True)]
        return _faster(channels.to_host, copier.to_host, moves), _faster(channels.to_device, copier.to_device, moves)


def _faster(channel: Channel, copy: Callable[[Sequence[Move]], None], moves: Sequence[Move]) -> Mode:
    """By each mode's best round, since other work on the host or the card only ever adds time."""
    least = dict.fromkeys(get_args(Mode), float("inf"))
    for channel.mode in _ROUNDS * get_args(Mode):
        start = time.perf_counter()
        copy(moves)
        least[channel.mode] = min(least[channel.mode], time.perf_counter() - start)
    log.debug("Seconds for each mode of the copy kernel: %s", least)
    return "direct" if least["direct"] * _DIRECT_LEAD < least["staged"] else "staged"


@contextlib.contextmanager
def _pinned(size: int, pinner: Pinner) -> Iterator[Bytes]:
    fault_in(memory := allocate(size))
    try:
        pinner.pin(memory.ctypes.data, size)
    except OSError as error:
        raise MemoryError from error
    try:
        yield memory
    finally:
        pinner.unpin(memory.ctypes.data, size)


def _settle(device: torch.device) -> None:
    """Wait for this thread's own work on the device, as a fence would."""
    if device.type != "cpu":
        torch.cuda.current_stream(device).synchronize()
