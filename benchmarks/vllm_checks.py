"""What the connector's two checks cost on a CPU: for NaN in each save, and for the checksum of the weights."""

import queue
import time
from types import SimpleNamespace

import numpy as np
import torch
import vllm_common  # noqa: F401
from common import spread

from kvkeep import Full, Group, Keys, Layout, Span, TorchDevice
from kvkeep.integrations.vllm.checksum import weights_checksum
from kvkeep.settings import load_settings
from kvkeep.store import assembly
from kvkeep.store.jobs import Ended
from kvkeep.store.transfer.finite import FiniteCheck, Floats

LAYERS, SEGMENT, PAGES, ROUNDS = 32, 64 << 10, 256, 15
"""Llama 3.1 8B in 16 bits, and a prompt of 4,096 tokens."""
LAYOUT = Layout((Group(Full(), 16, (SEGMENT,) * LAYERS),))
SIZE = LAYERS * SEGMENT * PAGES


def finite_check(name):
    return FiniteCheck(LAYERS * SEGMENT, [Floats(at * SEGMENT, SEGMENT, 0, SEGMENT, name) for at in range(LAYERS)])


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def check_alone(name):
    check, chunks = finite_check(name), np.ones(SIZE, np.uint8).reshape(-1, 8 << 20)
    return [SIZE / timed(lambda: all(map(check, chunks))) / 1e9 for _ in range(ROUNDS)]


def saves():
    """Milliseconds on the submitting thread and until a save has ended, with the check and without, in turns."""
    settings, results = load_settings(disk="off"), queue.SimpleQueue()
    worker = assembly.open_worker(settings, ram=SIZE, report=results.put)
    manager = assembly.make_manager(settings, ram=SIZE, tiers=(), trace=None)
    device = TorchDevice(LAYOUT, {0: list(torch.ones(LAYERS, PAGES, SEGMENT // 2, dtype=torch.bfloat16))})
    times = {"without": [], "with": []}
    for round_ in range(2 * ROUNDS + 2):
        name = list(times)[round_ % 2]
        worker.resources.checks = {0: finite_check("bfloat16")} if name == "with" else {}
        manager.clear_ram()
        _, job = manager.save(Keys(LAYOUT, str(round_), range(16 * PAGES)), [Span(0, 0, range(PAGES))])
        start, result = time.perf_counter(), None
        worker.copy(job, device.fence())
        submitted = time.perf_counter()
        while not isinstance(result, Ended):
            manager.receive(result := results.get())
        assert result.tally["saved_bytes", "ram"] == SIZE
        times[name] += [((submitted - start) * 1e3, (time.perf_counter() - start) * 1e3)] * (round_ >= 2)
    worker.close()
    return times


def checksums():
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False, dtype=torch.bfloat16) for _ in range(32)))
    worker, size = SimpleNamespace(get_model=lambda: model), sum(weight.nbytes for weight in model.parameters())
    return [size / timed(lambda: weights_checksum(worker)) / 1e9 for _ in range(ROUNDS)]


def main():
    print(f"Median (least-most) of {ROUNDS}")
    for name in ("float32", "bfloat16", "float8_e4m3fn"):
        print(f"  NaN check of {name}, one thread, chunks of 8 MiB: {spread(check_alone(name), 1)} GB/s")
    for name, times in saves().items():
        submitting, whole = zip(*times, strict=True)
        print(f"  Save of 512 MiB {name} the check: {spread(whole, 1)} ms, {spread(submitting, 2)} to submit")
    print(f"  Checksum of 1 GiB of weights, {torch.get_num_threads()} threads: {spread(checksums(), 1)} GB/s")


if __name__ == "__main__":
    main()
