"""Mooncake Store. Records move between registered buffers and the pool, over RDMA or TCP."""

import contextlib
import errno
import http.client
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np

from kvkeep.core.deadlines import allowance
from kvkeep.errors import SettingsError
from kvkeep.host.memory import Bytes, allocate
from kvkeep.host.pool_url import Address, PoolUrl
from kvkeep.tiers.base import StrayTransferError
from kvkeep.tiers.health import RestingError
from kvkeep.tiers.record import MissingRecordError, RecordError
from kvkeep.tiers.remote.backend import LONGEST_CONNECT, RefusedError
from kvkeep.tiers.remote.batcher import Batcher

_NO_SPACE, _TOO_SMALL, _TRANSFER_FAILED = -200, -600, -800
_BEING_WRITTEN, _NOT_FOUND, _LEASE_OVER = -703, -704, -707
_GONE = (_BEING_WRITTEN, _NOT_FOUND, _LEASE_OVER)
_CONTENDED = {-601, *range(-714, -699)}
"""A write's codes when another client has taken the value over, or is using it. Any other code is a fault."""
_WORDS = {_TRANSFER_FAILED: "TRANSFER_FAIL", -900: "RPC_FAIL", -901: "RPC_TIMEOUT"}

_METRICS_PORT = 9003
_LISTING_SECONDS = 120.0
_POINTER_BYTES = 4 << 20
_POINTER_SLOT = 64
_POINTER_SECONDS = 0.001
_REWRITE_WAITS = (0.002, 0.004, 0.008, 0.016, 0.032, 0.064)
"""Pauses before a pointer that is being set is read again. Those of a growing tail are set anew for each page."""
_NAMES_A_CALL = 2048
_EVICTION_WAITS = (0.02, 0.05, 0.1, 0.2)
"""Pauses before a write is tried again. A full master refuses a value, and only then makes room."""
_SETUP_SPACING = 100
"""A set-up holds the GIL, so after a failed one the next waits this many times as long as that took."""
_LATE_SECONDS = 30.0
"""A transfer that fails later than this may still be running: after 60 s the client gives up without cancelling it."""

_stray_buffers: list[Bytes] = []
"""The buffers of such transfers stay mapped."""


