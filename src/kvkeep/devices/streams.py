"""An accelerator's side streams. They run beside the model's, and never wait for it: that is the fence's job."""

from collections.abc import Callable

import torch


def record(stream: torch.Stream) -> torch.Event:
    event = torch.Event(stream.device)
    event.record(stream)
    return event


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device)

    def issue(self, work: Callable[[], object]) -> None:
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

    def wait_for(self, mark: torch.Event) -> None:
        self._stream.wait_event(mark)

    def block_until(self, mark: torch.Event) -> None:
        mark.synchronize()
