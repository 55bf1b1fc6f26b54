import pytest

from kvkeep.devices import accelerator
from kvkeep.devices.simulated import SimulatedStream, Timeline
from kvkeep.devices.streams import SideStream


@pytest.fixture(autouse=True)
def _late_streams(monkeypatch):
    """Where the accelerator's copier is given CPU tensors, its streams are simulated ones, which run late."""
    timeline = Timeline()
    monkeypatch.setattr(accelerator, "_lanes", {})
    monkeypatch.setattr(
        accelerator,
        "SideStream",
        lambda device: SimulatedStream(timeline) if device.type == "cpu" else SideStream(device),
    )
