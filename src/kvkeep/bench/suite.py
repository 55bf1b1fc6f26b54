"""Size the work for this machine, and measure every hop."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kvkeep.bench.disk import affordable_size, disk_hops, disk_room
from kvkeep.bench.hop import BenchError, Hop
from kvkeep.bench.pool import LARGEST_SIZE, check_pool, pool_hops
from kvkeep.bench.ram import ram_hops
from kvkeep.bench.workload import Workload
from kvkeep.core.layout import Layout
from kvkeep.host.filesystems import nearest_existing
from kvkeep.host.limits import available_memory
from kvkeep.host.sizes import format_size, parse_size
from kvkeep.paged.torch_arena import free_memory
from kvkeep.settings import load_settings
from kvkeep.tiers.disk.drives import Drive, survey

_LEAST_BYTES = 512 << 20
_LEAST_ACCELERATOR_BYTES = 2 << 30
_COPIES_IN_HOST_MEMORY, _COPIES_ON_DEVICE = 7, 4
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


def default_size(device: torch.device) -> int:
    """Bytes for each pass: several times the processor's largest cache, where there is memory for that."""
    caches = [parse_size(f"{path.read_text().strip()}i") for path in _CACHES.glob("index*/size")]
    least = _LEAST_BYTES if device.type == "cpu" else _LEAST_ACCELERATOR_BYTES
    return min(max(least, 4 * max(caches, default=0)), _largest_size(device))


def measure(layout: Layout, device: torch.device, size: int, **settings: Any) -> Iterator[Hop]:
    """Yield each hop once it is measured. Keywords are the settings; a scratch folder is made on each drive."""
    if size > (largest := _largest_size(device)):
        raise BenchError(f"there is memory for passes of at most {format_size(largest)}, not {format_size(size)}")
    chosen = load_settings(**settings)
    tuning = {"policy": chosen.policy, "chunk_tokens": layout.chunk_tokens(chosen.chunk_tokens)}
    workload = partial(Workload, layout, device=device, copier=chosen.copier)
    if chosen.pool is not None:
        check_pool(chosen.pool, chosen.timeout)  # Now, since its hops are measured last.
    with _scratch(survey(chosen.folders, chosen.timeout), size) as scratch:
        work = workload(size)
        _, to_device, _ = in_ram = ram_hops(work, tuning)
        yield from in_ram
        if scratch:
            if (affordable := affordable_size(scratch, size)) < size:
                del work  # The device may have no room for both.
                work = workload(affordable)
            yield from disk_hops(work, scratch, to_device, tuning)
    del work
    if chosen.pool is not None:
        yield from pool_hops(workload(min(size, LARGEST_SIZE)), chosen.pool, tuning)
    yield from (replace(hop, is_separate=True) for hop in ram_hops(workload(size, separate=True), tuning))


def _largest_size(device: torch.device) -> int:
    return min(available_memory() // _COPIES_IN_HOST_MEMORY, free_memory(device) // _COPIES_ON_DEVICE)


@contextlib.contextmanager
def _scratch(drives: Sequence[Drive], size: int) -> Iterator[list[Path]]:
    """A new folder on the file system of each of these, which are not created if they do not exist."""
    scratch: list[Path] = []
    try:
        with contextlib.ExitStack() as stack:
            for folder, fault, _ in drives:
                where = str(folder.root)
                if fault:
                    raise fault
                parent, room = nearest_existing(folder.root), disk_room(size, len(drives))
                scratch.append(Path(stack.enter_context(tempfile.TemporaryDirectory("", "kvkeep-bench-", parent))))
                if (free := shutil.disk_usage(parent).free) < room:
                    needs = f"the disk's hops need {format_size(room)}"
                    raise BenchError(f"{parent} has {format_size(free)} free, and {needs}")
            where = ", ".join(str(drive.folder.root) for drive in drives)
            yield scratch
    except OSError as error:
        raise BenchError(f"cannot measure the disk at {where}: {error.strerror or error}") from None
