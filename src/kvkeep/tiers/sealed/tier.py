"""A tier around another, which then sees only blinded keys and ciphertext.

write: RAM extent --encrypt--> staging --> inner tier
read:  inner tier --> staging --decrypt--> the caller's buffer, which is used only once the tag is right
"""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

from kvkeep.core.cover import Piece
from kvkeep.core.tier_stats import TierStats
from kvkeep.eviction.policy import Use
from kvkeep.host.memory import Bytes, Pinning
from kvkeep.tiers.base import ExpiringTier, MetadataTier, Pages, Ref, Tier, Written
from kvkeep.tiers.record import Decoder, Header
from kvkeep.tiers.sealed.cipher import Cipher
from kvkeep.tiers.staging import Staging

_STAGING_SECONDS = 600.0
"""Staging is held only by the inner tier's calls, so a wait for it ends when they do."""


class _Decoding(Protocol):
    """What sealing needs of a tier besides `Tier`: its caller says how a record is verified."""

    def read(self, ref: Ref, buffer: Bytes, decode: Decoder) -> tuple[Header, Bytes]: ...


class SealedTier:
    """The inner tier drops a forged record as it does a damaged one, so the next save puts the real one there."""

    def __init__(self, inner: Tier, cipher: Cipher) -> None:
        self.inner = inner
        self.name, self.threads = inner.name, inner.threads
        self.is_shared, self.keeps_metadata = inner.is_shared, inner.keeps_metadata
        self._cipher = cipher
        self._reads, self._writes = Staging(Pinning()), Staging(Pinning())
        cores = len(os.sched_getaffinity(0))
        self._sealing, self._opening = threading.Semaphore(cores), threading.Semaphore(cores)
        """With more records in the cipher than cores, all would end together, and the storage would idle until then."""

    @property
    def is_degraded(self) -> bool:
        return self.inner.is_degraded

    def stats(self) -> TierStats:
        return self.inner.stats()

    def locate(self, runs: Sequence[Pages]) -> list[list[Piece[Ref]]]:
        return self.inner.locate(list(map(self._blind_run, runs)))

    def read(self, ref: Ref, buffer: Bytes) -> tuple[Header, Bytes]:
        def decode(record: Bytes) -> tuple[Header, Bytes]:
            with self._opening:
                return self._cipher.decode(record, buffer)

        with _borrow(self._reads, len(buffer)) as sealed:
            header, chunk = cast("_Decoding", self.inner).read(ref, sealed, decode)
        return self._cipher.unblind(header), chunk

    def refresh(self, chunks: Sequence[Header], use: Use | None = None) -> list[Any]:
        return self.inner.refresh(list(map(self._cipher.blind, chunks)), use and self._blind_use(use))

    def write(self, header: Header, payload: Bytes, score: Any) -> Written:
        with _borrow(self._writes, len(payload)) as sealed:
            with self._sealing:
                header = self._cipher.seal(header, payload, sealed)
            return self.inner.write(header, sealed, score)

    def expire(self, before: float) -> None:
        if isinstance(self.inner, ExpiringTier):
            self.inner.expire(before)

    def recall(self, name: str) -> str | None:
        text = cast("MetadataTier", self.inner).recall(self._cipher.blind_name(name))
        return None if text is None else self._cipher.open_text(name, text)

    def remember(self, name: str, text: str) -> None:
        cast("MetadataTier", self.inner).remember(self._cipher.blind_name(name), self._cipher.seal_text(name, text))

    def close(self) -> None:
        self.inner.close()
        self._reads.close()
        self._writes.close()

    def _blind_run(self, run: Pages) -> Pages:
        blind = self._cipher.blind_keys
        position = run.position and run.position._replace(following=blind(run.position.following))
        return Pages(self._cipher.blind_part(run.part), blind(run.keys), position)

    def _blind_use(self, use: Use) -> Use:
        blind = self._cipher.blind_keys
        parents = iter(blind([parent for parent in use.parents if parent]))
        return use._replace(
            chain=use.chain and blind(cast("Sequence[bytes]", use.chain)),
            parents=[parent and next(parents) for parent in use.parents],
        )


def _borrow(staging: Staging, size: int) -> AbstractContextManager[Bytes]:
    return staging.borrow(size, None, time.monotonic() + _STAGING_SECONDS)
