"""Pages held in torch tensors, on the CPU or on accelerators."""

import contextlib
import copy
import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import torch

from kvkeep.core.layout import Layout
from kvkeep.devices.banks import Bank, segment_bytes, stack, within
from kvkeep.devices.base import Copier, Move
from kvkeep.devices.copiers import choose_path, pinner_for
from kvkeep.devices.streams import is_reached, record_current, sleep_until
from kvkeep.errors import UnsupportedError
from kvkeep.settings import load_copier

_KERNEL_BATCH_BYTES = 256 << 20
"""A few milliseconds on a GPU's link: long beside the wake-up of a thread, and short beside any deadline."""


class TorchDevice:
    """An engine's pages: for each group, one tensor for each segment, whose first dimension counts pages.

    The tensors may have any dtype and strides, and may lie on several devices. A group that is left out has no pages.
    `copier` is the setting of that name. The first device on each GPU compiles the copy kernel.
    """

    def __init__(
        self, layout: Layout, tensors: Mapping[int, Sequence[torch.Tensor]], *, copier: str | None = None
    ) -> None:
        self.layout = layout
        self._devices = {tensor.device for segments in tensors.values() for tensor in segments}
        for device in self._devices:
            check_device(device)
        self._accelerators = [device for device in self._devices if device.type != "cpu"]
        self.pinner = next(filter(None, map(pinner_for, self._devices)), None)
        self._counts: dict[int, int] = {}
        self._banks: dict[int, list[Bank]] = {}
        for index, segments in tensors.items():
            group = layout.groups[index]
            sizes = tuple(segment_bytes(tensor) for tensor in segments)
            if sizes != group.segments:
                raise ValueError(f"group {index} has segments of {group.segments} bytes, but its tensors have {sizes}")
            self._counts[index] = min(tensor.shape[0] for tensor in segments)
            self._banks[index] = stack(segments)
        self._use(load_copier(copier))

    @property
    def overlaps(self) -> bool:
        """On a CPU a copy takes cores from the model, whose threads then wait for each other."""
        return bool(self._accelerators)

    @property
    def batch_bytes(self) -> int | None:
        return _KERNEL_BATCH_BYTES if any(path.name == "kernel" for path in self._paths.values()) else None

    def using(self, copier: str) -> Self:
        """The same pages, copied as a store's `copier` setting asks. `auto` leaves the choice as it is."""
        if copier in ("auto", self._setting):
            return self
        if copier not in self._twins:
            twin = copy.copy(self)
            twin._use(copier)
            self._twins[copier] = twin
        return self._twins[copier]

    def page_count(self, group: int) -> int:
        return self._counts.get(group, 0)

    def fence(self) -> "TorchFence":
        """Mark the work issued so far on this thread's current streams. On the CPU that work has already ended."""
        return TorchFence(self, [record_current(device) for device in self._accelerators])

    def to_host(self, moves: Sequence[Move]) -> None:
        for group, ours in _by_group(moves):
            for copier in self._copiers[group]:
                copier.to_host(ours)

    def to_device(self, moves: Sequence[Move]) -> None:
        for group, ours in _by_group(moves):
            for copier in self._copiers[group]:
                copier.to_device(ours)

    def to_segments(self, moves: Sequence[Move], segments: Sequence[range]) -> None:
        for group, ours in _by_group(moves):
            for copier in self._make_copiers(group, within(self._banks[group], segments[group])):
                copier.to_device(ours)

    def _use(self, setting: str) -> None:
        self._setting = setting
        # A few bytes on the CPU beside a GPU's pages are no reason to refuse the kernel.
        self._paths = {
            device: choose_path(device, "auto" if self._accelerators and device.type == "cpu" else setting)
            for device in self._devices
        }
        self._copiers = {group: self._make_copiers(group, banks) for group, banks in self._banks.items()}
        self._twins: dict[str, Self] = {}

    def _make_copiers(self, group: int, banks: Sequence[Bank]) -> list[Copier]:
        page_bytes = self.layout.groups[group].page_bytes
        by_device = groupby(banks, lambda bank: bank.data.device)
        return [self._paths[device].make(list(members), page_bytes) for device, members in by_device]


@dataclass(frozen=True)
class TorchFence:
    """An event on each accelerator that holds some of the pages."""

    device: TorchDevice
    events: Sequence[torch.Event]

    def using(self, copier: str) -> "TorchFence":
        device = self.device.using(copier)
        return self if device is self.device else TorchFence(device, self.events)

    def wait(self, seconds: float) -> bool:
        if not all(map(is_reached, self.events)) and seconds > 0:
            try:
                self._sleeper.join(min(seconds, threading.TIMEOUT_MAX))
            except RuntimeError:  # Python may refuse new threads while the program exits.
                _sleep_through(self.events)
        return all(map(is_reached, self.events))

    @functools.cached_property
    def _sleeper(self) -> threading.Thread:
        """A thread that ends when the events are reached. An event's own wait takes no deadline."""
        thread = threading.Thread(target=_sleep_through, args=(self.events,), name="kvkeep-fence", daemon=True)
        thread.start()
        return thread


@functools.cache
def check_device(device: torch.device) -> None:
    """Refuse a device that cannot be fenced."""
    if device.type == "cpu":
        return
    try:
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None or accelerator.type != device.type:
            raise RuntimeError("it is not torch's current accelerator")
        torch.Stream(device)
        record_current(device).query()
    except RuntimeError as error:
        raise UnsupportedError(f"torch device {device} has no streams and events to fence it: {error}") from None


def _sleep_through(events: Sequence[torch.Event]) -> None:
    with contextlib.suppress(RuntimeError):  # Whoever waits for the fence meets the device's error too.
        for event in events:
            sleep_until(event)


def _by_group(moves: Sequence[Move]) -> list[tuple[int, list[Move]]]:
    groups = dict.fromkeys(move.placement.group for move in moves)
    return [(group, [move for move in moves if move.placement.group == group]) for group in groups]
