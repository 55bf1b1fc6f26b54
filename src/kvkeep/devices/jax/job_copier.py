"""Copy one job's pages to or from JAX arrays.

    save    live arrays --gather--> device staging --(pinned host memory)--> chunks
    load    chunks --> host staging --scatter, with donation--> new arrays, for the engine

XLA orders a program after the writers of its inputs, and a donation after their readers. So a copy is ordered, and safe
from later steps, from the moment that it is dispatched on the live arrays, and any wait for it can be given up.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import Sharding

from kvkeep.core.placement import Placement
from kvkeep.devices.base import Move
from kvkeep.devices.jax.buffers import Quota
from kvkeep.devices.jax.dispatch import Check, deadline_in, poll
from kvkeep.devices.jax.live_arrays import LiveArrays
from kvkeep.devices.jax.pieces import Piece
from kvkeep.devices.jax.programs import default_modes, has_host_memory
from kvkeep.host.memory import Bytes

_SNAPSHOT_WAIT_SECONDS = 0.25
"""Seconds that submitting waits for another thread to free the arrays. After that, workers gather the pages."""
_AHEAD = 2
"""Gathers that a worker has in flight."""


class Gathered:
    """A piece whose gather has been dispatched. It gives `share` back to the quota when it is closed, or fails."""

    def __init__(self, live: LiveArrays, piece: Piece, quota: Quota, share: int, check: Check) -> None:
        self.piece, self._buffers = piece, live.gather_buffers
        self._release = functools.partial(quota.give_back, share)
        programs, numbers = piece.programs, piece.numbers()
        with contextlib.ExitStack() as undo:
            undo.callback(self._release)
            with live.dispatching(piece.bank, check):
                arrays = live.current(piece.bank)
                blank = self._buffers.take(programs)
                undo.callback(self._buffers.give_back, programs, None)
                self.staging, token = programs.gather(blank, arrays, numbers)
                piece.bank.queue.add(token)
            host = _pinned(programs.gather_buffer.sharding)
            with default_modes(piece.bank.spec.dtype):
                self._result: jax.Array = self.staging if host is None else jax.device_put(self.staging, host)
            undo.pop_all()

    def read(self, chunks: Mapping[int, Sequence[Bytes]], check: Check) -> None:
        """Fill the parts of the placements that `chunks` has. Of a shard's replicas, only the first is read."""
        piece, bank = self.piece, self.piece.bank
        parts = [(chunk, slots, rows) for at, slots, rows in piece.parts for chunk in chunks.get(at, ())]
        if not parts:
            return
        poll(self._result.is_ready, check)
        for staged in self._result.addressable_shards:
            if (shard := bank.spec.shards.get(staged.device)) is None:
                continue
            with default_modes(bank.spec.dtype):
                source = bank.words(np.asarray(staged.data))
            source = source.reshape(-1, piece.programs.rows, *bank.spec.shard_page_shape)
            for chunk, slots, rows in parts:
                target = bank.view(chunk)[(slice(None), slots, *shard.within)]
                if bank.spec.shard_pages == bank.spec.shape[bank.spec.axis]:
                    target[...] = source[:, rows]
                else:
                    ours = [shard.pages.start <= page < shard.pages.stop for page in piece.pages[rows]]
                    target[:, ours] = source[:, rows][:, ours]

    def close(self) -> None:
        self._buffers.give_back(self.piece.programs, self.staging)
        self._release()


