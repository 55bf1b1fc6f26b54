"""A ring of the latest requests, from which each process's eviction policy learns of all the others' traffic."""

from kvkeep.tiers.shared_ram.file import TierFile

_LENGTH_BYTES = 4


class Journal:
    """One process's place in the ring. Reading needs no lock. A reader that falls a lap behind skips to the end."""

    def __init__(self, file: TierFile) -> None:
        self._header, self._ring = file.header, file.view("journal")
        self._longest = len(self._ring) // 4
        self._read: int = file.header.head

    def read(self) -> list[bytes]:
        """The entries that have come since the last call."""
        start, self._read = self._read, self._header.head
        at, size = start % len(self._ring), min(self._read - start, len(self._ring))
        data = bytes(self._ring[at : at + size])
        data += self._ring[: size - len(data)]
        # A writer may be filling the stretch that follows the head.
        if self._header.head + self._longest - start > len(self._ring):
            return []
        entries, at = [], 0
        while at < len(data):
            end = at + _LENGTH_BYTES + int.from_bytes(data[at : at + _LENGTH_BYTES], "little")
            entries.append(data[at + _LENGTH_BYTES : end])
            at = end
        return entries

    def append(self, entry: bytes) -> None:
        """Add an entry, unless it is too long. It needs the lock, and all earlier entries must have been read."""
        data = len(entry).to_bytes(_LENGTH_BYTES, "little") + entry
        if len(data) <= self._longest:
            at = self._read % len(self._ring)
            first, rest = data[: len(self._ring) - at], data[len(self._ring) - at :]
            self._ring[at : at + len(first)], self._ring[: len(rest)] = first, rest
            self._header.head = self._read = self._read + len(data)