class Mooncake:
    """A `Backend` on Mooncake's own client."""

    threads = 16, 16
    """Each thread brings one record to a batch."""
    memory: Sequence[tuple[int, int]] = ()

    def __init__(self, url: PoolUrl, patience: float) -> None:
        self._url = url
        self._patience = min(patience, LONGEST_CONNECT)
        self._kind = _client_class()
        self.client: Any = None
        self._next_setup = 0.0
        self._is_down = True
        self._lock = threading.Lock()
        self._users = 0
        self._is_closed = False
        self._greeting: socket.socket | None = None
        self._registered: dict[int, weakref.finalize[Any, Any]] = {}
        self._spare: list[Bytes] = []
        # The client spins while it waits for a transfer, so several calls at once would starve its own threads.
        self._get = Batcher(partial(self._transfer, "batch_get_into"), self._allowed_for_records)
        self._put = Batcher(partial(self._transfer, "batch_put_from"), self._allowed_for_records)
        self._get_pointers = Batcher(self._get_batches, self._allowed_for_pointers)
        self._put_pointers = Batcher(self._upsert, self._allowed_for_pointers)

    def check(self) -> None:
        """The client's `setup` holds the GIL, so it is called only when the master has just been seen to work."""
        try:
            local_host = self._greet()
            with self._using(probing=True):
                if self.client is None:
                    self.client = self._set_up(local_host)
                _checked(self.client.batch_is_exist(["kvkeep"]))
        except OSError:
            self._is_down = True
            raise
        self._is_down = False

    def advice(self) -> list[str]:
        return []

    def get_pointers(self, names: Sequence[str]) -> list[bytes | None]:
        with self._using():
            found = self._get_pointers(list(names)) if names else {}
            for seconds in _REWRITE_WAITS:
                hidden = [name for name, value in found.items() if value is None]
                if not hidden or seconds > self._patience / 8:
                    break
                time.sleep(seconds)
                found = {name: value for name, value in found.items() if value} | self._get_pointers(hidden)
        return list(map(found.get, names))

    def put_pointers(self, names: Sequence[str], values: Sequence[bytes]) -> None:
        with self._using():
            _checked([self._put_pointers(dict(zip(names, values, strict=True)))])

    def has(self, names: Sequence[str]) -> list[bool]:
        with self._using():
            return [code == 1 for batch in _batches(names) for code in _checked(self.client.batch_is_exist(batch))]

    def touch(self, records: Sequence[str], pointers: Iterable[str]) -> None:
        self.has(records)  # That renews their leases, by which the master orders its evictions.

    def get_into(self, name: str, buffer: Bytes) -> int:
        with self._using():
            self.register(buffer)
            size = self._get((name, buffer))
        if size in _GONE:
            raise MissingRecordError("it has been evicted")
        if size == _TOO_SMALL:
            raise RecordError("it is longer than its pointer says")
        return _checked([size])[0]

    def put(self, name: str, head: bytes, payload: Bytes) -> None:
        """The record passes through a buffer of its own. Registering the RAM tier would commit all of it at once."""
        size = len(head) + len(payload)
        with self._using(), self._registered_buffer(size) as buffer:
            buffer[: len(head)] = np.frombuffer(head, np.uint8)
            buffer[len(head) : size] = payload
            for seconds in (0, *_EVICTION_WAITS):
                time.sleep(seconds)
                if (code := self._put((name, buffer[:size]))) != _NO_SPACE:
                    break
            _checked([code])

    def delete(self, names: Sequence[str]) -> None:
        if names:
            with self._using():
                codes = self.client.batch_remove(list(names), True)  # A reader that loses the race fails its checksum.
            _checked([min({*codes} - _CONTENDED, default=0)])

    def names(self, prefix: str) -> set[str]:
        """Only the master's HTTP server lists names. A value that is put for the purpose shows that it is this one."""
        address = Address(self._url.servers[0].host, self._url.options.get("metrics_port", _METRICS_PORT))
        self.put(proof := f"kvkeep-listing:{os.urandom(8).hex()}", b"?", np.empty(0, np.uint8))
        try:
            listed = _all_names(address)
            if proof not in listed:
                raise OSError("its list is not this master's")
        except (OSError, http.client.HTTPException) as error:
            cause = error.strerror or error if isinstance(error, OSError) else "it does not speak HTTP"
            hint = "Add the master's --metrics_port to the URL, as in ?metrics_port=9003"
            raise OSError(f"{address} does not list the pool's keys ({cause}). {hint}") from None
        finally:
            self.delete([proof])
        return {name for name in listed if name.startswith(prefix)}

    def get_start(self, name: str, size: int) -> bytes | None:
        with self._using(), self._registered_buffer(size) as buffer:
            if (code := self.client.get_size(name)) > 0:
                ranges = [[[0]]], [[[0]]], [[[min(size, code)]]]
                (((code,),),) = self.client.get_into_ranges([buffer.ctypes.data], [[name]], *ranges)
            return None if code in _GONE else buffer[: _checked([code])[0]].tobytes()

    def close(self) -> None:
        with contextlib.suppress(RestingError), self._using(probing=True):
            self._is_closed = True
        if (link := self._greeting) is not None:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + self._patience
        for batcher in (self._get, self._put, self._get_pointers, self._put_pointers):
            batcher.close(deadline)

    @contextlib.contextmanager
    def _using(self, *, probing: bool = False) -> Iterator[None]:
        """Count a call in progress. After `close`, the last to leave closes the client, which would crash under one."""
        with self._lock:
            if self._is_closed or (self._is_down and not probing):
                raise RestingError("the master is down")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._is_closed and not self._users:
                    self._shut_down()

    def _shut_down(self) -> None:
        for registration in list(self._registered.values()):
            registration()
        self._spare.clear()
        if self.client is not None:
            self.client.close()

    def _transfer(self, call: str, records: list[tuple[str, Bytes]]) -> list[int]:
        """Given one name twice, the client fills one buffer and reports both, so a repeat starts another call."""
        seen: set[str] = set()
        for at, (name, _) in enumerate(records):
            if name in seen:
                return self._transfer(call, records[:at]) + self._transfer(call, records[at:])
            seen.add(name)
        names, buffers = zip(*records, strict=True)
        addresses = [buffer.ctypes.data for buffer in buffers]
        return self._call(call, list(names), addresses, list(map(len, buffers)), buffers)

    def _call(
        self, call: str, names: list[str], addresses: list[int], sizes: list[int], buffers: Sequence[Bytes]
    ) -> list[int]:
        start = time.monotonic()
        with self._using(probing=True):
            codes = list(getattr(self.client, call)(names, addresses, sizes))
        if _TRANSFER_FAILED in codes and time.monotonic() - start > _LATE_SECONDS:
            _stray_buffers.extend(buffers)
            raise StrayTransferError("Mooncake gave up on a transfer")
        return codes

    def _get_batches(self, groups: list[list[str]]) -> list[dict[str, bytes | None]]:
        """Read each group's pointers. Those that are not there are left out, and those being set are None."""
        found: dict[str, bytes | None] = {}
        with self._using(probing=True), self._registered_buffer(_NAMES_A_CALL * _POINTER_SLOT) as buffer:
            for names in _batches(list({name for group in groups for name in group})):
                start, size = buffer.ctypes.data, len(names) * _POINTER_SLOT
                addresses = list(range(start, start + size, _POINTER_SLOT))
                codes = self._call("batch_get_into", names, addresses, [_POINTER_SLOT] * len(names), [buffer])
                _checked([min({*codes} - {*_GONE, _TOO_SMALL, _TRANSFER_FAILED}, default=0)])
                slots = buffer[:size].tobytes()
                for name, at, code in zip(names, range(0, size, _POINTER_SLOT), codes, strict=True):
                    if code > 0 or code == _BEING_WRITTEN:
                        found[name] = slots[at : at + code] if code > 0 else None
        return [{name: found[name] for name in group if name in found} for group in groups]

    def _upsert(self, groups: list[dict[str, bytes]]) -> list[int]:
        pointers = {name: value for group in groups for name, value in group.items()}
        batches = zip(_batches(list(pointers)), _batches(list(pointers.values())), strict=True)
        with self._using(probing=True):
            codes = {self.client.upsert_batch(*batch) for batch in batches}
        return [min(codes - _CONTENDED, default=0)] * len(groups)

    def _allowed_for_records(self, records: list[tuple[str, Bytes]]) -> float:
        return allowance(self._patience, sum(len(buffer) for _, buffer in records))

    def _allowed_for_pointers(self, groups: Sequence[Sized]) -> float:
        return self._patience + sum(map(len, groups)) * _POINTER_SECONDS

    def _greet(self) -> str:
        """Check that the master is alive, and return this host's address towards it.

        The system accepts a connection for a frozen master too, but only a live one hangs up in turn.
        """
        master = self._url.servers[0]
        try:
            with socket.create_connection(master, self._patience) as link:
                self._greeting = link  # So that `close` can wake this thread.
                address: str = link.getsockname()[0]
                link.shutdown(socket.SHUT_WR)
                if not self._is_closed:
                    link.recv(1)
        except TimeoutError:
            raise TimeoutError(f"{master} does not answer") from None
        except OSError as error:
            raise ConnectionError(f"cannot reach {master} ({error.strerror})") from None
        return address

    def _set_up(self, local_host: str) -> Any:
        options, master = self._url.options, str(self._url.servers[0])
        problem = RefusedError(
            f"Mooncake's client could not start. Check that {master} is a Mooncake master of the client's version, "
            "and the URL's options"
        )
        if (start := time.monotonic()) < self._next_setup:
            raise problem
        limit = str(int(self._patience * 1000))  # Left alone, it retries a dead master for minutes.
        with _defaults(MC_STORE_CLIENT_SETUP_RETRIES="1", MC_RPC_TIMEOUT_MS=limit, MC_RPC_CONNECT_TIMEOUT_MS=limit):
            client = self._kind()
            code = client.setup(
                options.get("local_host", local_host),
                options.get("metadata", "P2PHANDSHAKE"),
                options.get("segment_size", 0),
                _POINTER_BYTES,
                options.get("protocol", "tcp"),
                options.get("devices", ""),
                master,
            )
        if code:
            self._next_setup = start + (time.monotonic() - start) * _SETUP_SPACING
            raise problem
        return client

    def register(self, buffer: Bytes) -> None:
        """Register all the memory that a buffer is part of, for as long as that lives."""
        memory: Any = buffer if buffer.base is None else buffer.base
        address = memory.ctypes.data
        with self._lock:
            if address not in self._registered:
                _checked([self.client.register_buffer(address, memory.nbytes)])
                self._registered[address] = weakref.finalize(memory, self._unregister, address)
                self._registered[address].atexit = False

    def _unregister(self, address: int) -> None:
        del self._registered[address]
        self.client.unregister_buffer(address)

    @contextlib.contextmanager
    def _registered_buffer(self, size: int) -> Iterator[Bytes]:
        with self._lock:
            buffer = self._spare.pop() if self._spare else None
        if buffer is None or len(buffer) < size:
            buffer = allocate(size)
            self.register(buffer)
        yield buffer
        self._spare.append(buffer)  # After a failure, a transfer may still be using it.


