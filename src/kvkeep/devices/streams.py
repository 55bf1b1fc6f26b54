"""An accelerator's side streams. They run beside the model's, and never wait for it: that is the fence's job.

On CUDA these are `torch.cuda`'s own classes. The generic ones end each call by selecting the thread's device again,
which on a worker thread would open a context on the first GPU.
"""

from collections.abc import Callable
from typing import Any, cast

import torch


def record(stream: Any) -> torch.Event:
    """An event after a stream's work so far. On CUDA it is a blocking one, or a wait for it would spin on a core."""
    event: Any = torch.cuda.Event(blocking=True) if stream.device.type == "cuda" else torch.Event(stream.device)
    event.record(stream)
    return cast("torch.Event", event)


def record_current(device: torch.device) -> torch.Event:
    """An event after the work so far on this thread's current stream."""
    return record((torch.cuda if device.type == "cuda" else torch.accelerator).current_stream(device))


def is_reached(event: torch.Event) -> bool:
    with torch.accelerator.device_index(event.device.index):  # An event does not select its own device.
        return event.query()


def sleep_until(event: torch.Event) -> None:
    with torch.accelerator.device_index(event.device.index):
        event.synchronize()


class SideStream:
    """A stream for copies, beside the model's."""

    def __init__(self, device: torch.device) -> None:
        # Each DMA waits for a few short kernels, which at the usual priority would queue behind a whole prefill's.
        self._stream: Any = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else torch.Stream(device)

    def issue(self, work: Callable[[], object]) -> None:
        """Queue the operations that `work` performs."""
        # A stream's own `with` keeps its state in the stream, and leaves by opening a context on the first GPU.
        with torch.accelerator.device_index(self._stream.device_index):
            before = torch.accelerator.current_stream(self._stream.device_index)
            torch.accelerator.set_stream(self._stream)
            try:
                work()
            finally:
                torch.accelerator.set_stream(before)

    def mark(self) -> torch.Event:
        return record(self._stream)

    def block_until(self, mark: torch.Event) -> None:
        sleep_until(mark)
