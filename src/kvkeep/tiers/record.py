"""The record format: a chunk as a safetensors file. docs/record-format.md specifies it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import xxhash

from kvkeep.core.digests import Key, digest
from kvkeep.core.extents import ALIGN, aligned
from kvkeep.core.stamps import MAX_MODEL_CHARACTERS, Stamp

if TYPE_CHECKING:
    from kvkeep.host.memory import Bytes

FORMAT = 1
NAME_BYTES = 16
MAX_HEADER_BYTES = 16 << 20
"""Four times the header of the largest chunk that the settings allow."""

_MAX_VALUES = 1 << 16
"""The most JSON values in a header. A real one has a few dozen; millions would take seconds and gigabytes to parse."""
_LENGTH_BYTES = 8
_KEY_BYTES = 32
_OPENING = b'{"__metadata__":{"checksum":"'
_STAMP = re.compile(r"([0-9a-f]{16})? ([0-9a-f]{32})? [0-9]{1,12}(\.[0-9]{3})?")
_BLANK = b"0" * 32
_CHECKSUM = slice(_LENGTH_BYTES + len(_OPENING), _LENGTH_BYTES + len(_OPENING) + len(_BLANK))
_FORMAT_DIGIT = _CHECKSUM.stop + len('","format":"')


class RecordError(Exception):
    """A record cannot be used. `kind` is its name among the fault counters."""

    kind = "damaged"


class MissingRecordError(RecordError):
    """The record is no longer in its tier."""

    kind = "missing"


class NewerFormatError(RecordError):
    """A later version of kvkeep wrote the record. It is neither read nor deleted."""

    kind = "newer_format"


@dataclass(frozen=True)
class Header:
    """What a record holds. `part` names the layer group and the shard, and `size` counts the chunk's bytes."""

    part: str
    keys: tuple[Key, ...]
    size: int
    model: str = ""
    namespace: str = ""
    tenant: str = ""
    """These three are its `stamp`."""
    saved: float = 0.0
    """In seconds since 1970. It is 0 in a record of the first release."""
    nonce: bytes = b""
    tag: bytes = b""
    """These two are the cipher's, and only a sealed record has them."""

    @cached_property
    def name(self) -> bytes:
        return digest(self.part, self.keys[0], self.keys[-1])[:NAME_BYTES]

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.model, self.namespace, self.tenant)

    @property
    def key_id(self) -> str:
        """The key that it claims to be sealed under, or nothing."""
        return self.part.rpartition(" ")[2] if self.nonce else ""

    def saved_by(self, written: float) -> float:
        """When it was saved, given its file's time. That is all that the first release keeps, and a copy renews it."""
        return min(self.saved or written, written)


Decoder = Callable[["Bytes"], tuple[Header, "Bytes"]]
"""Verifies a whole record, as `decode` does. It may change the record's memory."""


def encode(header: Header, payload: Bytes) -> bytes:
    """Serialise the header, with the checksum. `payload` is the chunk, padded to the alignment."""
    head = _blank_head(header)
    head[_CHECKSUM] = _checksum(bytes(head), [payload.data])
    return bytes(head)


def head_length(header: Header) -> int:
    """How many bytes `encode` returns."""
    return len(_blank_head(header))


def associated_data(header: Header, head: bytes | None = None) -> bytes:
    """What a sealed record's tag covers besides the chunk: its `head` as stored, with the checksum and tag zeroed."""
    blank = _blank_head(header) if head is None else bytearray(head)
    blank[_CHECKSUM] = _BLANK
    return bytes(blank).replace(b'"tag":"%b"' % header.tag.hex().encode(), b'"tag":"%b"' % _BLANK, 1)


