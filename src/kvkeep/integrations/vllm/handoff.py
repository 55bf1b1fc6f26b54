"""Prefill on one instance and decode on another.

The producer replies before its saves have ended, with a promise: a length, and the start of that length's key. A
proxy passes that to the consumer, which looks the prompt up again and again until it is there, or `timeout` is over.
"""

import logging
from typing import Any

from kvkeep.core.hits import hit_limit
from kvkeep.core.keys import Keys
from kvkeep.integrations.vllm.request_state import RequestState, transfer_params

log = logging.getLogger("kvkeep")

_TOKENS, _KEY, _HINTS = "kvkeep_tokens", "kvkeep_key", "kvkeep"


class Handoff:
    """Writes a producer's promises, and reads them on a consumer."""

    def __init__(self, role: str, has_siblings: bool) -> None:
        self._role, self._has_siblings = role, has_siblings
        self._has_warned = False

    def promise(self, request: Any, state: RequestState | None) -> dict[str, Any] | None:
        """The `kv_transfer_params` of a finished request's reply."""
        given = transfer_params(request)
        if self._role != "kv_producer" and not (self._role == "kv_both" and given.get("do_remote_decode")):
            return None
        tokens, key = 0, ""
        if state is not None and (keys := state.keys) is not None and keys.hints.stores:
            limit = hit_limit(keys.layout, min(request.num_prompt_tokens, len(keys)))
            tokens = min(state.saved - state.saved % keys.layout.hit_tokens, limit)
            if state.states is not None:
                tokens = max((length for length in state.states if length <= tokens), default=0)
            key = _mark(keys, tokens)
        return {_TOKENS: tokens, _KEY: key} | ({_HINTS: given[_HINTS]} if _HINTS in given else {})

    def awaited(self, request: Any, keys: Keys) -> int:
        """The length that a new request has been promised, if that can come at all."""
        given = transfer_params(request)
        tokens = given.get(_TOKENS)
        if self._role == "kv_producer" or type(tokens) is not int or tokens <= 0 or request.num_preemptions:
            return 0
        if self._has_siblings and given.get("do_remote_prefill"):  # Another connector brings the prompt.
            return 0
        tokens = min(tokens - tokens % keys.layout.hit_tokens, hit_limit(keys.layout, len(keys)))
        if given.get(_KEY, mark := _mark(keys, tokens)) == mark:
            return tokens
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Request %s is recomputed, because its producer's keys are not this instance's. Both need the same "
                "prompt, weights, dtypes, attention backend, block size and pipeline stages, and the same "
                "tensor-parallel size or the same kv_shards.",
                request.request_id,
            )
        return 0


def _mark(keys: Keys, tokens: int) -> str:
    return keys.chain[tokens // keys.layout.key_tokens - 1][:8].hex() if tokens else ""
