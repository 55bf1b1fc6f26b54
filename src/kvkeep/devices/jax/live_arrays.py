"""Access to an engine's current arrays. No handle is kept, since the next step would donate it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from kvkeep.core.layout import Layout
from kvkeep.devices.jax.buffers import PIECES, GatherBuffers, ScatterBuffers
from kvkeep.devices.jax.dispatch import Check, FairLock, no_deadline, poll
from kvkeep.devices.jax.pieces import Bank, Piece, find_banks
from kvkeep.host.memory import allocate

Get = Callable[[int], Sequence[jax.Array]]
Put = Callable[[int, list[jax.Array]], object]


class LiveArrays:
    """Calls `get` and `put` only under `lock`, so never between a step's donation and its assignment."""

    def __init__(self, layout: Layout, get: Get, put: Put, axis: int, staging: int) -> None:
        self.layout = layout
        self._get, self._put = get, put
        self.lock = FairLock()
        self.banks = [
            bank
            for index, group in enumerate(layout.groups)
            for bank in find_banks(index, group, get(index), axis, staging // PIECES)
        ]
        self.gather_buffers = GatherBuffers(staging)
        self.scatter_buffers = ScatterBuffers(max(bank.programs[-1].rows * bank.size for bank in self.banks))
        for bank in self.banks:
            # Loading no pages shows a wrong `put` now. It also commits the arrays to their devices, which would
            # otherwise make the engine compile its step again after the first load.
            piece = Piece(bank)
            self.scatter(piece, piece.programs.upload(piece.staging(allocate(piece.size))), no_deadline)
        self.check()

    def page_count(self, group: int) -> int:
        return min(bank.spec.shape[bank.spec.axis] for bank in self.banks if bank.group == group)

    def current(self, bank: Bank) -> list[jax.Array]:
        return list(self._get(bank.group))[bank.members]

    def replace(self, bank: Bank, successors: list[jax.Array]) -> None:
        arrays = list(self._get(bank.group))
        arrays[bank.members] = successors
        self._put(bank.group, arrays)

    @contextlib.contextmanager
    def dispatching(self, bank: Bank, check: Check) -> Iterator[None]:
        """Hold the lock once the device's queue has room. A dispatch that blocked would hold it past any deadline."""
        while True:
            poll(bank.queue.has_room, check)
            with self.lock.hold(check):
                if bank.queue.has_room():
                    yield
                    return

    def scatter(self, piece: Piece, uploaded: Any, check: Check) -> jax.Array:
        """Donate a bank's arrays, and give the engine their successors. Returns a token that is ready when they are."""
        numbers = piece.numbers()
        with self.dispatching(piece.bank, check):
            check()
            arrays, token = piece.programs.scatter(self.current(piece.bank), uploaded, numbers)
            piece.bank.queue.add(token)
            self.replace(piece.bank, arrays)
        return token

    def is_ready(self, check: Check) -> bool:
        with self.lock.hold(check):
            return all(array.is_ready() for bank in self.banks for array in self.current(bank))

    def check(self) -> None:
        """Raise on the engine's thread if an array was donated or changed. On a worker, that would only be a miss."""
        with self.lock.hold():
            for bank in self.banks:
                arrays, spec = self.current(bank), bank.spec
                if len(arrays) != bank.count:
                    raise ValueError(f"group {bank.group} no longer has as many arrays as segments")
                for at, array in enumerate(arrays, bank.members.start):
                    if array.is_deleted():
                        raise ValueError(
                            f"array {at} of group {bank.group} has been donated; `get` must return what the latest "
                            "step returned, or what `put` was given since"
                        )
                    if (array.shape, array.dtype) != (spec.shape, spec.dtype) or not (
                        array.sharding == spec.sharding or array.sharding.is_equivalent_to(spec.sharding, array.ndim)
                    ):
                        raise ValueError(
                            f"array {at} of group {bank.group} was {spec.dtype}{list(spec.shape)} on {spec.sharding}, "
                            f"and is now {array.dtype}{list(array.shape)} on {array.sharding}"
                        )