def _blank_head(header: Header) -> bytearray:
    padding = _tensor(header.size, aligned(header.size))
    metadata = {
        "checksum": _BLANK.decode(),
        "format": str(FORMAT),
        "model": header.model[:MAX_MODEL_CHARACTERS],
        "part": header.part,
        "keys": b"".join(header.keys).hex(),
    }
    if header.namespace or header.tenant or header.saved:
        metadata |= {"namespace": header.namespace, "tenant": header.tenant, "saved": f"{header.saved:.3f}"}
    if header.nonce:
        metadata |= {"nonce": header.nonce.hex(), "tag": header.tag.hex()}
    fields = {"__metadata__": metadata, "kv": _tensor(0, header.size), "padding": padding}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text = text.ljust(aligned(_LENGTH_BYTES + len(text)) - _LENGTH_BYTES)
    return bytearray(len(text).to_bytes(_LENGTH_BYTES, "little") + text)


def decode(record: Bytes) -> tuple[Header, Bytes]:
    """Verify a whole record, and return its header and its chunk."""
    start = head_size(record[:_LENGTH_BYTES].tobytes())
    head, payload = record[:start].tobytes(), record[start:]
    header = check(head, len(payload), [payload.data])
    return header, payload[: header.size]


def check(head: bytes, size: int, payload: Iterable[bytes | memoryview]) -> Header:
    """Verify a record whose `size` bytes of payload come in blocks."""
    try:
        header = parse(head)
    except NewerFormatError:
        # Such a record is never evicted, so one of ours must not pass for it.
        restored = b"%b%d%b" % (head[:_FORMAT_DIGIT], FORMAT, head[_FORMAT_DIGIT + 1 :])
        if head[_CHECKSUM] == _checksum(restored, payload):
            raise RecordError("its format number is damaged") from None
        raise
    if size != aligned(header.size):
        raise RecordError(f"it has {size} bytes of payload, not {aligned(header.size)}")
    if head[_CHECKSUM] != _checksum(head, payload):
        raise RecordError("its checksum is wrong")
    return header


def head_size(opening: bytes) -> int:
    """Where the payload starts, from the first bytes of a record."""
    size = _LENGTH_BYTES + int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if size > MAX_HEADER_BYTES:
        raise RecordError(f"its header is longer than {MAX_HEADER_BYTES} bytes")
    return size


def parse(head: bytes) -> Header:
    """Read a header without verifying the record."""
    if len(head) > _MAX_VALUES and sum(map(head.count, b",[{")) > _MAX_VALUES:
        raise RecordError("its header is unreadable (too many values)")
    try:
        fields = json.loads(head[_LENGTH_BYTES:])
        metadata = fields["__metadata__"]
        version = int(metadata["format"])
        if version > FORMAT:
            raise NewerFormatError(f"it has format {version}, and this kvkeep reads format {FORMAT}")
        part, model, size = metadata["part"], metadata["model"], fields["kv"]["shape"][0]
        joined = bytes.fromhex(metadata["keys"])
        nonce, tag = bytes.fromhex(metadata.get("nonce", "")), bytes.fromhex(metadata.get("tag", ""))
        namespace, tenant, saved = metadata.get("namespace", ""), metadata.get("tenant", ""), metadata.get("saved", "0")
        is_stamp = _STAMP.fullmatch(" ".join((namespace, tenant, saved)))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise RecordError(f"its header is unreadable ({type(error).__name__})") from None
    well_formed = is_stamp and isinstance(part, str) and isinstance(model, str) and type(size) is int and size > 0
    if not well_formed or version != FORMAT or not joined or len(joined) % _KEY_BYTES or len(head) % ALIGN:
        raise RecordError("its header is malformed")
    keys = tuple(Key(joined[at : at + _KEY_BYTES]) for at in range(0, len(joined), _KEY_BYTES))
    return Header(part, keys, size, model, namespace, tenant, float(saved), nonce, tag)


def _tensor(start: int, stop: int) -> dict[str, object]:
    return {"dtype": "U8", "shape": [stop - start], "data_offsets": [start, stop]}


def _checksum(head: bytes, payload: Iterable[bytes | memoryview]) -> bytes:
    state = xxhash.xxh3_128(head[: _CHECKSUM.start] + _BLANK + head[_CHECKSUM.stop :])
    for block in payload:
        state.update(block)
    return state.hexdigest().encode()