class JobCopier:
    """Copies one job's pages, and is both its fence and its device. `check` raises once the job has been stopped."""

    pinner = None

    def __init__(self, live: LiveArrays, check: Check) -> None:
        self.layout = live.layout
        self.live, self._check = live, check
        self._snapshots: list[Gathered] = []
        self._taken: dict[Placement, int] = {}
        self._is_leased = True

    @property
    def device(self) -> "JobCopier":
        return self

    def page_count(self, group: int) -> int:
        return self.live.page_count(group)

    def fence(self) -> "JobCopier":
        return self

    def wait(self, seconds: float) -> bool:
        """No thread need wait: the arrays order the copies."""
        return True

    def snapshot(self, sources: Sequence[Placement]) -> bool:
        """Dispatch gathers now, as far as there is room. Returns whether they cover all the pages."""
        pieces, check = self._pieces(sources), deadline_in(_SNAPSHOT_WAIT_SECONDS)
        buffers = self.live.gather_buffers
        with contextlib.suppress(TimeoutError), self.live.lock.hold(check) if pieces else contextlib.nullcontext():
            for piece in pieces:
                if not (buffers.has_room() and buffers.snapshots.take(piece.size)):
                    break
                # With no room in the device's queue, this times out at once.
                self._snapshots.append(Gathered(self.live, piece, buffers.snapshots, piece.size, deadline_in(0)))
        left = {part.placement for piece in pieces[len(self._snapshots) :] for part in piece.parts}
        self._taken = {source: at for at, source in enumerate(sources) if at not in left}
        self._is_leased = bool(left)
        return not left

    def close(self) -> None:
        while self._snapshots:
            self._snapshots.pop().close()

    def to_host(self, moves: Sequence[Move]) -> None:
        taken: dict[int, list[Bytes]] = {}
        for chunk, placement in moves:
            if placement in self._taken:  # Two chunks have the same one if an engine lists a page twice.
                taken.setdefault(self._taken[placement], []).append(chunk)
        for snapshot in self._snapshots:
            snapshot.read(taken, self._check)
        rest = [move for move in moves if move.placement not in self._taken]
        assert self._is_leased or not rest
        self._gather(rest)

    def to_device(self, moves: Sequence[Move]) -> None:
        for piece in self._pieces([move.placement for move in moves]):
            bank = piece.bank
            with self.live.scatter_buffers.borrow(self._check) as upload:
                rows = piece.staging(upload.memory)
                for placement, slots, part in piece.parts:
                    bank.words(rows)[:, part] = bank.view(moves[placement].chunk)[:, slots]
                upload.reader = self.live.scatter(piece, piece.programs.upload(rows), self._check)

    def _pieces(self, placements: Sequence[Placement]) -> list[Piece]:
        """All banks' pieces, in the placements' order: a snapshot that runs out of room has the first ones whole."""
        pieces = [piece for bank in self.live.banks for piece in bank.pieces(placements)]
        return sorted(pieces, key=lambda piece: piece.parts[0].placement)

    def _gather(self, moves: Sequence[Move]) -> None:
        """Fill chunks from the live arrays. Each piece is read while the next is on its way."""
        pieces, ahead = deque(self._pieces([move.placement for move in moves])), deque[Gathered]()
        chunks = {at: [move.chunk] for at, move in enumerate(moves)}
        buffers = self.live.gather_buffers

        def proceed() -> bool:
            """Dispatch what there is room for. A worker that holds a piece reads it, and never waits for more."""
            while pieces and len(ahead) < _AHEAD and buffers.has_room() and buffers.working.take(1):
                ahead.append(Gathered(self.live, pieces.popleft(), buffers.working, 1, self._check))
            return bool(ahead)

        try:
            while pieces or ahead:
                poll(proceed, self._check)
                ahead[0].read(chunks, self._check)
                ahead.popleft().close()
        finally:
            for gathered in ahead:
                gathered.close()


@functools.lru_cache(maxsize=64)
def _pinned(sharding: Sharding) -> Sharding | None:
    """The same shards in pinned host memory, where the platform has any and it is not the device's own."""
    kinds = [{memory.kind for memory in device.addressable_memories()} for device in sharding.device_set]
    if has_host_memory(sharding) or not all("pinned_host" in offered for offered in kinds):
        return None
    return sharding.with_memory_kind("pinned_host")
