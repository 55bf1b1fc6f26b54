"""Keep an instance's namespace true to the weights in memory, through sleep, pauses and updates.

vLLM tells a connector of no update. So after each event that goes with one, the ranks take a checksum:

    weights                                          namespace
    named, with vLLM's `update_weight_version`       shared by all with that name and those checksums
    unnamed, and as at the start                     the one from the start
    unnamed and changed, or unreadable               private
"""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvkeep.core.keys import digest
from kvkeep.core.spelling import spell
from kvkeep.integrations import callers
from kvkeep.integrations.vllm.checksum import weights_are_mapped, weights_checksum
from kvkeep.integrations.vllm.messages import Handshake
from kvkeep.store.housekeeping.descriptions import READERS

log = logging.getLogger("kvkeep")

_QUESTIONS = ("has_", "is_", "get_", "supports_", "compute_")
"""Calls of the workers that start like this change nothing. A readiness probe makes one."""


class _Weights(NamedTuple):
    """What is known of the weights at one moment. If they cannot be read, the checksum is random."""

    name: str | None
    checksum: bytes


class Namespace:
    """`value` is the present namespace, once `confirm` has run. `on_move` is called whenever it changes."""

    def __init__(
        self, engine: Any, scheduler: Any, kv_cache: Any, ranks: Sequence[Handshake], on_move: Callable[[], None]
    ) -> None:
        self._engine, self._on_move = engine, on_move
        self._setup = digest(*_distinct(ranks, [rank.setup for rank in ranks]))
        self._version = self._first_version = engine and engine.get_weight_version()
        self._is_readable = self._was_updated = False
        self._unseen = b""
        """Stands for an update that the checksums may have missed, until the weights get a new name."""
        self._weights = self._used = self._at_start = self._read()
        self._abandoned: _Weights | None = None
        self.value = self._first = _at_start(ranks)
        self._setup_fields = ranks[0].fields | {READERS: len({rank.weights for rank in ranks})}
        self._files = _files(ranks, self.value)
        self.needs_confirming = False
        self._has_stale_blocks = self._has_blocks = False
        """Whether vLLM's own cache may hold KV from before the latest move, and whether it may hold any."""
        self._has_stale_media = self._has_media = False
        """Whether its encoder's cache may hold what other weights made of some media, and whether it may hold any."""
        callers.follow(kv_cache, "reset_prefix_cache", self._after_local_reset)
        if scheduler is not None:
            callers.follow(scheduler, "set_pause_state", self._doubt)
            callers.follow(scheduler, "reset_encoder_cache", self._after_encoder_reset)
        if engine is not None:
            callers.follow(engine, "set_weight_version", self._doubt)
            callers.follow(engine, "collective_rpc", self._after_call)

    @property
    def fields(self) -> dict[str, Any]:
        """What `value` is made of, for people."""
        moved = f"{self._weights.name or 'private since an update or a reset'} ({self.value[:4].hex()})"
        return {"weights": self._files if self.value == self._first else moved} | self._setup_fields

    def confirm(self) -> None:
        """Call this before KV is looked up or computed, if `needs_confirming`. It waits for the ranks."""
        self.needs_confirming = False
        self._check()

    def note_use(self, request: Any) -> None:
        """vLLM has given a request blocks."""
        self._used, self._has_blocks = self._weights, True
        self._has_media = self._has_media or bool(request.mm_features)

    def taints(self, request: Any, reuses_blocks: bool) -> bool:
        """Whether a request may build on something that earlier weights have left in vLLM's own caches."""
        return (self._has_stale_blocks and reuses_blocks) or (self._has_stale_media and bool(request.mm_features))

    def reset(self) -> None:
        """vLLM resets its connector for an operator, and also whenever it pauses or sleeps and clears its own cache.

        An operator gives up the KV of the weights that were last in use. Others may still share it, so it stays.
        """
        self.needs_confirming = True
        if not callers.is_called_by("_reset_caches"):
            self._abandoned = self._used
            if self._weights == self._used:
                self._move(None, "Reset")

    def _doubt(self, *_: Any, **__: Any) -> None:
        self.needs_confirming = True

    def _after_local_reset(self, has_succeeded: bool | None) -> None:
        if has_succeeded:
            self._has_stale_blocks = self._has_blocks = False
        self._check_now()

    def _after_encoder_reset(self, _: None) -> None:
        self._has_stale_media = self._has_media = False

    def _after_call(self, _: Any, method: Any, *__: Any, **___: Any) -> None:
        """An update can take many calls, so its check is left to the next request."""
        if not isinstance(method, str) or method == "apply_model":
            self._check_now()
        elif "weight" in method and not method.startswith(_QUESTIONS):
            self.needs_confirming = self._was_updated = True

    def _check_now(self) -> None:
        """Most such events are no update, so no request should wait for their check. A pause ends with one anyway."""
        if not self._is_readable or self._engine.is_sleeping():
            return
        if all(self._engine.model_executor.collective_rpc(weights_are_mapped)):
            self._check()
        else:
            self.needs_confirming = True

    def _check(self) -> None:
        before = self._weights
        self._weights = now = self._read()
        if now == before:
            return
        self._has_stale_media |= self._has_media and now.checksum != before.checksum
        if now == self._abandoned or (now.name is None and now != self._at_start):
            self._move(None, "The weights may have changed")
        elif now.name is None:
            self._move(self._first, "The weights are again those from the start")
        else:
            self._move(digest("vllm named 1", self._setup, now.name, now.checksum), f"The weights are {now.name!r}")

    def _read(self) -> _Weights:
        sums = self._engine.model_executor.collective_rpc(weights_checksum) if self._engine is not None else []
        if not sums or not all(sums):
            return _Weights(None, os.urandom(32))
        self._is_readable, version = True, self._engine.get_weight_version()
        if version not in (self._version, self._first_version):
            self._unseen = b""
        elif self._was_updated and any(part.is_partial for part in sums):
            self._unseen = os.urandom(32)
        self._version, self._was_updated = version, False
        name = None if self._unseen or version == self._first_version else str(version)
        return _Weights(name, digest(self._unseen, *(part.value for part in sums)))

    def _move(self, shared: bytes | None, cause: str) -> None:
        self.value, self._has_stale_blocks = shared or os.urandom(32), self._has_blocks
        self._on_move()
        if shared:
            log.info("%s: this instance shares KV with those that have the same.", cause)
        else:
            log.warning("%s: this instance has moved to a private namespace, until its weights get a new name.", cause)


