"""What the scheduler's side remembers of each request."""

import logging
import sys
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvkeep.core.hints import Hints, read_hints
from kvkeep.core.keys import Keys
from kvkeep.core.layout import Layout
from kvkeep.errors import SettingsError
from kvkeep.integrations.vllm.lookahead import extend_keys
from kvkeep.integrations.vllm.messages import AdapterUse
from kvkeep.store.tickets import Load, Lookup

log = logging.getLogger("kvkeep")

_misread: set[str] = set()
"""The hints that have been warned about, so that clients cannot flood the log."""


@dataclass(eq=False)
class RequestState:
    """One of vLLM's requests, with its keys and the progress of its lookup, load and saves."""

    request: Any
    lookahead: int = 0
    """A drafter's KV for a token depends on this many tokens after it."""
    adapter: Future[bytes | None] | None = None
    asked_at: float | None = None
    """When vLLM first asked about it, since it was last admitted."""
    keys: Keys | None = None
    limit: int = sys.maxsize
    """Nothing is cached from this token on."""
    lookup: Lookup | None = None
    held: int = 0
    """The tokens that vLLM's own cache had for it when it was last asked about."""
    held_at_lookup: int = 0
    again_at: float = 0.0
    """When its latest lookup began; or, if that was too early for what a producer has promised, when the next may."""
    remote_share: float = 0.0
    states: set[int] | None = None
    """For a recurrent model, the lengths of its prompt at which a state was found or has been offered."""
    reuses_blocks: bool = False
    load: Load | None = None
    saved: int = 0
    """The length up to which its blocks have been offered since it was last admitted."""
    ram_hit: int = 0
    """The length that it has loaded, if all of that came from RAM."""
    owes_prefix: bool = False
    """Whether its latest blocks were saved without marking the earlier ones as used."""
    is_behind: bool = False
    """Whether its latest save was dropped for lack of leases. A run of such drops counts once."""
    has_stepped_back: bool = False
    """Whether it has been deferred since its load failed."""
    is_corrupted: bool = False
    """Whether vLLM has found NaN in its logits, at any step."""
    is_stale: bool = False
    """Whether it may build on something that earlier weights have left in vLLM's own caches."""
    unproved: int = 0
    """The length that it started from, if a sibling connector may yet report that its load of that has failed."""
    media: dict[int, bytes] = field(default_factory=dict)

    @property
    def load_has_failed(self) -> bool:
        """One failed load is followed by a recompute, not by another try."""
        return self.load is not None and not self.load.complete

    @property
    def keyed(self) -> int:
        """The length up to which all that decides its KV is known."""
        return int(max(min(self.request.num_tokens - self.lookahead, self.limit), 0))

    @property
    def may_save(self) -> bool:
        request = self.request
        is_proved = not self.unproved or request.num_computed_tokens - request.num_in_flight_tokens > self.unproved
        return is_proved and not (self.is_corrupted or self.is_stale)

    def make_keys(self, layout: Layout, namespace: bytes, label: str) -> None:
        """Call this once its adapter has been read. A request that cannot be cached gets none."""
        adapter = self.adapter.result() if self.adapter else b""
        if not self.limit or adapter is None:
            return
        salt = self.request.cache_salt or ""
        self.keys = Keys(
            layout, namespace, salt=salt, adapter=adapter, media=self.media, model=label, hints=_hints(self.request)
        )

    def keys_to(self, length: int) -> Keys:
        assert self.keys is not None
        extend_keys(self.keys, self.request.all_token_ids, self.media, length, self.lookahead)
        return self.keys

    def adapter_use(self) -> AdapterUse | None:
        if self.keys is None or self.adapter is None:
            return None
        return AdapterUse(self.request.lora_request.lora_int_id, self.adapter.result() or b"", self.reuses_blocks)


def transfer_params(request: Any) -> dict[str, Any]:
    return params if isinstance(params := request.kv_transfer_params, dict) else {}


def _hints(request: Any) -> Hints:
    """A request's hints. If they cannot be read it is not saved, since they may have been meant to say so."""
    try:
        return read_hints(transfer_params(request).get("kvkeep"))
    except SettingsError as error:
        name = str(error).partition(":")[0]
        level = logging.DEBUG if name in _misread else logging.WARNING
        _misread.add(name)
        log.log(
            level, "Request %s is not saved, for a mistake in its kv_transfer_params. %s", request.request_id, error
        )
        return Hints(save=False)


def start_request(request: Any, media_has_digests: bool, lookahead: int) -> RequestState:
    state = RequestState(request, lookahead)
    if request.prompt_embeds is not None or request.resumable:  # Its token ids do not, or will not, decide its KV.
        state.limit = 0
    for feature in request.mm_features:
        place = feature.mm_position
        state.media[place.offset] = (
            state.media.get(place.offset, b"") + repr((feature.identifier, place.length)).encode()
        )
        if not media_has_digests:
            state.limit = min(state.limit, max(place.offset - lookahead, 0))
    return state