def _client_class() -> Any:
    try:
        with _defaults(GLOG_minloglevel="2", MC_LOG_LEVEL="ERROR"):  # It reads these as it is imported.
            from mooncake.store import MooncakeDistributedStore
    except ModuleNotFoundError as error:
        if error.name != "mooncake":
            raise
        raise ModuleNotFoundError(
            "this needs Mooncake's client. Install the build for this host's CUDA, such as "
            'mooncake-transfer-engine-cuda13. Without CUDA, run in kvkeep\'s folder: pip install ".[mooncake-cpu]"',
            name=error.name,
        ) from None
    except ImportError as error:
        raise SettingsError(f"pool: Mooncake cannot be loaded ({error}). On Debian: apt install libibverbs1") from None
    return MooncakeDistributedStore


def _all_names(address: Address) -> list[str]:
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=_LISTING_SECONDS)) as link:
        link.request("GET", "/get_all_keys")
        return link.getresponse().read().decode(errors="replace").split()


@contextlib.contextmanager
def _defaults(**variables: str) -> Iterator[None]:
    """Set environment variables for a while, unless the user has. Mooncake's client reads its options there."""
    added = variables.keys() - os.environ.keys()
    os.environ.update({name: variables[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _batches(items: Sequence[Any]) -> Iterator[list[Any]]:
    return (list(items[at : at + _NAMES_A_CALL]) for at in range(0, len(items), _NAMES_A_CALL))


def _checked(codes: list[int]) -> list[int]:
    if _NO_SPACE in codes:
        raise OSError(errno.ENOMEM, "the pool is full, or no client lends it memory (see segment_size)")
    if (worst := min(codes)) < 0:
        raise OSError(f"Mooncake's error {worst}" + (f", {_WORDS[worst]}" if worst in _WORDS else ""))
    return codes
