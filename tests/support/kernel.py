"""Run the copy kernel on CPU tensors in Triton's interpreter, and count what it does there or on a GPU."""

import contextlib
from collections import Counter

import torch

from kvkeep.devices import copiers, cuda
from kvkeep.host.memory import HostMemory

CPU = torch.device("cpu")
MODES = ["staged", "direct"]


def interpret(monkeypatch, mode="staged"):
    """Let `copier=kernel` take CPU tensors. For direct mode, a stand-in for CUDA pins memory before its first use."""
    from kvkeep.devices.kernel import startup

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(copiers, "_kernels", {})
    if mode == "direct":
        pin_without_cuda(monkeypatch)
        monkeypatch.setattr(startup, "_modes", lambda *_: ("direct", "direct"))

        def reserve(memory, *arguments, original=HostMemory.reserve):
            original(memory, *arguments)
            memory.settle()

        monkeypatch.setattr(HostMemory, "reserve", reserve)
        monkeypatch.setattr("kvkeep.host.memory._PAUSE", 0)
    copiers.choose_path(CPU, "kernel")
    return count_work(monkeypatch)


def pin_without_cuda(monkeypatch, device_address=lambda address: address):
    def call(name, *arguments):
        if name == "HostGetDevicePointer":
            arguments[0]._obj.value = device_address(arguments[1].value)

    monkeypatch.setattr(cuda, "_call", call)
    monkeypatch.setattr(cuda, "_on", contextlib.nullcontext)
    monkeypatch.setattr(cuda, "_registrations", [])
    monkeypatch.setattr(cuda.CudaPinner, "nearest_cpus", lambda _: set())
    for module in ("copiers", "torch"):
        monkeypatch.setattr(f"kvkeep.devices.{module}.pinner_for", cuda.CudaPinner)


def force_mode(monkeypatch, device, mode):
    """On a real GPU."""
    assert copiers.choose_path(device, "kernel").name == "kernel"
    for channel in copiers._kernels[device]:
        monkeypatch.setattr(channel, "mode", mode)
    return count_work(monkeypatch)


def count_work(monkeypatch):
    """A counter of launches, by mode and by direction, and of the DMAs that move chunks."""
    from kvkeep.devices.kernel.channel import Channel

    work = Counter()

    def issue(channel, lane, batch, original=Channel._issue):
        for label in ("staged" if batch.dmas else "direct", "to_host" if channel._to_host else "to_device"):
            work[label] += len(batch.launches)
        work["dmas"] += len(batch.dmas)
        original(channel, lane, batch)

    monkeypatch.setattr(Channel, "_issue", issue)
    return work
