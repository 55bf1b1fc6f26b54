"""What the pool tier asks of a distributed store."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from kvkeep.host.memory import Bytes

LONGEST_CONNECT = 5.0
"""The most seconds for a connect. The system's own retries grow to minutes, and would hide a server that is back."""


class RefusedError(OSError):
    """The server is there, but will not work with these settings. Waiting will not help."""


class Client(Protocol):
    """The client of any kind of pool. Worker threads call it at the same time, and its faults are OSErrors."""

    threads: tuple[int, int]
    """How many reads, and how many writes, suit it at once."""

    def check(self) -> None:
        """Connect, or find out that a connection is lost or back. One thread calls this every second."""

    def advice(self) -> list[str]:
        """What is wrong with the servers' configuration, each with its fix."""

    def get_start(self, name: str, size: int, /) -> bytes | None:
        """Up to `size` bytes from the start of a record, or None if it is gone. Engines never call it."""

    def close(self) -> None:
        """Drop the connections, and wake a `check` that is waiting for a reply if that can be done."""


class Backend(Client, Protocol):
    """A client that keeps values by name.

    A call with many names takes one round trip. If only some of their servers fail, those names count as absent.
    """

    memory: Sequence[tuple[int, int]]
    """The bytes in use and the cap, or 0 for none, of each server that told the last `check`."""

    def get_pointers(self, names: Sequence[str]) -> list[bytes | None]: ...

    def put_pointers(self, names: Sequence[str], values: Sequence[bytes]) -> None:
        """Set small values, in place of any earlier ones."""

    def has(self, names: Sequence[str]) -> list[bool]: ...

    def touch(self, records: Sequence[str], pointers: Iterable[str]) -> None:
        """Mark records as used, in this order. Their pointers have just been read."""

    def get_into(self, name: str, buffer: Bytes) -> int:
        """Read a record, and return its size. Raises a RecordError if it is missing or does not fit."""

    def put(self, name: str, head: bytes, payload: Bytes) -> None:
        """Keep a record, unless there is one of that name."""

    def delete(self, names: Sequence[str]) -> None: ...

    def names(self, prefix: str) -> set[str]:
        """All names that start with `prefix`. It fails if any server does. Engines never call it."""
