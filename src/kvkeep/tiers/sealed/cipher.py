"""AES-256-GCM for records and metadata, and the names that stand for keys in storage. See docs/record-format.md."""

import base64
import hmac
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import ciphers
from cryptography.hazmat.primitives.ciphers import algorithms, modes

from kvkeep.core.keys import Key, split_keys
from kvkeep.host.memory import Bytes
from kvkeep.tiers import record
from kvkeep.tiers.record import Header, RecordError
from kvkeep.tiers.sealed.key import Secret

_SALT_BYTES, _NONCE_BYTES, _TAG_BYTES = 20, 32, 16
"""A nonce is a salt, which makes a key for one message, and then GCM's own 12 bytes."""


class Cipher:
    """Seals and opens under one key. It has no state that changes, so threads and forked processes can share it."""

    def __init__(self, secret: Secret) -> None:
        self.key_id = secret.id
        self._sealing, self._naming = secret.derive("seal"), secret.derive("names")
        self._blinding = ciphers.Cipher(algorithms.AES256(secret.derive("keys")), modes.ECB())
        self._suffix = f"/key {secret.id}"

    def blind_keys(self, keys: Sequence[bytes]) -> tuple[Key, ...]:
        """What stands for page keys in storage. They are digests, with no pattern for ECB to show."""
        return tuple(split_keys(self._blinding.encryptor().update(b"".join(keys))))

    def blind_part(self, part: str) -> str:
        return part + self._suffix

    def blind_name(self, name: str) -> str:
        return hmac.digest(self._naming, name.encode("utf-8", "surrogatepass"), "sha256").hex()

    def blind(self, header: Header) -> Header:
        return replace(header, part=self.blind_part(header.part), keys=self.blind_keys(header.keys))

    def unblind(self, header: Header) -> Header:
        """The header that `seal` was given, from the one that it returned."""
        keys = tuple(split_keys(self._blinding.decryptor().update(b"".join(header.keys))))
        return replace(header, part=header.part.removesuffix(self._suffix), keys=keys, nonce=b"", tag=b"")

    def owns(self, header: Header) -> bool:
        """Whether a stored record claims to be under this key."""
        return header.part.endswith(self._suffix)

    def seal(self, header: Header, payload: Bytes, into: Bytes) -> Header:
        """Encrypt a padded chunk into memory of the same size, and return the header to store with it."""
        header = replace(self.blind(header), nonce=os.urandom(_NONCE_BYTES), tag=bytes(_TAG_BYTES))
        encryptor = self._gcm(header.nonce, header.name).encryptor()
        encryptor.authenticate_additional_data(record.associated_data(header))
        encryptor.update_into(payload[: header.size].data, into.data)
        encryptor.finalize()
        into[header.size :] = 0
        return replace(header, tag=encryptor.tag)

    def decode(self, sealed: Bytes, into: Bytes) -> tuple[Header, Bytes]:
        """As `record.decode`, but the record must be authentic, and its chunk is decrypted into other memory."""
        head = sealed[: record.head_size(sealed[:8].tobytes())].tobytes()
        try:
            decryptor = self._decryptor(header := record.parse(head), head)
            decryptor.update_into(sealed[len(head) :][: header.size].data, into.data)
            _authenticate(decryptor, header.tag)
        except RecordError:
            record.decode(sealed)  # The tag covers all that is used. The checksum only tells damage from forgery.
            raise
        return header, into[: header.size]

    def check(self, head: bytes, size: int, payload: Iterable[bytes | memoryview]) -> Header:
        """As `record.check`, but a record that claims to be under this key must be authentic too."""
        try:
            header = record.parse(head)
        except record.NewerFormatError:
            header = None
        if header is None or not self.owns(header):
            return record.check(head, size, payload)
        decryptor = self._decryptor(header, head)

        def decrypted(left: int) -> Iterator[bytes | memoryview]:
            for block in payload:
                left -= len(decryptor.update(block[:left]))
                yield block

        record.check(head, size, decrypted(header.size))
        _authenticate(decryptor, header.tag)
        return header

    def seal_text(self, name: str, text: str) -> str:
        nonce = os.urandom(_NONCE_BYTES)
        encryptor = self._gcm(nonce, self.blind_name(name).encode()).encryptor()
        sealed = encryptor.update(text.encode("utf-8", "surrogatepass")) + encryptor.finalize()
        return base64.b64encode(nonce + sealed + encryptor.tag).decode()

    def open_text(self, name: str, text: str) -> str | None:
        """What `seal_text` was given under this name, or None for anything else."""
        try:
            data = base64.b64decode(text)
            decryptor = self._gcm(data[:_NONCE_BYTES], self.blind_name(name).encode()).decryptor()
            plain = decryptor.update(data[_NONCE_BYTES:-_TAG_BYTES]) + decryptor.finalize_with_tag(data[-_TAG_BYTES:])
        except (ValueError, InvalidTag):
            return None
        return plain.decode("utf-8", "surrogatepass")

    def _gcm(self, nonce: bytes, name: bytes) -> ciphers.Cipher[modes.GCM]:
        """Each message has a key of its own. Under one key, GCM's random nonces are safe for only 2**32 messages."""
        key = hmac.digest(self._sealing, nonce[:_SALT_BYTES] + name, "sha256")
        return ciphers.Cipher(algorithms.AES256(key), modes.GCM(nonce[_SALT_BYTES:]))

    def _decryptor(self, header: Header, head: bytes) -> ciphers.AEADDecryptionContext:
        if len(header.nonce) != _NONCE_BYTES or len(header.tag) != _TAG_BYTES:
            raise RecordError("it is not sealed, so it was not written with the key")
        decryptor = self._gcm(header.nonce, header.name).decryptor()
        decryptor.authenticate_additional_data(record.associated_data(header, head))
        return decryptor


def _authenticate(decryptor: ciphers.AEADDecryptionContext, tag: bytes) -> None:
    try:
        decryptor.finalize_with_tag(tag)
    except InvalidTag:
        raise RecordError("it is forged: its checksum is right, but it was not written with the key") from None