def _at_start(ranks: Sequence[Handshake]) -> bytes:
    """The namespace of the weights in the files. It is private if some rank could not identify them."""
    fingerprints = _distinct(ranks, [rank.fingerprint or os.urandom(32) for rank in ranks])
    if not ranks[0].cuts:
        return digest("vllm 1", *fingerprints)
    slices = {name: value for rank in ranks for name, value in rank.slices.items()}
    if not all(rank.slices.items() <= slices.items() for rank in ranks):
        log.warning("The weight files differ between this instance's hosts, so its hits will not outlive it.")
        return os.urandom(32)
    return digest("vllm shares 1", spell(slices), *fingerprints)


def _files(ranks: Sequence[Handshake], namespace: bytes) -> str:
    """The weights at the start, for people."""
    if not all(rank.fingerprint for rank in ranks):
        return f"not identified ({namespace[:4].hex()})"
    slices = {name: value for rank in ranks for name, value in rank.slices.items()}
    return digest(spell(slices), *dict.fromkeys(rank.weights for rank in ranks))[:8].hex()


def _distinct(ranks: Sequence[Handshake], digests: list[bytes]) -> list[bytes]:
    """The ranks' digests. Under `kv_shards` those of a pipeline stage are equal, and their number must not count."""
    return [*dict.fromkeys(digests)] if ranks[0].cuts else digests
