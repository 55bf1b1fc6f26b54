"""Turn moves into the kernel's batches."""

from collections.abc import Iterable, Iterator, Sequence

from kvkeep.core.placement import stripe
from kvkeep.devices.banks import Bank
from kvkeep.devices.base import Move
from kvkeep.devices.cuda import dma_slices, mapped_slices
from kvkeep.devices.kernel.channel import Batch, Channel, Channels, Dma
from kvkeep.devices.kernel.tables import ROOM_FOR_PIECES, WIDE, Piece, Rows


class KernelCopier:
    """Moves adjacent banks that share a device."""

    def __init__(self, banks: Sequence[Bank], page_bytes: int, channels: Channels) -> None:
        self._device = banks[0].data.device
        self._rows = Rows(banks)
        self._page_bytes = page_bytes
        self._before, self._size = banks[0].before, sum(bank.size for bank in banks)
        self._channels = channels

    def to_host(self, moves: Sequence[Move]) -> None:
        self._copy(moves, self._channels.to_host)

    def to_device(self, moves: Sequence[Move]) -> None:
        self._copy(moves, self._channels.to_device)

    def _copy(self, moves: Sequence[Move], channel: Channel) -> None:
        pieces = (self._piece(move) for move in moves if move.placement.slots)
        channel.run(self._batches(pieces, channel))

    def _piece(self, move: Move) -> Piece:
        """The bytes of a chunk that these banks fill, at its host address."""
        chunk_pages = len(move.chunk) // self._page_bytes
        ours = stripe(chunk_pages, self._before, self._size)
        return Piece(move.chunk.ctypes.data, chunk_pages, ours.start, ours.stop, move.placement)

    def _batches(self, pieces: Iterable[Piece], channel: Channel) -> Iterator[Batch]:
        """Batches are made as they are issued, so the first is under way while the others are planned."""
        if channel.mode == "direct" and self._rows.word == WIDE:  # Single bytes would crawl over the link.
            direct, pieces = self._split_by_pinning(pieces)
            for share in _fill(direct):
                yield Batch(self._rows.tables(share))
        for share in _fill(pieces, channel.staging_bytes):
            yield self._staged(share)

    def _split_by_pinning(self, pieces: Iterable[Piece]) -> tuple[list[Piece], list[Piece]]:
        """The pieces that the kernel can reach, at the addresses that CUDA gave for them; and the others."""
        reachable, others = [], []
        for piece in pieces:
            address, chunk_pages, low, high, placement = piece
            parts = None if address % WIDE else mapped_slices(address + low, high - low, self._device)
            if parts is None:
                others.append(piece)
            for part, mapped in parts or ():
                start = low + part.start
                reachable.append(Piece(mapped - start, chunk_pages, start, low + part.stop, placement))
        return reachable, others

    def _staged(self, pieces: Sequence[Piece]) -> Batch:
        """Pieces lie end to end in staging, so those that also do on the host share a DMA."""
        staged, ranges, used = [], list[Dma](), 0
        for address, chunk_pages, low, high, placement in pieces:
            staged.append(Piece(used - low, chunk_pages, low, high, placement))
            if ranges and (last := ranges[-1]).host + last.size == address + low:
                ranges[-1] = Dma(last.host, last.staged, last.size + high - low)
            else:
                ranges.append(Dma(address + low, used, high - low))
            used += high - low
        dmas = [
            Dma(host + part.start, offset + part.start, part.stop - part.start)
            for host, offset, size in ranges
            for part in dma_slices(host, size)
        ]
        has_gaps = any(len(piece.placement.slots) < piece.chunk_pages for piece in pieces)
        return Batch(self._rows.tables(staged), dmas, has_gaps)


def _fill(pieces: Iterable[Piece], most_bytes: int = 1 << 62) -> Iterator[list[Piece]]:
    """Deal pieces into batches that fit the tables and `most_bytes`. A piece that is larger than that is cut."""
    batch: list[Piece] = []
    room, free = ROOM_FOR_PIECES, most_bytes
    for whole in pieces:
        for piece in whole.cut(most_bytes):
            size = piece.high - piece.low
            if batch and (piece.table_size > room or size > free):
                yield batch
                batch, room, free = [], ROOM_FOR_PIECES, most_bytes
            batch.append(piece)
            room, free = room - piece.table_size, free - size
    if batch:
        yield batch
